"""The rule on NaN and Inf."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass

import numpy as np

from tevent.analysis._loss_scaler import LONGEST_BACKOFF, PERSISTENT
from tevent.analysis._names import (
    LOSS_SCALE,
    STEP_SKIPPED,
    layer_of,
)
from tevent.config._naming import GRADIENT_KINDS, HAND_SAVED_KINDS
from tevent.config._validators import Flag
from tevent.rules._builtin.base import Finding, Selective
from tevent.rules._builtin.selection import EVERYTHING, GRADIENTS, LOSSES
from tevent.rules._ledger import Verdict
from tevent.trials._rows import Mask, Rows
from tevent.trials._run import CAPTURE

_SPELLINGS = {"nan_count": "NaN", "posinf_count": "+Inf", "neginf_count": "-Inf"}


class _Scaler:
    """Follows the rows of a registered loss scaler."""

    def __init__(self) -> None:
        self._scale, self._skips, self._copes = math.inf, 0, False

    def absorbing_steps(self, rows: Rows) -> list[int]:
        """The steps at which a non-finite gradient is no more than an overflow. Between two
        updates, the scaler has yet to decide."""
        flags, scales = (
            dict(zip(named["step"].tolist(), named["mean"].tolist(), strict=True))
            for named in (rows.named(STEP_SKIPPED), rows.named(LOSS_SCALE))
        )
        absorbing = []
        for step in np.unique(rows["step"]).tolist():
            self._scale = scales.get(step, self._scale)
            if step in flags:
                self._skips = self._skips + 1 if flags[step] else 0
                patience = PERSISTENT if self._scale < 1 else 2 * LONGEST_BACKOFF
                self._copes = self._skips < patience
            if self._copes and flags.get(step, True):
                absorbing.append(step)
        return absorbing


@dataclass(eq=False, repr=False)
class ExplodingTensor(Selective):
    """Fires on NaN or Inf, but not on an overflow that a registered loss scaler deals with. Unless
    tensors are chosen, it also passes over masks of -Inf.

    With `allow_overflow`, infinite gradients fire only once it is clear that they do not recover.
    """

    _ROLE = EVERYTHING
    _NEEDS = ("finiteness",)
    _JUDGES_NONFINITE = True

    only_nan: Flag = False
    allow_overflow: Flag = False

    def _begin(self) -> None:
        self._losses, self._gradients = self._selection(LOSSES), self._selection(GRADIENTS)
        self._first_fault = math.inf
        self._scaler = _Scaler()
        self._began_masked: dict[int, bool] = {}
        self._in_doubt: dict[int, Verdict] = {}

    def _judge(self, rows: Rows) -> None:
        chosen = self._chosen(rows)
        counts = chosen["nan_count"] if self.only_nan else chosen.nonfinite()
        fires = counts > 0
        absorbing = self._scaler.absorbing_steps(rows) if STEP_SKIPPED in rows.source.names else []
        takes_all = not (self.collection_names or self.tensor_regex)
        if spares_masks := takes_all and not self.only_nan:
            self._note_new_names(chosen)
        if fires.any():
            excused = chosen.of_kind(*GRADIENT_KINDS, *HAND_SAVED_KINDS)
            excused &= np.isin(chosen["step"], absorbing)
            if spares_masks:
                excused |= self._masks(chosen) & ~self._gradients.mask(chosen)
            fires &= ~excused | self._losses.mask(chosen)

        def finding(at: int) -> Finding:
            if not chosen["counted"][at]:
                return None, 0, "holds NaN or Inf, going by the reductions that smdebug saved"
            held = (f"{chosen[c][at]} {word}" for c, word in _SPELLINGS.items() if chosen[c][at])
            return counts[at], 0, f"holds {' and '.join(held)} in {chosen['numel'][at]} elements"

        self._fire_where(chosen, fires, finding)
        if self.allow_overflow and (self._found or self._in_doubt):
            self._await_recovery(chosen, fires)
        # A loss is stored at an unsaved step too, and then only a capture can name the layer.
        beyond_losses = set(chosen["step"][fires & ~self._losses.mask(chosen)].tolist())
        self._first_fault = min([self._first_fault, *(beyond_losses & self._found.keys())])
        if takes_all and f"{CAPTURE}/cause" in rows.source.names:
            self._judge_captures(rows)

    def _judge_captures(self, rows: Rows) -> None:
        """A capturing hook looks at the results of models and losses at unsaved steps too."""
        causes, offenders = (rows.named(f"{CAPTURE}/{name}") for name in ("cause", "offender"))
        kept = offenders["nan_count"] if self.only_nan else offenders.nonfinite()
        counts = dict(zip(offenders.tuples("step", "worker"), kept.tolist(), strict=True))
        for at, (step, worker) in enumerate(causes.tuples("step", "worker")):
            count = counts.get((step, worker))  # a device does not keep the offender
            document = causes.value(at)
            if step >= self._first_fault or document is None or (self.only_nan and not count):
                continue
            cause = json.loads(document.item())
            if layer_of(name := cause["tensor"]) and not cause.get("may_be_mask"):
                verdict = self._found.setdefault(cause["step"], Verdict([], 0))
                if all(firing.tensor != name for firing in verdict.firings):
                    finding = count, 0, "was captured with NaN or Inf"
                    self._fire(cause["step"], name, causes.text("worker", at), finding)
                    verdict.firings.sort(key=lambda firing: firing.tensor != name)

    def _note_new_names(self, rows: Rows) -> None:
        if len(self._began_masked) < len(rows.source.names):
            names, first = np.unique(rows["name"], return_index=True)
            masked = (rows["neginf_count"] > 0) & (rows["neginf_count"] < rows["numel"])
            new = dict(zip(names.tolist(), masked[first].tolist(), strict=True))
            self._began_masked = {**new, **self._began_masked}

    def _masks(self, rows: Rows) -> Mask:
        """If a layer's -Inf does harm, a NaN or an infinite loss follows, and fires."""
        hidden, zeros = rows["neginf_count"], rows["zero_count"]
        additive = (zeros > 0) & (zeros + hidden == rows["numel"])
        from_start = np.isin(rows["name"], [n for n, was in self._began_masked.items() if was])
        deliberate = rows.of_kind("input", "output", "buffer")
        deliberate |= rows.of_kind("custom", "parameter") & (from_start | additive)
        masks: Mask = deliberate & (hidden == rows.nonfinite())
        return masks

    def _await_recovery(self, rows: Rows, fires: Mask) -> None:
        steps, is_gradient = rows["step"], rows.of_kind(*GRADIENT_KINDS)
        infinite = set(steps[fires & is_gradient & (rows.nonfinite() > rows["nan_count"])].tolist())
        follows = is_gradient | rows.of_kind("scalar") & ~self._losses.mask(rows)
        harmed = set(steps[fires & ~follows].tolist())
        for step in sorted({*self._found, *np.unique(steps[is_gradient]).tolist()}):
            if step not in self._found:
                self._in_doubt.clear()
            elif step in harmed or len(self._in_doubt) >= LONGEST_BACKOFF:
                self._finish()
            elif step in infinite or self._in_doubt:
                self._in_doubt[step] = self._found.pop(step)

    def _finish(self) -> None:
        self._found.update(self._in_doubt)
        self._in_doubt.clear()
