"""Finds and reads a hook's configuration in SageMaker's format, `debughookconfig.json`."""

from __future__ import annotations

import errno
import functools
import itertools
import json
import os
from collections.abc import Mapping
from typing import Any

from tevent.config._hyperparameters import checked_config
from tevent.config._json_file import read_json_document
from tevent.config._modes import ModeKeys
from tevent.config._options import HOOK_OPTIONS, HookSettings, file_patterns, read_section
from tevent.config._reductions import REDUCTION_FLAGS, ReductionConfig, stored_reductions
from tevent.config._schedule import SCHEDULE_FIELDS, SaveConfig
from tevent.config._spelling import quoted
from tevent.config._validators import flag, mapping, text
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

# smdebug's names, which `tevent.core.config_constants` serves.
CONFIG_FILE_PATH_ENV_STR = "SMDEBUG_CONFIG_FILE_PATH"
CHECKPOINT_CONFIG_FILE_PATH_ENV_VAR = "CHECKPOINT_CONFIG_FILE_PATH"
DEFAULT_CONFIG_FILE_PATH = "/opt/ml/input/config/debughookconfig.json"
DEFAULT_SAGEMAKER_OUTDIR = "/opt/ml/output/tensors"
DEFAULT_WORKER_NAME = "worker_0"

_PATH_VARIABLES = ("TEVENT_CONFIG_FILE_PATH", CONFIG_FILE_PATH_ENV_STR)

_Parameters = Mapping[str, Any]


def _entries(value: object, key: str) -> list[Any]:
    if isinstance(value, Mapping):  # some tools write a list of one as its item
        return [value] if value else []
    if not isinstance(value, list):
        raise SMDebugTypeError(f"{key} must be a list, not {quoted(value)}")
    return value


def _config(value: object, key: str) -> dict[str, Any]:
    if isinstance(value, str):  # SageMaker passes on strings only
        try:
            value = json.loads(value)
        except ValueError as error:
            raise SMDebugValueError(f"{key} must be a JSON object: {error}") from None
    return checked_config(mapping(value, key), key)


_SCHEDULE_KEYS = {
    prefix + field: validator
    for prefix in ("", *(f"{mode.name.lower()}." for mode in ModeKeys))
    for field, validator in SCHEDULE_FIELDS.items()
}
_REDUCTION_KEYS = {"reductions": stored_reductions, **dict.fromkeys(REDUCTION_FLAGS, flag)}
_SHARED_KEYS = {**_SCHEDULE_KEYS, **_REDUCTION_KEYS, "include_regex": file_patterns}
_COLLECTION_KEYS = {**_SHARED_KEYS, "save_histogram": flag}
_HOOK_KEYS = {**_SHARED_KEYS, **HOOK_OPTIONS, "config": _config}
_ENTRY_KEYS = {"CollectionName": text, "CollectionParameters": mapping}
DOCUMENT_KEYS = {"LocalPath": text, "HookParameters": mapping, "CollectionConfigurations": _entries}
_KEYS_OF_SAGEMAKER = ("S3Path", "S3OutputPath")  # which a hook ignores
_HINTS = {
    **dict.fromkeys(_COLLECTION_KEYS, "; it belongs in CollectionParameters"),
    **dict.fromkeys([*HOOK_OPTIONS, "config"], "; it belongs in HookParameters"),
    **dict.fromkeys(_SHARED_KEYS, "; it belongs in CollectionParameters or HookParameters"),
    **dict.fromkeys(DOCUMENT_KEYS, "; it belongs at the top level"),
}
_read = functools.partial(read_section, hints=_HINTS, strict=False)


def config_file_path(path: str | os.PathLike[str] | None = None) -> str:
    """`path`, else the first of the two variables that is not empty, else SageMaker's path."""
    if path is None:
        path = next(filter(None, map(os.environ.get, _PATH_VARIABLES)), DEFAULT_CONFIG_FILE_PATH)
    if not isinstance(path, str | os.PathLike):
        raise SMDebugTypeError(f"the configuration file must be given by its path, not {path!r}")
    return os.path.expanduser(path)


def read_hook_settings(
    path: str | os.PathLike[str] | None = None, default_values: _Parameters | None = None
) -> HookSettings:
    """Reads the file at `config_file_path(path)`.

    `default_values` has the keys of `HookParameters`, and fills in what the file leaves out.
    """
    source = config_file_path(path)
    try:
        document = read_json_document(source)
    except FileNotFoundError:
        message = f"no configuration file (pass its path, or set {' or '.join(_PATH_VARIABLES)})"
        raise FileNotFoundError(errno.ENOENT, message, source) from None
    return parse_hook_settings(document, source, default_values)


def parse_hook_settings(
    document: _Parameters, source: str, default_values: _Parameters | None = None
) -> HookSettings:
    """`source` is what errors and warnings call the document."""
    document = {key: value for key, value in document.items() if key not in _KEYS_OF_SAGEMAKER}
    top = _read(document, source, DOCUMENT_KEYS)
    defaults = _read(default_values or {}, "default_values", _HOOK_KEYS)
    given = _read(top.get("HookParameters", {}), f"{source}: HookParameters", _HOOK_KEYS)
    hook_reductions = _reduction_config(given, _reduction_config(defaults, None))

    collections: dict[str, dict[str, Any]] = {}
    for index, entry in enumerate(top.get("CollectionConfigurations", [])):
        where = f"{source}: CollectionConfigurations[{index}]"
        entry = _read(entry, where, _ENTRY_KEYS)
        if not (name := entry.get("CollectionName")):
            raise SMDebugValueError(f"{where} has no CollectionName")
        where = f"{source}: collection {name!r}"
        own = _read(entry.get("CollectionParameters", {}), where, _COLLECTION_KEYS)
        # As in smdebug, a second entry for a collection adds patterns and replaces the schedule.
        attributes = collections.setdefault(name, {"include_regex": []})
        attributes["include_regex"] += own.get("include_regex", [])
        attributes.pop("save_config", None)
        if own.keys() & _SCHEDULE_KEYS:
            attributes["save_config"] = _save_config(defaults, given, own)
        inherited = attributes.get("reduction_config", hook_reductions)
        if own.keys() & _REDUCTION_KEYS and (reductions := _reduction_config(own, inherited)):
            attributes["reduction_config"] = reductions
        if "save_histogram" in own:
            attributes["save_histogram"] = own["save_histogram"]

    arguments = {
        "out_dir": top.get("LocalPath", DEFAULT_SAGEMAKER_OUTDIR),
        "save_config": _save_config(defaults, given),
        "reduction_config": hook_reductions,
        "include_collections": list(collections),
        **dict.fromkeys(("include_regex", "tensorboard_dir")),
        **dict.fromkeys(("save_all", "dry_run", "export_tensorboard"), False),
        "include_workers": "one",
    }
    for key, value in {**defaults, **given}.items():
        if key in HOOK_OPTIONS or key in ("include_regex", "config"):
            arguments[key] = value
    return HookSettings(arguments, collections)


def _save_config(*levels: _Parameters) -> SaveConfig:
    """Merges schedules. A later level wins, and within a level the key that names the mode."""
    schedules: dict[ModeKeys, dict[str, Any]] = {mode: {} for mode in ModeKeys}
    for mode, level, field in itertools.product(ModeKeys, levels, SCHEDULE_FIELDS):
        for key in (field, f"{mode.name.lower()}.{field}"):
            if key in level:
                schedules[mode][field] = level[key]
    return SaveConfig.from_dict(schedules)


def _reduction_config(
    level: _Parameters, inherited: ReductionConfig | None
) -> ReductionConfig | None:
    own = {key: value for key, value in level.items() if key in _REDUCTION_KEYS}
    if "reductions" in own or "save_raw_tensor" in own or any(own.values()):
        return ReductionConfig.from_dict(own)
    # Only switching something off, as in "histogram": false, is no request to drop the values.
    return inherited and ReductionConfig.from_dict({**inherited.to_json_dict(), **own})
