"""Named groups of tensors, each with its own schedule and reductions."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tevent.config._patterns import Patterns, checked_patterns
from tevent.config._reductions import ReductionConfig
from tevent.config._schedule import SaveConfig, as_save_config
from tevent.config._snapshot import Config, Setting, SettingDict, SettingList, SettingSet
from tevent.config._spelling import did_you_mean
from tevent.config._validators import flag, flattened, listed, mapping, tensor_name
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

LOSS_REGEX = r"[Ll]oss_(?!input).*output"


class CollectionKeys:
    """The customary names of collections.

    WEIGHTS, BIASES, GRADIENTS, LOSSES, DEFAULT and ALL always exist. BUFFERS, OPTIMIZER_STATE,
    UPDATES and ACTIVATION_GRADIENTS are recorded only if a hook's `include_collections` names
    them. SCALARS lists what `save_scalar` stores. The rest are smdebug's names, and hold what they
    are given: patterns, names, or tensors from `save_tensor`.

    Example:
        >>> CollectionKeys.WEIGHTS
        'weights'
    """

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
    TENSORFLOW_SUMMARIES = "tensorflow_summaries"
    HYPERPARAMETERS = "hyperparameters"
    FEATURE_IMPORTANCE = "feature_importance"
    AVERAGE_SHAP = "average_shap"
    FULL_SHAP = "full_shap"
    TREES = "trees"


CUSTOMARY_NAMES = frozenset(name for key, name in vars(CollectionKeys).items() if key.isupper())
"""These are no misspellings, even if they select nothing."""
OF_SCALARS = frozenset({CollectionKeys.SCALARS, CollectionKeys.METRICS, CollectionKeys.SM_METRICS})
"""Scripts include these to have their scalars saved, which happens in any case."""

WATCHED = "watched"
"""The collection of `tevent.watch`. It holds no inputs of inner layers, whatever its pattern."""

BUILT_IN_COLLECTIONS = {
    CollectionKeys.WEIGHTS: [r"^(?!gradient).*weight"],
    CollectionKeys.BIASES: [r"^(?!gradient).*bias"],
    CollectionKeys.GRADIENTS: [r"^gradient"],
    CollectionKeys.LOSSES: [LOSS_REGEX],
    CollectionKeys.DEFAULT: [],
    CollectionKeys.ALL: [],
}
"""The collections that always exist, with their patterns."""

# A name that starts with one of these is selected only by a pattern that spells the prefix out.
# Otherwise `weights` would match `update/Net_fc.weight`, and `save_all` would triple a run's cost.
OPT_IN_PREFIXES = {
    CollectionKeys.BUFFERS: "buffer/",
    CollectionKeys.OPTIMIZER_STATE: "optimizer_state/",
    CollectionKeys.UPDATES: "update/",
    CollectionKeys.ACTIVATION_GRADIENTS: "activation_gradient/",
}
OPT_IN_PATTERNS = {name: f"^{prefix}" for name, prefix in OPT_IN_PREFIXES.items()}
STOCK_PATTERNS = {**OPT_IN_PATTERNS, CollectionKeys.SCALARS: "^scalar/"}
"""What a collection of such a name selects, unless it is built with patterns or names."""


def _collection_name(value: object, name: str = "name") -> str:
    if not isinstance(value, str):
        raise SMDebugTypeError(f"a collection's {name} must be a string, not {value!r}")
    if not value:
        raise SMDebugValueError(f"a collection's {name} cannot be empty")
    return value


def collection_name(value: object) -> str:
    """The name of a collection that is given as itself or by name."""
    return _collection_name(value.name if isinstance(value, Collection) else value)


def collection_names(value: object, name: str = "") -> list[str]:
    """Each name once, of one collection or of lists of them."""
    return SettingList(dict.fromkeys(map(collection_name, flattened(value))))


def selecting(patterns: Patterns, name: str) -> Iterator[str]:
    """The patterns that select a tensor."""
    prefix = name[: name.find("/") + 1]
    required = prefix if prefix in OPT_IN_PREFIXES.values() else ""
    return (pattern for pattern in patterns.matching(name) if required in pattern)


class _PatternList(SettingList[str]):
    """The list `include_regex`, which may be too long to go through for each name."""

    @functools.cached_property
    def patterns(self) -> Patterns:
        return Patterns(checked_patterns(self))

    def edited(self) -> None:
        vars(self).pop("patterns", None)
        vars(self).pop("members", None)
        super().edited()

    def append_if_new(self, pattern: str) -> None:
        members = vars(self).get("members") or set(self)
        if pattern not in members:
            self.append(pattern)
            members.add(pattern)
        vars(self)["members"] = members


def _patterns(value: Any, name: str) -> _PatternList:
    return _PatternList(() if value is None else checked_patterns(value))


def _tensor_names(value: object, name: str) -> set[str]:
    given = [value] if isinstance(value, str) else listed(value)
    return SettingSet(tensor_name(item, only_selects=True) for item in given)


def checked_reduction_config(value: object, name: str) -> ReductionConfig | None:
    if value is None or isinstance(value, ReductionConfig):
        return value
    raise SMDebugTypeError(f"{name} must be a ReductionConfig, not {value!r}")


def _save_config(value: object, name: str) -> SaveConfig | None:
    return None if value is None else as_save_config(value, name)


class _Layers(SettingList[tuple[Callable[[], Any], bool, bool]]):
    """Refers to layers of a live model, so a pickle leaves them out and a deep copy shares them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Layers, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> _Layers:
        return _Layers(self)


def _weakly(layer: object) -> Callable[[], Any]:
    try:
        return weakref.ref(layer)
    except TypeError:  # it is no layer, as the hook will say
        return lambda: layer


class Collection(Config):
    """A named group of tensors, with its own schedule and reductions.

    Each argument is also an attribute, which may be edited at any time.

    Args:
        name: What `include_collections` and queries call it.
        include_regex: One regex or several. A tensor belongs if one is found in its name.
        tensor_names: One exact name or several.
        reduction_config: What to keep of each tensor. None means the hook's.
        save_config: The steps to save: a `SaveConfig`, a `SaveConfigMode`, or a dict from mode to
            `SaveConfigMode`. None means the hook's.
        save_histogram: Whether export to TensorBoard draws histograms of these tensors.

    Example:
        >>> activations = Collection("activations", "relu", save_config=SaveConfig(save_interval=9))
        >>> activations.matches("relu1_output_0")
        True
    """

    name = Setting(_collection_name)
    include_regex = Setting(_patterns)
    tensor_names = Setting(_tensor_names)
    reduction_config = Setting(checked_reduction_config)
    save_config = Setting(_save_config)
    save_histogram = Setting(flag)
    _layers = Setting(lambda value, name: _Layers(value))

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
            include_regex = STOCK_PATTERNS.get(name)
        self.include_regex = include_regex
        self.tensor_names = tensor_names
        self.reduction_config = reduction_config
        self.save_config = save_config
        self.save_histogram = save_histogram
        self._layers = ()

    @property
    def layers(self) -> tuple[tuple[Any, bool, bool], ...]:
        """Each `(layer, inputs, outputs)` that was added. The collection keeps no layer alive."""
        added = ((reference(), inputs, outputs) for reference, inputs, outputs in self._layers)
        return tuple(entry for entry in added if entry[0] is not None)

    def __hash__(self) -> int:
        return hash(self.name)

    def matches(self, name: str) -> bool:
        """Returns whether a tensor belongs to the collection.

        Args:
            name: The tensor's name. One with an opt-in prefix, such as "update/", matches only
                the patterns that contain that prefix.

        Example:
            >>> weights = Collection("weights", "weight")
            >>> weights.matches("fc.weight"), weights.matches("update/fc.weight")
            (True, False)
        """
        own: list[str] = self.include_regex  # a subclass may hold a plain list
        found = selecting(own.patterns if isinstance(own, _PatternList) else Patterns(own), name)
        return name in self.tensor_names or next(found, None) is not None

    def include(self, t: str | Iterable[str]) -> None:
        """Adds patterns that the collection does not have yet.

        Args:
            t: One regex or several.

        Example:
            >>> collection = Collection("own", "relu")
            >>> collection.include(["relu", "conv"])
            >>> collection.include_regex
            ['relu', 'conv']
        """
        own: list[str] = self.include_regex
        for pattern in checked_patterns(t):
            if isinstance(own, _PatternList):
                own.append_if_new(pattern)
            elif pattern not in own:
                own.append(pattern)

    def add_tensor_name(self, tname: str) -> None:
        """Selects one tensor.

        Args:
            tname: Its exact name.
        """
        self.tensor_names.add(tensor_name(tname))

    def has_tensor_name(self, tname: str) -> bool:
        """Returns whether `tensor_names` holds a name. `matches` tries the patterns too.

        Args:
            tname: The exact name.
        """
        return tname in self.tensor_names

    def remove_tensor_name(self, tname: str) -> None:
        """Removes a name from `tensor_names`, if it is there.

        Args:
            tname: The exact name.
        """
        self.tensor_names.discard(tname)

    def add_block_tensors(self, block: object, inputs: bool = False, outputs: bool = True) -> None:
        """Selects the tensors of a Gluon block.

        Args:
            block: A block of the model that the hook records.
            inputs: Select its inputs.
            outputs: Select its outputs.
        """
        self.add_module_tensors(block, inputs, outputs)

    def add_module_tensors(
        self, module: object, inputs: bool = False, outputs: bool = True
    ) -> None:
        """Selects the tensors of a PyTorch module.

        Args:
            module: A layer of the model that the hook records.
            inputs: Select its inputs.
            outputs: Select its outputs.
        """
        self._layers.append((_weakly(module), inputs, outputs))

    def to_json_dict(self) -> dict[str, Any]:
        """Returns the form that a run stores, which `from_dict` reads back. It has no layers."""
        # Keys may be added, but stored runs need the existing ones to stay as they are.
        reductions, schedule = self.reduction_config, self.save_config
        return {
            "name": self.name,
            "include_regex": list(self.include_regex),
            "tensor_names": sorted(self.tensor_names),
            "reduction_config": None if reductions is None else reductions.to_json_dict(),
            "save_config": None if schedule is None else schedule.to_json_dict(),
            "save_histogram": self.save_histogram,
        }

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> Collection:
        """Builds one from a dict.

        Args:
            params: What `to_json_dict` returns. Only "name" is needed. Unknown keys are ignored.

        Example:
            >>> Collection.from_dict({"name": "own", "include_regex": ["relu"]}).include_regex
            ['relu']
        """
        params = mapping(params, "a collection")
        reductions, schedule = params.get("reduction_config"), params.get("save_config")
        return cls(
            _collection_name(params.get("name")),
            params.get("include_regex"),
            params.get("tensor_names"),
            None if reductions is None else ReductionConfig.from_dict(reductions),
            None if schedule is None else SaveConfig.from_dict(schedule),
            params.get("save_histogram", True),
        )


def _collections_by_name(value: object, name: str) -> dict[str, Collection]:
    collections = SettingDict(mapping(value, name))
    for key, collection in collections.items():
        _collection_name(key)
        if not isinstance(collection, Collection):
            raise SMDebugTypeError(f"collection {key!r} must be a Collection, not {collection!r}")
    return collections


@dataclass(init=False, repr=False)
class CollectionManager:
    """A hook's collections, by name. They are in the dict `collections`.

    Args:
        collections: Collections to start with, by name.
        create_default: Add the built-in collections that `collections` lacks.
        loss_regex: The pattern of the built-in collection "losses".

    Example:
        >>> list(CollectionManager().collections)
        ['weights', 'biases', 'gradients', 'losses', 'default', 'all']
    """

    collections: Setting[dict[str, Collection]] = Setting(_collections_by_name)

    def __init__(
        self,
        collections: Mapping[str, Collection] | None = None,
        create_default: bool = True,
        loss_regex: str = LOSS_REGEX,
    ) -> None:
        patterns = {**BUILT_IN_COLLECTIONS, CollectionKeys.LOSSES: [loss_regex]}
        built_in = {name: Collection(name, patterns[name]) for name in patterns if create_default}
        self.collections = {**built_in, **mapping(collections or {}, "collections")}

    def get(self, name: str, create: bool = True) -> Collection:
        """Returns a collection.

        Args:
            name: Its name.
            create: Make it if there is none. Otherwise that raises `SMDebugValueError`.

        Example:
            >>> CollectionManager().get("gradients").include_regex
            ['^gradient']
        """
        if _collection_name(name) not in self.collections:
            if not create:
                hint = did_you_mean(name, self.collections)
                raise SMDebugValueError(f"there is no collection named {name!r}{hint}")
            self.collections[name] = Collection(name)
        return self.collections[name]

    def create_collection(self, name: str) -> Collection:
        """`get`, by smdebug's other name for it.

        Args:
            name: The collection's name. It is made empty if there is none.
        """
        return self.get(name)

    def add(self, arg: Collection | str) -> None:
        """Adds a collection.

        Args:
            arg: A `Collection`, which replaces any of its name; or a name, for which a collection
                is made if there is none.
        """
        if not isinstance(arg, Collection):
            self.get(arg)
        elif self.collections.get(arg.name) is not arg:
            self.collections[arg.name] = arg

    def get_collections(self) -> dict[str, Collection]:
        """Returns the dict `collections` itself, so that edits to it count."""
        return self.collections

    def __repr__(self) -> str:
        return f"<CollectionManager of {', '.join(map(repr, self.collections))}>"
