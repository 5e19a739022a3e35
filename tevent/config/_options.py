"""The keys of the configuration document, and how the value of each is read."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tevent.config import _validators
from tevent.config._modes import ModeKeys
from tevent.config._patterns import checked_patterns, split_patterns
from tevent.config._reductions import REDUCTION_FLAGS, ReductionConfig
from tevent.config._schedule import SCHEDULE_FIELDS, SaveConfigMode
from tevent.config._spelling import did_you_mean, quoted
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning

__all__ = [
    "COLLECTION_KEYS",
    "DOCUMENT_KEYS",
    "ENTRY_KEYS",
    "HOOK_KEYS",
    "HOOK_OPTIONS",
    "mode_key",
    "read_section",
]

_Reader = Callable[[Any, str], Any]  # (value, key) -> checked value

_CODECS = ("none", "snappy", "gzip", "lz4", "zstd")
_SAGEMAKER_KEYS = ("S3Path", "S3OutputPath")


def mode_key(mode: ModeKeys, field: str) -> str:
    """The key that sets a schedule field for one mode, such as "train.save_interval"."""
    return f"{mode.name.lower()}.{field}"


def _schedule_field(value: object, key: str) -> Any:
    field = key.rpartition(".")[2]
    return SaveConfigMode.from_dict({field: value}).to_json_dict()[field]


def _patterns(value: Any, key: str) -> list[str]:
    if isinstance(value, str):
        return checked_patterns(split_patterns(value))
    items = (item.strip() if isinstance(item, str) else item for item in _validators.listed(value))
    return checked_patterns(item for item in items if item != "")


def _reductions(value: object, key: str) -> tuple[str, ...]:
    return ReductionConfig.from_dict({"reductions": value}).names()


def _optional_path(value: object, key: str) -> str | None:
    return None if value == "" else _validators.text(value, key)


def _codec(value: object, key: str) -> str | None:
    codec = _validators.choice(value, key, _CODECS)
    return None if codec == "none" else codec


def _entries(value: object, key: str) -> list[Any]:
    if isinstance(value, Mapping):  # some tools write a list of one as its item
        return [value] if value else []
    if not isinstance(value, list):
        raise SMDebugTypeError(f"{key} must be a list, not {quoted(value)}")
    return value


_SHARED_KEYS: dict[str, _Reader] = {
    **dict.fromkeys(SCHEDULE_FIELDS, _schedule_field),
    **{mode_key(mode, field): _schedule_field for mode in ModeKeys for field in SCHEDULE_FIELDS},
    **dict.fromkeys(REDUCTION_FLAGS, _validators.flag),
    "reductions": _reductions,
    "include_regex": _patterns,
}
COLLECTION_KEYS: dict[str, _Reader] = {**_SHARED_KEYS, "save_histogram": _validators.flag}
HOOK_OPTIONS: dict[str, _Reader] = {
    "save_all": _validators.flag,
    "dry_run": _validators.flag,
    "export_tensorboard": _validators.flag,
    "tensorboard_dir": _optional_path,
    "include_workers": partial(_validators.choice, valid=("one", "all")),
    "resume": _validators.flag,
    "on_error": partial(_validators.choice, valid=("warn", "raise")),
    "flush_seconds": _validators.positive_number,
    "max_buffer_bytes": partial(_validators.whole_number, least=1),
    "compression": _codec,
    "fsync": _validators.flag,
    "sync_stop": _validators.flag,
    "capture_on_nonfinite": _validators.flag,
}
HOOK_KEYS: dict[str, _Reader] = {**_SHARED_KEYS, **HOOK_OPTIONS}
ENTRY_KEYS: dict[str, _Reader] = {
    "CollectionName": _validators.text,
    "CollectionParameters": _validators.mapping,
}
DOCUMENT_KEYS: dict[str, _Reader] = {
    "LocalPath": _validators.text,
    "HookParameters": _validators.mapping,
    "CollectionConfigurations": _entries,
}


def read_section(section: object, readers: Mapping[str, _Reader], where: str) -> dict[str, Any]:
    """The checked values of one JSON object. A null counts as absent; an unknown key warns."""
    if not isinstance(section, Mapping):
        raise SMDebugValueError(f"{where} must be a JSON object, not {quoted(section)}")
    values = {}
    for key, value in section.items():
        if key in readers:
            if value is not None:
                values[key] = _read_value(readers[key], value, key, where)
        elif not (readers is DOCUMENT_KEYS and key in _SAGEMAKER_KEYS):
            message = f"{where}: unknown key {quoted(key)} is ignored{_key_hint(key, readers)}"
            warnings.warn(message, TeventWarning, stacklevel=1)
    return values


def _read_value(reader: _Reader, value: object, key: str, where: str) -> Any:
    try:
        return reader(value, key)
    except (SMDebugTypeError, SMDebugValueError) as error:
        named = "" if str(error).startswith(key) else f"{key}: "
        raise SMDebugValueError(f"{where}: {named}{error}") from None


def _key_hint(key: str, readers: Mapping[str, _Reader]) -> str:
    if readers is ENTRY_KEYS and key in COLLECTION_KEYS:
        return "; it belongs in CollectionParameters"
    if key in HOOK_KEYS:
        return "; it belongs in HookParameters"
    if key in COLLECTION_KEYS:
        return "; it belongs in CollectionParameters"
    if key in DOCUMENT_KEYS:
        return "; it belongs at the top level"
    return did_you_mean(key, readers)
