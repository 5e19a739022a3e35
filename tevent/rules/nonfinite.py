"""The rule on NaN and Inf."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tevent.rules.built_in import Finding, Selective
from tevent.rules.parameters import Flag
from tevent.rules.rows import Mask, Rows
from tevent.rules.selection import EVERYTHING, LOSS_SCALE, LOSSES, skipped_steps

_SPELLINGS = {"nan_count": "NaN", "posinf_count": "+Inf", "neginf_count": "-Inf"}


@dataclass(eq=False, repr=False)
class ExplodingTensor(Selective):
    """Fires on NaN or Inf, but not on an overflow that a loss scaler deals with. Unless tensors are
    chosen, it also passes over masks of -Inf."""

    only_nan: Flag = False

    def _begin(self) -> None:
        self._chosen = self._select(EVERYTHING)
        self._losses = self._selection(LOSSES)
        self._began_masked: dict[int, bool] = {}

    def _judge(self, rows: Rows) -> None:
        chosen = self._chosen(rows)
        counts = chosen["nan_count"] if self.only_nan else chosen.nonfinite()
        fires = counts > 0
        spares_masks = not (self.collection_names or self.tensor_regex or self.only_nan)
        if spares_masks:
            self._note_new_names(chosen)
        if fires.any():
            excused = self._overflows(chosen, rows)
            if spares_masks:
                excused |= self._masks(chosen)
            fires &= ~excused | self._losses.mask(chosen)

        def finding(at: int) -> Finding:
            held = (f"{chosen[c][at]} {word}" for c, word in _SPELLINGS.items() if chosen[c][at])
            return counts[at], 0, f"holds {' and '.join(held)} in {chosen['numel'][at]} elements"

        self._fire_where(chosen, fires, finding)

    def _note_new_names(self, rows: Rows) -> None:
        if len(self._began_masked) < len(rows.source.names):
            names, first = np.unique(rows["name"], return_index=True)
            masked = (rows["neginf_count"] > 0) & (rows["neginf_count"] < rows["numel"])
            new = dict(zip(names.tolist(), masked[first].tolist(), strict=True))
            self._began_masked = {**new, **self._began_masked}

    def _masks(self, rows: Rows) -> Mask:
        """If a layer's -Inf does harm, a NaN or an infinite loss follows, and fires."""
        hidden, zeros = rows["neginf_count"], rows["zero_count"]
        from_start = np.isin(
            rows["name"], [n for n, masked in self._began_masked.items() if masked]
        )
        by_hand = rows.of_kind("custom") & (
            from_start | (zeros > 0) & (zeros + hidden == rows["numel"])
        )
        masks: Mask = (hidden == rows.nonfinite()) & (
            rows.of_kind("input", "output", "buffer") | by_hand
        )
        return masks

    def _overflows(self, chosen: Rows, rows: Rows) -> Mask:
        """A scaler that has backed off below 1 has not met a mere overflow."""
        scales = rows.named(LOSS_SCALE)
        steps = np.setdiff1d(skipped_steps(rows), scales["step"][scales["mean"] < 1])
        backward = chosen.of_kind("gradient", "activation_gradient", "scalar", "custom")
        overflows: Mask = backward & np.isin(chosen["step"], steps)
        return overflows
