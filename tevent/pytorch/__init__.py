"""Records PyTorch models."""

from __future__ import annotations

import os

from tevent.adapter import require

require("torch", extra="torch")

from tevent.adapter import Hook as _AnyHook
from tevent.adapter import current_hook, del_hook, set_hook
from tevent.config import Collection, CollectionKeys, ReductionConfig, SaveConfig, SaveConfigMode
from tevent.config import ModeKeys as modes
from tevent.pytorch._replaying import replay
from tevent.pytorch.hook import Hook
from tevent.trials import create_trial

__all__ = [
    "Collection",
    "CollectionKeys",
    "Hook",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "create_trial",
    "del_hook",
    "get_hook",
    "modes",
    "replay",
    "set_hook",
]


def get_hook(
    json_config_path: str | os.PathLike[str] | None = None, create_if_not_exists: bool = False
) -> _AnyHook | None:
    """The last hook built, or None. Always None if `USE_SMDEBUG` is set to a false value.

    Args:
        json_config_path: As for `Hook.create_from_json_file`.
        create_if_not_exists: Whether to build a hook from that file, if it exists and no hook does.

    Example:
        >>> with Hook("runs/current") as hook:
        ...     get_hook() is hook
        True
    """
    if os.environ.get("USE_SMDEBUG", "").strip().lower() in ("0", "false", "f", "no", "n", "off"):
        return None
    return current_hook(Hook, json_config_path, create_if_not_exists)
