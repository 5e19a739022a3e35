"""The process's current hook: the last one built."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tevent.config._sagemaker import config_file_path
from tevent.exceptions import SMDebugTypeError

if TYPE_CHECKING:
    from tevent.hook import Hook

_current: Hook | None = None


def set_hook(custom_hook: Hook) -> None:
    from tevent.hook import Hook  # which imports this module

    global _current
    if not isinstance(custom_hook, Hook):
        raise SMDebugTypeError(f"expected a Hook, not {custom_hook!r}")
    _current = custom_hook


def del_hook() -> None:
    global _current
    _current = None


def current_hook(
    hook_class: type[Hook], json_config_path: str | os.PathLike[str] | None, create: bool
) -> Hook | None:
    """With `create`, builds one from the JSON configuration if there is none and that exists."""
    if _current is None and create and os.path.exists(config_file_path(json_config_path)):
        hook_class.create_from_json_file(json_config_path)
    return _current
