"""Records MXNet Gluon models."""

from __future__ import annotations

import os

from tevent.adapter import require

require("mxnet", extra="mxnet")

from tevent.adapter import Hook as _AnyHook
from tevent.adapter import current_hook, del_hook, set_hook
from tevent.config import Collection, CollectionKeys, ReductionConfig, SaveConfig, SaveConfigMode
from tevent.config import ModeKeys as modes
from tevent.mxnet.hook import Hook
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
    "set_hook",
]


def get_hook(json_config_path: str | os.PathLike[str] | None = None) -> _AnyHook | None:
    """The last hook built, else one from the JSON configuration, else None.

    Args:
        json_config_path: As for `Hook.create_from_json_file`.
    """
    return current_hook(Hook, json_config_path, create=True)
