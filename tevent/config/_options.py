"""The hook's plain arguments, and what both formats of configuration file share."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tevent.config import _validators
from tevent.config._collection import CollectionManager
from tevent.config._retention import checked_retention
from tevent.config._spelling import did_you_mean, quoted
from tevent.config._validators import Validator, choice, flag
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning


def _compression(value: object, name: str) -> str | None:
    codec = choice(value or "none", name, ("none", "snappy", "gzip", "lz4", "zstd"))
    return None if codec == "none" else codec


def location(value: object, name: str) -> str:
    """A path or a URL."""
    return _validators.text(os.fspath(value) if isinstance(value, os.PathLike) else value, name)


def file_patterns(value: Any, name: str) -> list[str]:
    """Validates the patterns of a file. Blank ones, and the space around each, are dropped."""
    if not isinstance(value, str):
        items = (i.strip() if isinstance(i, str) else i for i in _validators.listed(value))
        value = [item for item in items if item != ""]
    return _validators.patterns(value, name)


HOOK_OPTIONS: dict[str, Validator] = {
    **dict.fromkeys(("save_all", "dry_run", "export_tensorboard", "resume", "fsync"), flag),
    "sync_stop": flag,
    "capture_on_nonfinite": flag,
    "tensorboard_dir": lambda value, name: None if value == "" else location(value, name),
    "include_workers": partial(choice, valid=("one", "all")),
    "on_error": partial(choice, valid=("warn", "raise")),
    "flush_seconds": _validators.positive_number,
    "max_buffer_bytes": _validators.byte_count,
    "compression": _compression,
    "retention": checked_retention,
}


def checked_options(**given: object) -> dict[str, Any]:
    """Validates arguments of the hook's constructor, each of which is in `HOOK_OPTIONS`."""
    return {name: HOOK_OPTIONS[name](value, name) for name, value in given.items()}


def read_section(
    section: object, where: str, keys: Mapping[str, Validator], hints: dict[str, str], strict: bool
) -> dict[str, Any]:
    """The validated values of one mapping in a file, without those that are null.

    Args:
        section: The mapping.
        where: What errors and warnings call it.
        keys: The keys that it may have, with their validators.
        hints: What to say of a key that belongs in another section.
        strict: Whether an unknown key raises. Otherwise it warns.
    """
    if not isinstance(section, Mapping):
        raise SMDebugValueError(f"{where} must be a dict (a JSON object), not {quoted(section)}")
    values = {}
    for key, value in section.items():
        if key not in keys:
            problem = f"{where}: unknown key {quoted(key)}"
            hint = hints.get(key) or did_you_mean(key, keys)
            if strict:
                raise SMDebugValueError(problem + hint)
            warnings.warn(f"{problem} is ignored{hint}", TeventWarning, stacklevel=1)
        elif value is not None:
            try:
                values[key] = keys[key](value, key)
            except (SMDebugTypeError, SMDebugValueError) as error:
                raise SMDebugValueError(f"{where}: {error}") from None
    return values


@dataclass
class HookSettings:
    """Use as `hook = Hook(**settings.arguments)`, then `apply_to(hook.collection_manager)`."""

    arguments: dict[str, Any]
    collections: dict[str, dict[str, Any]]
    """For each collection, the attributes that the file sets."""

    def apply_to(self, manager: CollectionManager) -> None:
        """Copies the attributes to the collections. Patterns and names add to those there."""
        for name, attributes in copy.deepcopy(self.collections).items():
            collection = manager.get(name)
            collection.include(attributes.pop("include_regex", []))
            collection.tensor_names.update(attributes.pop("tensor_names", []))
            for attribute, value in attributes.items():
                setattr(collection, attribute, value)
