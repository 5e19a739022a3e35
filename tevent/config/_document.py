"""Reads a hook's arguments, under the constructor's own names, from JSON, YAML or a mapping."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tevent.config import _validators
from tevent.config._collection import Collection
from tevent.config._json_file import read_json_document
from tevent.config._modes import ModeKeys
from tevent.config._options import DOCUMENT_KEYS, HOOK_KEYS, HOOK_OPTIONS
from tevent.config._reductions import REDUCTION_FLAGS, ReductionConfig
from tevent.config._sagemaker import CollectionEdits, HookSettings
from tevent.config._schedule import SCHEDULE_FIELDS, SaveConfig, SaveConfigMode
from tevent.config._spelling import did_you_mean, quoted
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

__all__ = ["ConfigSource", "read_config"]

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_Reader = Callable[[Any, str], Any]  # (value, key) -> checked value

_MODE_KEYS = {mode.name.lower(): mode for mode in ModeKeys}
_REDUCTION_LISTS = ("reductions", "abs_reductions", "norms", "abs_norms")


def _unknown_key(key: object, valid: Iterable[str]) -> SMDebugValueError:
    if key in SCHEDULE_FIELDS:
        hint = "; it belongs in save_config"
    elif key in (*_REDUCTION_LISTS, *REDUCTION_FLAGS):
        hint = "; it belongs in reduction_config"
    elif key in DOCUMENT_KEYS:
        hint = "; Hook.create_from_json_file() reads SageMaker's format"
    elif key in _HOOK_READERS:
        hint = "; it belongs at the top level"
    else:
        hint = did_you_mean(key, valid)
    return SMDebugValueError(f"unknown key {quoted(key)}{hint}")


def _read(section: object, name: str, readers: Mapping[str, _Reader]) -> dict[str, Any]:
    """The checked values of one mapping. A null counts as absent."""
    entries, values = _validators.mapping(section, name), {}
    try:
        for key, value in entries.items():
            if key not in readers:
                raise _unknown_key(key, readers)
            if value is not None:
                values[key] = readers[key](value, key)
    except (SMDebugTypeError, SMDebugValueError) as error:
        raise SMDebugValueError(f"{name}: {error}") from None
    return values


def _schedule(value: object, key: str) -> dict[str, Any]:
    if isinstance(value, SaveConfigMode):
        return value.to_json_dict()
    return _read(value, key, _SCHEDULE_READERS)


def _save_config(value: Any, key: str) -> SaveConfig:
    """Plain fields apply to all modes, and those under a mode's name to that mode."""
    if isinstance(value, SaveConfig | SaveConfigMode):
        return SaveConfig.coerce(value)
    lowered: dict[str, Any] = {}
    for spelling, own in _validators.mapping(value, key).items():
        name = str(getattr(spelling, "name", spelling)).lower()
        # An override of `eval` adds to a file's `EVAL`.
        is_addition = isinstance(own, Mapping) and isinstance(lowered.get(name), Mapping)
        lowered[name] = {**lowered[name], **own} if is_addition else own
    read = _read(lowered, key, {**_SCHEDULE_READERS, **dict.fromkeys(_MODE_KEYS, _schedule)})
    shared = {name: read[name] for name in SCHEDULE_FIELDS if name in read}
    return SaveConfig(
        {
            mode: SaveConfigMode(**{**shared, **read.get(name, {})})
            for name, mode in _MODE_KEYS.items()
            if shared or name in read
        }
    )


def _operations(value: Any, key: str) -> list[str]:
    return list(getattr(ReductionConfig(**{key: value}), key))


def _reduction_config(value: object, key: str) -> ReductionConfig:
    if isinstance(value, ReductionConfig):
        return value
    return ReductionConfig(**_read(value, key, _REDUCTION_READERS))


def _names(value: object, key: str) -> list[str]:
    return [_validators.text(item, f"each of {key}") for item in _validators.listed(value)]


def _included(value: object, key: str) -> list[str | Collection]:
    return [
        item if isinstance(item, Collection) else _validators.text(item, f"each of {key}")
        for item in _validators.listed(value)
    ]


def _collections(value: object, key: str) -> dict[str, CollectionEdits]:
    return {
        _validators.text(name, "a collection's name"): CollectionEdits(
            **_read({} if own is None else own, f"{key}.{name}", _COLLECTION_READERS)
        )
        for name, own in _validators.mapping(value, key).items()
    }


def _location(value: object, key: str) -> str:
    return _validators.text(os.fspath(value) if isinstance(value, os.PathLike) else value, key)


def _plain(value: object, key: str) -> Any:
    """Dicts and lists in place of a configuration library's containers."""
    if isinstance(value, Mapping):
        return {name: _plain(item, key) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item, key) for item in value]
    return value


_SCHEDULE_READERS: dict[str, _Reader] = {name: HOOK_KEYS[name] for name in SCHEDULE_FIELDS}
_REDUCTION_READERS: dict[str, _Reader] = {
    **dict.fromkeys(_REDUCTION_LISTS, _operations),
    **dict.fromkeys(REDUCTION_FLAGS, _validators.flag),
}
_SHARED_READERS: dict[str, _Reader] = {
    "include_regex": HOOK_KEYS["include_regex"],
    "save_config": _save_config,
    "reduction_config": _reduction_config,
}
_COLLECTION_READERS: dict[str, _Reader] = {
    **_SHARED_READERS,
    "tensor_names": _names,
    "save_histogram": _validators.flag,
}
_HOOK_READERS: dict[str, _Reader] = {
    **HOOK_OPTIONS,
    **_SHARED_READERS,
    "out_dir": _location,
    "tensorboard_dir": _location,
    "include_collections": _included,
    "collections": _collections,
    "storage_options": lambda value, key: _plain(_validators.mapping(value, key), key),
    "rules": _plain,
}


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
    """An override replaces the value of its key. A key such as "save_config.save_interval" reaches
    inside a section."""
    document, name = _document(source)
    for key, value in (overrides or {}).items():
        is_null = isinstance(value, str) and value in ("null", "None")  # as a command line has it
        document = _overridden(document, key.split("."), None if is_null else value, key)
    arguments = _read(document, f"{name}, as overridden" if overrides else name, _HOOK_READERS)
    collections = arguments.pop("collections", {})
    arguments["include_collections"] = [*arguments.get("include_collections", ()), *collections]
    return HookSettings(arguments, collections)
