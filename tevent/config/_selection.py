"""Which tensors are due at a step, and what is wanted of each."""

from __future__ import annotations

import re
from collections.abc import Collection as Names
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tevent.config._collection import OPT_IN_PREFIXES, Collection, CollectionKeys
from tevent.config._modes import ModeKeys
from tevent.config._reductions import ReductionConfig
from tevent.config._schedule import SaveConfig, SaveConfigMode, filled_from
from tevent.exceptions import SMDebugValueError

_MODES_WITHOUT_GRADIENTS = (ModeKeys.EVAL, ModeKeys.PREDICT)
_OF_TRAINING_ONLY = (
    CollectionKeys.GRADIENTS,
    CollectionKeys.ACTIVATION_GRADIENTS,
    CollectionKeys.OPTIMIZER_STATE,
    CollectionKeys.UPDATES,
)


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
        self.selectors = [
            selector
            for collection in self.named_by(self.active)
            for selector in (*collection.include_regex, *collection.tensor_names)
        ]
        """The patterns and names of the active collections."""
        # `holding_any` tries the index 0, and each index in a selector such as "fc_output_2".
        endings = (text.partition("put")[2] for text in self.selectors)
        self._indices = {0, *(int(n) for ending in endings for n in re.findall(r"\d+", ending))}
        self.opted_in = {
            name
            for name, prefix in OPT_IN_PREFIXES.items()
            if any(prefix in selector for selector in self.selectors)
        }
        """The opt-in collections whose kind of tensor any active collection may select."""
        self._schedules = {mode.name: self._distinct_schedules(mode) for mode in ModeKeys}

    def _distinct_schedules(self, mode: ModeKeys) -> list[tuple[SaveConfigMode, int]]:
        """Each schedule once, with the collections that have it, so that `due` tests it once."""
        schedules: list[tuple[SaveConfigMode, int]] = []
        for name, collection in self.collections.items():
            if name in _OF_TRAINING_ONLY and mode in _MODES_WITHOUT_GRADIENTS:
                continue
            assert collection.save_config is not None
            schedule = collection.save_config.get_save_config(mode)
            shared = sum(bits for other, bits in schedules if other == schedule)
            schedules = [entry for entry in schedules if entry[0] != schedule]
            schedules.append((schedule, shared | self._bits[name]))
        return schedules

    def bits_of(self, names: Iterable[str]) -> int:
        return sum({self._bits[name] for name in names})

    def named_by(self, bits: int) -> list[Collection]:
        return [self.collections[name] for name, bit in self._bits.items() if bit & bits]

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
            matching = (c.name for c in self.named_by(self.active) if c.matches(tensor_name))
            self._members[tensor_name] = self.bits_of(matching)
        return self._members[tensor_name]

    def holding_any(self, prefix: str) -> int:
        """The active collections that any of a layer's tensors, `<prefix>_<k>`, belongs to."""
        bits = 0
        for index in self._indices:
            bits |= self.holding(f"{prefix}_{index}")
        return bits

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
