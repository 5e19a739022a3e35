"""Reads a hook's arguments, under the constructor's own names, from JSON, YAML or a mapping."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tevent.config._collection import Collection
from tevent.config._hyperparameters import checked_config
from tevent.config._json_file import read_json_document
from tevent.config._modes import ModeKeys
from tevent.config._options import HOOK_OPTIONS, HookSettings, file_patterns, location, read_section
from tevent.config._reductions import REDUCTION_FLAGS, REDUCTION_LISTS, ReductionConfig, operations
from tevent.config._sagemaker import DOCUMENT_KEYS
from tevent.config._schedule import SCHEDULE_FIELDS, SaveConfig, SaveConfigMode, as_save_config
from tevent.config._spelling import quoted
from tevent.config._validators import Validator, flag, listed, mapping, names, text
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_MODE_KEYS = [mode.name.lower() for mode in ModeKeys]


def _schedule(value: object, key: str) -> dict[str, Any]:
    fields = value.to_json_dict() if isinstance(value, SaveConfigMode) else value
    return _read(fields, key, SCHEDULE_FIELDS)


def _save_config(value: Any, key: str) -> SaveConfig:
    """Plain fields apply to all modes, and those under a mode's name to that mode."""
    if isinstance(value, SaveConfig | SaveConfigMode):
        return as_save_config(value, key)
    lowered: dict[str, Any] = {}
    for spelling, own in mapping(value, key).items():
        name = str(getattr(spelling, "name", spelling)).lower()
        # Keys that differ only in case are merged, so an override of `eval` adds to `EVAL`.
        is_addition = isinstance(own, Mapping) and isinstance(lowered.get(name), Mapping)
        lowered[name] = {**lowered[name], **own} if is_addition else own
    read = _read(lowered, key, {**SCHEDULE_FIELDS, **dict.fromkeys(_MODE_KEYS, _schedule)})
    shared = {name: read[name] for name in SCHEDULE_FIELDS if name in read}
    given = _MODE_KEYS if shared else read
    return SaveConfig.from_dict({mode: read.get(mode, {}) for mode in given}, shared)


def _reduction_config(value: object, key: str) -> ReductionConfig:
    if isinstance(value, ReductionConfig):
        return value
    return ReductionConfig(**_read(value, key, _REDUCTION_KEYS))


def _included(value: object, key: str) -> list[str | Collection]:
    return [i if isinstance(i, Collection) else text(i, f"each of {key}") for i in listed(value)]


def _collections(value: object, key: str) -> dict[str, dict[str, Any]]:
    collections = {}
    for name, section in mapping(value, key).items():
        attributes = _read({} if section is None else section, f"{key}.{name}", _COLLECTION_KEYS)
        collections[text(name, "a collection's name")] = attributes
    return collections


def _plain(value: object, key: str) -> Any:
    """Turns the containers of a library such as OmegaConf into dicts and lists."""
    if isinstance(value, Mapping):
        return {name: _plain(item, key) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item, key) for item in value]
    return value


_REDUCTION_KEYS: dict[str, Validator] = {
    **dict.fromkeys(REDUCTION_LISTS, operations),
    **dict.fromkeys(REDUCTION_FLAGS, flag),
}
_SHARED_KEYS: dict[str, Validator] = {
    "include_regex": file_patterns,
    "save_config": _save_config,
    "reduction_config": _reduction_config,
}
_COLLECTION_KEYS = {**_SHARED_KEYS, "tensor_names": names, "save_histogram": flag}
_HOOK_KEYS: dict[str, Validator] = {
    **HOOK_OPTIONS,
    **_SHARED_KEYS,
    "out_dir": location,
    "include_collections": _included,
    "collections": _collections,
    "storage_options": lambda value, key: _plain(mapping(value, key), key),
    "rules": _plain,
    "config": checked_config,
}
_HINTS = {
    **dict.fromkeys(_HOOK_KEYS, "; it belongs at the top level"),
    **dict.fromkeys(SCHEDULE_FIELDS, "; it belongs in save_config"),
    **dict.fromkeys(_REDUCTION_KEYS, "; it belongs in reduction_config"),
    **dict.fromkeys(DOCUMENT_KEYS, "; Hook.create_from_json_file() reads SageMaker's format"),
}
_read = functools.partial(read_section, hints=_HINTS, strict=True)


def _overridden(section: object, path: list[str], value: object, key: str) -> dict[str, Any]:
    """A copy of `section` with `value` at `path`."""
    if not isinstance(section, Mapping | None):
        raise SMDebugValueError(f"cannot override {key}: {quoted(section)} has no keys")
    copy = dict(section or {})
    first, *rest = path
    copy[first] = _overridden(copy.get(first), rest, value, key) if rest else value
    return copy


def _document(source: ConfigSource) -> tuple[Mapping[str, Any], str]:
    if isinstance(source, Mapping):
        return source, "the configuration"
    if not isinstance(source, str | os.PathLike):
        raise SMDebugTypeError(f"a configuration is a file's path or a dict, not {quoted(source)}")
    path = os.path.expanduser(source)
    if path.lower().endswith(".json"):
        return read_json_document(path), path
    from tevent.config._yaml_file import read_yaml_document  # PyYAML is slow to import

    return read_yaml_document(path), path


def read_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> HookSettings:
    """Reads what `Hook.from_config` is given.

    An override replaces the value of its key. A dotted key, such as "save_config.save_interval",
    reaches inside a section.
    """
    document, name = _document(source)
    for key, value in (overrides or {}).items():
        is_null = isinstance(value, str) and value in ("null", "None")  # from a command line
        document = _overridden(document, key.split("."), None if is_null else value, key)
    arguments = _read(document, f"{name}, as overridden" if overrides else name, _HOOK_KEYS)
    collections = arguments.pop("collections", {})
    arguments["include_collections"] = [*arguments.get("include_collections", ()), *collections]
    return HookSettings(arguments, collections)
