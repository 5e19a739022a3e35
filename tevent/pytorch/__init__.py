"""Records PyTorch models."""

from __future__ import annotations

import os

from tevent._extras import require

require("torch", extra="torch")

from tevent import (
    Collection,
    CollectionKeys,
    ReductionConfig,
    SaveConfig,
    SaveConfigMode,
    create_trial,
    modes,
)
from tevent.hook import Hook as _AnyHook
from tevent.hook._current import current_hook, del_hook, set_hook
from tevent.pytorch._replaying import replay
from tevent.pytorch.hook import Hook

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
    """The last hook built, else on request one from the JSON configuration, else None."""
    if os.environ.get("USE_SMDEBUG", "").strip().lower() in ("0", "false", "f", "no", "n", "off"):
        return None
    return current_hook(Hook, json_config_path, create_if_not_exists)
