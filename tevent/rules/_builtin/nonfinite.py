"""The rule on NaN and Inf."""

from __future__ import annotations

import json
import math

import numpy as np

from tevent.analysis._loss_scaler import LossScaler, StepFlags
from tevent.analysis._masks import MASKED_AT_WILL, Masks, may_overflow
from tevent.analysis._names import STEP_SKIPPED, layer_of
from tevent.analysis._survey import Signs, note_masks
from tevent.config._naming import GRADIENT_KINDS
from tevent.config._validators import Flag
from tevent.rules._builtin.base import Finding, Selective
from tevent.rules._builtin.selection import EVERYTHING, GRADIENTS, LOSSES
from tevent.rules.rule import Verdict
from tevent.trials._rows import Mask, Rows
from tevent.trials._run import CAPTURE

_SPELLINGS = {"nan_count": "NaN", "posinf_count": "+Inf", "neginf_count": "-Inf"}


class ExplodingTensor(Selective):
    """Fires when a tensor holds NaN or Inf.

    It spares an overflow at an update that a loss scaler is known to have skipped and, unless
    tensors are chosen, masks of -Inf.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge, in place of all tensors.
        tensor_regex: Patterns of names to judge, besides those collections.
        only_nan: Whether to pass over Inf.
        allow_overflow: Whether infinite gradients fire only once it is clear that they do not
            recover, as under a loss scaler that the hook cannot see.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(ExplodingTensor(trial, only_nan=True), end_step=1000)
    """

    _ROLE = EVERYTHING
    _NEEDS = ("finiteness",)
    _JUDGES_NONFINITE = True

    only_nan: Flag = False
    allow_overflow: Flag = False

    def _begin(self) -> None:
        self._losses, self._gradients = self._selection(LOSSES), self._selection(GRADIENTS)
        self._first_fault = math.inf
        self._scaler, self._masks = LossScaler(), Masks()
        self._in_doubt: dict[int, Verdict] = {}
        """What `allow_overflow` holds back, by step, until it is clear whether it does harm."""

    def _judge(self, rows: Rows) -> None:
        chosen = self._chosen(rows)
        counts = chosen["nan_count"] if self.only_nan else chosen.nonfinite()
        fires = counts > 0
        absorbing: list[int] = []
        if STEP_SKIPPED in rows.source.names:
            self._scaler.read(rows)
            absorbing = list(filter(self._scaler.follow, np.unique(rows["step"]).tolist()))
        takes_all = not (self.collection_names or self.tensor_regex)
        spares_masks = takes_all and not self.only_nan
        if spares_masks and len(self._masks.first_seen) < len(rows.source.names):
            note_masks(self._masks, chosen, Signs(chosen))
        if fires.any():
            excused = np.isin(chosen["step"], absorbing) & chosen.where(may_overflow)
            if spares_masks:
                signs = Signs(chosen)
                deliberate = chosen.of_kind(*MASKED_AT_WILL) | signs.additive_mask
                deliberate |= chosen.map("name", self._masks.from_start)
                excused |= signs.maybe_mask & deliberate & ~self._gradients.mask(chosen)
            fires &= ~excused | self._losses.mask(chosen)

        def finding(at: int) -> Finding:
            if not chosen["counted"][at]:
                return None, 0, "holds NaN or Inf, going by the reductions that smdebug saved"
            held = (f"{chosen[c][at]} {word}" for c, word in _SPELLINGS.items() if chosen[c][at])
            return counts[at], 0, f"holds {' and '.join(held)} in {chosen['numel'][at]} elements"

        self._fire_where(chosen, fires, finding)
        if self.allow_overflow and (self._found or self._in_doubt):
            self._await_recovery(chosen, fires)
        if self._found:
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

    def _await_recovery(self, rows: Rows, fires: Mask) -> None:
        """Moves the verdicts on overflows from `_found` to `_in_doubt`, and back if they harm."""
        gradient, flags = rows.of_kind(*GRADIENT_KINDS), StepFlags()
        follows = gradient | (rows.of_kind("scalar") & ~self._losses.mask(rows))
        infinite = fires & gradient & (rows.nonfinite() > rows["nan_count"])
        flags.add(rows, fires & ~follows, gradient, fires & follows, infinite)
        for step in sorted(flags):
            self._release(self._scaler.await_recovery(step, flags[step]))
            if step in self._scaler.in_doubt:
                self._in_doubt[step] = self._found.pop(step)

    def _release(self, blamed: list[int]) -> None:
        """Fires what was held back of the blamed steps, and forgets what is no longer in doubt."""
        for step in self._in_doubt.keys() & blamed:
            self._found[step] = self._in_doubt[step]
        self._in_doubt = {s: v for s, v in self._in_doubt.items() if s in self._scaler.in_doubt}

    def _finish(self) -> None:
        self._release(self._scaler.settle())
