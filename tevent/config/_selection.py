"""Which tensors are due at a step, and what is wanted of each."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection as Names
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tevent.config._collection import OPT_IN_PREFIXES, WATCHED, Collection, CollectionKeys
from tevent.config._membership import Membership
from tevent.config._modes import ModeKeys
from tevent.config._reductions import ReductionConfig
from tevent.config._schedule import SaveConfig, SaveConfigMode, filled_from, schedule_key
from tevent.exceptions import SMDebugValueError

_MODES_WITHOUT_GRADIENTS = (ModeKeys.EVAL, ModeKeys.PREDICT)
_OF_TRAINING_ONLY = (
    CollectionKeys.GRADIENTS,
    CollectionKeys.ACTIVATION_GRADIENTS,
    CollectionKeys.OPTIMIZER_STATE,
    CollectionKeys.UPDATES,
)
# A number in a pattern is no tensor's index if a letter must follow it. A # may begin a comment.
_INDEX = re.compile(r"\d+(?![^|()\[#]*(?<!\\)[A-Za-z](?![*?{]))")


@dataclass(frozen=True)
class Wanted:
    """What to store of a tensor. `keep` says whether its values are stored."""

    keep: bool
    reductions: tuple[str, ...]
    digest: bool
    histogram: bool


def resolved(
    collection: Collection,
    more_patterns: list[str],
    save_config: SaveConfig,
    reduction_config: ReductionConfig | None,
) -> Collection:
    """A copy of the collection, with the hook's schedule and reductions where it has none."""
    reductions = collection.reduction_config or reduction_config
    return Collection(
        collection.name,
        [*collection.include_regex, *more_patterns],
        collection.tensor_names,
        None if collection.name == CollectionKeys.LOSSES else reductions,
        filled_from(collection.save_config, save_config),
        collection.save_histogram,
    )


class Selection:
    """The resolved collections of a hook, until the next edit.

    A set of collections is an int, with a bit for each. With `histograms`, a tensor whose values
    are not kept gets a histogram for TensorBoard to draw.
    """

    def __init__(
        self, collections: Mapping[str, Collection], active: Names[str], histograms: bool = False
    ) -> None:
        for name, collection in collections.items():
            if collection.name != name:
                raise SMDebugValueError(
                    f"the hook knows the collection {collection.name!r} as {name!r}; "
                    "to rename one, add a new Collection"
                )
        self.collections = collections
        self._histograms = histograms
        self._bits = {name: 1 << index for index, name in enumerate(collections)}
        self.active = self.bits_of(active)
        self._members: dict[str, int] = {}
        self._listed = list(collections.values())
        included = self.named_by(self.active)
        self.membership = Membership(included)
        patterns = [pattern for collection in included for pattern in collection.include_regex]
        names = [name for collection in included for name in collection.tensor_names]
        # `holding_any` tries the index 0, and each index in a selector such as "fc_output_2".
        endings = (pattern.partition("put")[2] for pattern in patterns)
        self._indices = {"0", *(str(int(n)) for text in endings for n in _INDEX.findall(text))}
        self._named_indices: dict[str, set[str]] = defaultdict(set)
        for prefix, _, index in (name.rpartition("_") for name in names):
            if prefix.endswith("put") and index.isdigit():
                self._named_indices[prefix].add(index)
        selectors = "\n".join([*patterns, *names])
        self.opted_in = {name for name, prefix in OPT_IN_PREFIXES.items() if prefix in selectors}
        """The opt-in collections whose kind of tensor any active collection may select."""
        self._schedules = {mode.name: self._distinct_schedules(mode) for mode in ModeKeys}
        usual = schedule_key(SaveConfigMode(save_interval=1))
        self.every_step = sum(self._bits.values())
        """The collections that have no other schedule, in any mode. A budget thins only those."""
        for schedule, bits in itertools.chain(*self._schedules.values()):
            if schedule_key(schedule) != usual:
                self.every_step &= ~bits
        self.watched = self._bits.get(WATCHED, 0)

    @property
    def is_thinned(self) -> bool:
        """Whether a budget has a say in when the collection of `watch` is due."""
        return bool(self.every_step & self.watched)

    @property
    def is_steady(self) -> bool:
        """Whether the same collections are due at every step."""
        return self.every_step.bit_count() == len(self._bits)

    def _distinct_schedules(self, mode: ModeKeys) -> list[tuple[SaveConfigMode, int]]:
        """Each schedule once, with the collections that have it, so that `due` tests it once."""
        schedules: dict[object, tuple[SaveConfigMode, int]] = {}
        for name, collection in self.collections.items():
            if name in _OF_TRAINING_ONLY and mode in _MODES_WITHOUT_GRADIENTS:
                continue
            assert collection.save_config is not None
            schedule = collection.save_config.get_save_config(mode)
            key = schedule_key(schedule)
            schedules[key] = schedule, schedules.get(key, (None, 0))[1] | self._bits[name]
        return list(schedules.values())

    def bits_of(self, names: Iterable[str]) -> int:
        return sum({self._bits[name] for name in names})

    def named_by(self, bits: int) -> list[Collection]:
        named = []
        while bits:
            named.append(self._listed[(bits & -bits).bit_length() - 1])
            bits &= bits - 1
        return named

    def due(self, mode_name: str, mode_step: int) -> int:
        """The collections that are due. Inactive ones count, since `save_tensor` may name them."""
        due = 0
        for schedule, bits in self._schedules[mode_name]:
            if schedule.should_save_step(mode_step):
                due |= bits
        return due

    def holding(self, tensor_name: str) -> int:
        """The active collections that the tensor belongs to."""
        if tensor_name not in self._members:
            self._members[tensor_name] = self.bits_of(self.membership.holders(tensor_name))
        return self._members[tensor_name]

    def holding_any(self, prefix: str) -> int:
        """The active collections that any of a layer's tensors, `<prefix>_<k>`, belongs to."""
        bits = 0
        for index in self._indices.union(self._named_indices.get(prefix, ())):
            bits |= self.holding(f"{prefix}_{index}")
        return bits

    def asks_for(self, prefix: str) -> bool:
        """Whether a layer's tensors are selected by more than `watch`, which takes all."""
        return bool(self.holding_any(prefix) & ~self.watched)

    def gives_loss(self, prefix: str) -> bool:
        return bool(self.holding_any(prefix) & self._bits[CollectionKeys.LOSSES])

    def wanted(self, bits: int) -> Wanted:
        """The union of what these collections ask for."""
        collections = self.named_by(bits)
        configs = [collection.reduction_config for collection in collections]
        given = [config for config in configs if config is not None]
        keep = len(given) < len(configs) or any(config.save_raw_tensor for config in given)
        drawn = self._histograms and not keep and any(c.save_histogram for c in collections)
        return Wanted(
            keep=keep,
            reductions=tuple(dict.fromkeys(name for config in given for name in config.names())),
            digest=any(config.digest for config in given),
            histogram=drawn or any(config.histogram for config in given),
        )
