"""Records MXNet Gluon models."""

from __future__ import annotations

import os

from tevent._extras import require

require("mxnet", extra="mxnet")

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
from tevent.mxnet.hook import Hook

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
    """The last hook built, else one from the JSON configuration, else None."""
    return current_hook(Hook, json_config_path, create=True)
