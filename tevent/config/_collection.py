"""Named groups of tensors, each with its own schedule and reductions."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tevent.config import _validators
from tevent.config._patterns import checked_pattern, checked_patterns
from tevent.config._reductions import ReductionConfig
from tevent.config._schedule import SaveConfig
from tevent.config._snapshot import Setting, WatchedDict, WatchedList, WatchedSet
from tevent.config._spelling import did_you_mean
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

__all__ = [
    "BUILT_IN_COLLECTIONS",
    "LOSS_REGEX",
    "MXNET_LOSS_REGEX",
    "OPT_IN_PATTERNS",
    "OPT_IN_PREFIXES",
    "Collection",
    "CollectionKeys",
    "CollectionManager",
    "checked_patterns",
]

LOSS_REGEX = r"[Ll]oss_(?!input).*output"
MXNET_LOSS_REGEX = r"loss(?:\d+|.)_(?!input).*output"


class CollectionKeys:
    """Customary collection names. The first six always exist, and the next four on request."""

    WEIGHTS = "weights"
    BIASES = "biases"
    GRADIENTS = "gradients"
    LOSSES = "losses"
    DEFAULT = "default"
    ALL = "all"

    BUFFERS = "buffers"
    OPTIMIZER_STATE = "optimizer_state"
    UPDATES = "updates"
    ACTIVATION_GRADIENTS = "activation_gradients"

    INPUTS = "inputs"
    OUTPUTS = "outputs"
    LAYERS = "layers"
    LABELS = "labels"
    PREDICTIONS = "predictions"
    METRICS = "metrics"
    SCALARS = "scalars"
    SM_METRICS = "sm_metrics"
    OPTIMIZER_VARIABLES = "optimizer_variables"


def _built_in_patterns(loss_regex: str) -> dict[str, list[str]]:
    return {
        CollectionKeys.WEIGHTS: [r"^(?!gradient).*weight"],
        CollectionKeys.BIASES: [r"^(?!gradient).*bias"],
        CollectionKeys.GRADIENTS: [r"^gradient"],
        CollectionKeys.LOSSES: [loss_regex],
        CollectionKeys.DEFAULT: [],
        CollectionKeys.ALL: [],
    }


BUILT_IN_COLLECTIONS = tuple(_built_in_patterns(LOSS_REGEX))

# A name that starts with one of these is selected only by a pattern that spells the prefix out.
# Else `weights` would take in `update/Net_fc.weight`, and `save_all` would triple a run's cost.
OPT_IN_PREFIXES = {
    CollectionKeys.BUFFERS: "buffer/",
    CollectionKeys.OPTIMIZER_STATE: "optimizer_state/",
    CollectionKeys.UPDATES: "update/",
    CollectionKeys.ACTIVATION_GRADIENTS: "activation_gradient/",
}
OPT_IN_PATTERNS = {name: f"^{prefix}" for name, prefix in OPT_IN_PREFIXES.items()}


def _collection_name(value: object, name: str = "name") -> str:
    if not isinstance(value, str):
        raise SMDebugTypeError(f"a collection's {name} must be a string, not {value!r}")
    if not value:
        raise SMDebugValueError(f"a collection's {name} cannot be empty")
    return value


def _patterns(value: Any, name: str) -> list[str]:
    return WatchedList([] if value is None else checked_patterns(value), checked_pattern)


def _tensor_name(value: object) -> str:
    if not isinstance(value, str):
        raise SMDebugTypeError(f"a tensor name must be a string, not {value!r}")
    return value


def _tensor_names(value: object, name: str) -> set[str]:
    return WatchedSet(
        [value] if isinstance(value, str) else _validators.listed(value), _tensor_name
    )


def checked_reduction_config(value: object, name: str) -> ReductionConfig | None:
    if value is None or isinstance(value, ReductionConfig):
        return value
    raise SMDebugTypeError(f"{name} must be a ReductionConfig, not {value!r}")


def _save_config(value: object, name: str) -> SaveConfig | None:
    return None if value is None else SaveConfig.coerce(value)


class _LayerList(WatchedList[tuple[Any, bool, bool]]):
    """Refers to parts of a live model, which a pickle leaves out and a copy does not clone."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _LayerList, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> _LayerList:
        return _LayerList(self)


def _layers(value: Iterable[Any], name: str) -> list[tuple[Any, bool, bool]]:
    return _LayerList(value)


class Collection:
    """The tensors whose names match one of `include_regex` or are among `tensor_names`.

    A `reduction_config` or `save_config` of None means the hook's. `layers` holds the
    `(layer, inputs, outputs)` that the hook resolves to tensor names.
    """

    name = Setting(_collection_name)
    include_regex = Setting(_patterns)
    tensor_names = Setting(_tensor_names)
    reduction_config = Setting(checked_reduction_config)
    save_config = Setting(_save_config)
    save_histogram = Setting(_validators.flag)
    layers = Setting(_layers)

    def __init__(
        self,
        name: str,
        include_regex: str | Iterable[str] | None = None,
        tensor_names: str | Iterable[str] | None = None,
        reduction_config: ReductionConfig | None = None,
        save_config: object = None,
        save_histogram: bool = True,
    ) -> None:
        self.name = name
        if include_regex is None and tensor_names is None:
            include_regex = OPT_IN_PATTERNS.get(name)
        self.include_regex = include_regex
        self.tensor_names = tensor_names
        self.reduction_config = reduction_config
        self.save_config = save_config
        self.save_histogram = save_histogram
        self.layers = ()

    def matches(self, name: str) -> bool:
        prefix = name[: name.find("/") + 1]
        required = prefix if prefix in OPT_IN_PREFIXES.values() else ""
        return name in self.tensor_names or any(
            required in pattern and re.search(pattern, name) for pattern in self.include_regex
        )

    def include(self, t: str | Iterable[str]) -> None:
        """Adds one regex or several. Those that are already there are not repeated."""
        for pattern in checked_patterns(t):
            if pattern not in self.include_regex:
                self.include_regex.append(pattern)

    def add_tensor_name(self, tname: str) -> None:
        # Repeating the call at every step must not make the hook plan again each time.
        if _tensor_name(tname) not in self.tensor_names:
            self.tensor_names.add(tname)

    def has_tensor_name(self, tname: str) -> bool:
        return tname in self.tensor_names

    def remove_tensor_name(self, tname: str) -> None:
        if tname in self.tensor_names:
            self.tensor_names.remove(tname)

    def add_block_tensors(self, block: object, inputs: bool = False, outputs: bool = True) -> None:
        """Selects the inputs, the outputs or both of a Gluon block."""
        self.layers.append((block, inputs, outputs))

    def add_module_tensors(
        self, module: object, inputs: bool = False, outputs: bool = True
    ) -> None:
        """Selects the inputs, the outputs or both of a PyTorch module."""
        self.layers.append((module, inputs, outputs))

    def to_json_dict(self) -> dict[str, Any]:
        """The form that runs store. Keys may be added; the existing ones must never change."""
        reductions, schedule = self.reduction_config, self.save_config
        return {
            "name": self.name,
            "include_regex": list(self.include_regex),
            "tensor_names": sorted(self.tensor_names),
            "reduction_config": None if reductions is None else reductions.to_json_dict(),
            "save_config": None if schedule is None else schedule.to_json_dict(),
            "save_histogram": self.save_histogram,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> Collection:
        """The reverse of `to_json_dict`. Only `name` is required; unknown keys are ignored."""
        params = _validators.mapping(params, "a collection")
        reductions, schedule = params.get("reduction_config"), params.get("save_config")
        return cls(
            _collection_name(params.get("name")),
            params.get("include_regex"),
            params.get("tensor_names"),
            None if reductions is None else ReductionConfig.from_dict(reductions),
            None if schedule is None else SaveConfig.from_dict(schedule),
            params.get("save_histogram", True),
        )

    @classmethod
    def from_json(cls, json_str: str) -> Collection:
        return cls.from_dict(json.loads(json_str))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Collection):
            return NotImplemented
        return self._compared() == other._compared()

    def _compared(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.to_json_dict()}

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._compared().items())
        return f"Collection({fields})"


def _check_collection_entry(name: object, collection: object) -> None:
    _collection_name(name)
    if not isinstance(collection, Collection):
        raise SMDebugTypeError(f"collection {name!r} must be a Collection, not {collection!r}")


def _collections_by_name(value: object, name: str) -> dict[str, Collection]:
    return WatchedDict(_validators.mapping(value, name), _check_collection_entry)


class CollectionManager:
    """Collections by name. `create_default` adds the built-in ones that `collections` lacks."""

    collections = Setting(_collections_by_name)

    def __init__(
        self,
        collections: Mapping[str, Collection] | None = None,
        create_default: bool = True,
        loss_regex: str = LOSS_REGEX,
    ) -> None:
        built_in = _built_in_patterns(loss_regex) if create_default else {}
        self.collections = {
            **{name: Collection(name, patterns) for name, patterns in built_in.items()},
            **({} if collections is None else _validators.mapping(collections, "collections")),
        }

    def get(self, name: str, create: bool = True) -> Collection:
        if _collection_name(name) not in self.collections:
            if not create:
                hint = did_you_mean(name, self.collections)
                raise SMDebugValueError(f"there is no collection named {name!r}{hint}")
            self.collections[name] = Collection(name)
        return self.collections[name]

    def create_collection(self, name: str) -> Collection:
        """The collection of this name, made empty if there is none."""
        return self.get(name)

    def add(self, arg: Collection | str) -> None:
        """A Collection replaces any of its name. A name only makes sure that one exists."""
        if isinstance(arg, Collection):
            self.collections[arg.name] = arg
        elif isinstance(arg, str):
            self.get(arg)
        else:
            raise SMDebugTypeError(f"expected a Collection or its name, not {arg!r}")

    def get_collections(self) -> dict[str, Collection]:
        return self.collections

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CollectionManager):
            return NotImplemented
        return self.collections == other.collections

    def __repr__(self) -> str:
        return f"<CollectionManager of {', '.join(map(repr, self.collections))}>"
