"""Turns a configuration document into a hook's arguments and edits to its collections."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tevent.config._collection import CollectionManager
from tevent.config._modes import ModeKeys
from tevent.config._options import (
    COLLECTION_KEYS,
    DOCUMENT_KEYS,
    ENTRY_KEYS,
    HOOK_KEYS,
    mode_key,
    read_section,
)
from tevent.config._reductions import REDUCTION_FLAGS, ReductionConfig
from tevent.config._schedule import SCHEDULE_FIELDS, SaveConfig, SaveConfigMode
from tevent.exceptions import SMDebugValueError

__all__ = ["DEFAULT_SAGEMAKER_OUTDIR", "CollectionEdits", "HookSettings", "parse_hook_settings"]

DEFAULT_SAGEMAKER_OUTDIR = "/opt/ml/output/tensors"

_Parameters = Mapping[str, Any]


@dataclass
class CollectionEdits:
    """What the document says about one collection. None leaves a setting to the hook."""

    include_regex: list[str] = field(default_factory=list)
    tensor_names: list[str] = field(default_factory=list)
    save_config: SaveConfig | None = None
    reduction_config: ReductionConfig | None = None
    save_histogram: bool | None = None


@dataclass
class HookSettings:
    """Use as `hook = Hook(**settings.arguments)`, then `apply_to(hook.collection_manager)`."""

    arguments: dict[str, Any]
    _collections: dict[str, CollectionEdits] = field(default_factory=dict)

    def apply_to(self, manager: CollectionManager) -> None:
        """Creates and edits the listed collections. Managers share no object afterwards."""
        for name, edits in copy.deepcopy(self._collections).items():
            collection = manager.get(name)
            collection.include(edits.include_regex)
            for tensor_name in edits.tensor_names:
                collection.add_tensor_name(tensor_name)
            if edits.save_config is not None:
                collection.save_config = edits.save_config
            if edits.reduction_config is not None:
                collection.reduction_config = edits.reduction_config
            if edits.save_histogram is not None:
                collection.save_histogram = edits.save_histogram


def parse_hook_settings(
    document: Mapping[str, Any], source: str, default_values: _Parameters | None = None
) -> HookSettings:
    """`source` is what errors and warnings call the document."""
    top = read_section(document, DOCUMENT_KEYS, source)
    defaults = read_section(default_values or {}, HOOK_KEYS, "default_values")
    given = read_section(top.get("HookParameters", {}), HOOK_KEYS, f"{source}: HookParameters")
    hook_reductions = _reduction_config(given, _reduction_config(defaults, None))

    collections: dict[str, CollectionEdits] = {}
    for index, entry in enumerate(top.get("CollectionConfigurations", [])):
        name, own = _read_entry(entry, index, source)
        edits = collections.setdefault(name, CollectionEdits())
        edits.include_regex += own.get("include_regex", [])
        has_schedule = any(map(_is_schedule_key, own))
        edits.save_config = _save_config([defaults, given, own]) if has_schedule else None
        if any(map(_is_reduction_key, own)):
            inherited = edits.reduction_config or hook_reductions
            edits.reduction_config = _reduction_config(own, inherited)
        edits.save_histogram = own.get("save_histogram", edits.save_histogram)

    arguments = {
        "out_dir": top.get("LocalPath", DEFAULT_SAGEMAKER_OUTDIR),
        "save_config": _save_config([defaults, given]),
        "reduction_config": hook_reductions,
        "include_regex": None,
        "include_collections": list(collections),
        "save_all": False,
        "include_workers": "one",
        "dry_run": False,
        "export_tensorboard": False,
        "tensorboard_dir": None,
    }
    for key, value in {**defaults, **given}.items():
        if not (_is_schedule_key(key) or _is_reduction_key(key)):
            arguments[key] = value
    return HookSettings(arguments, collections)


def _read_entry(entry: object, index: int, source: str) -> tuple[str, _Parameters]:
    where = f"{source}: CollectionConfigurations[{index}]"
    values = read_section(entry, ENTRY_KEYS, where)
    if "CollectionName" not in values:
        raise SMDebugValueError(f"{where} has no CollectionName")
    name = values["CollectionName"]
    parameters = values.get("CollectionParameters", {})
    return name, read_section(parameters, COLLECTION_KEYS, f"{source}: collection {name!r}")


def _is_schedule_key(key: str) -> bool:
    return key.rpartition(".")[2] in SCHEDULE_FIELDS


def _is_reduction_key(key: str) -> bool:
    return key == "reductions" or key in REDUCTION_FLAGS


def _save_config(levels: Sequence[_Parameters]) -> SaveConfig:
    """Field by field: a later level beats an earlier one, and in each a mode's key a plain one."""
    schedules = {}
    for mode in ModeKeys:
        fields = {
            name: level[key]
            for level in levels
            for name in SCHEDULE_FIELDS
            for key in (name, mode_key(mode, name))
            if key in level
        }
        schedules[mode] = SaveConfigMode(**fields)
    return SaveConfig(schedules)


def _reduction_config(
    level: _Parameters, inherited: ReductionConfig | None
) -> ReductionConfig | None:
    own = {key: value for key, value in level.items() if _is_reduction_key(key)}
    if "reductions" in own or "save_raw_tensor" in own or any(own.values()):
        return ReductionConfig.from_dict(own)
    # Only switching something off, as in "histogram": false, is no request to drop the values.
    if inherited is None:
        return None
    return ReductionConfig.from_dict({**inherited.to_json_dict(), **own})
