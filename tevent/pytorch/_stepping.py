"""Decides where a PyTorch script's steps begin."""

from __future__ import annotations

import torch

from tevent._warnings import warn_safely
from tevent.pytorch._names import Root
from tevent.pytorch._optimizers import MOST_UPDATES_IN_A_STEP, Optimizers
from tevent.pytorch._sink import Recording

current_backward_pass = torch._C._current_graph_task_id
MODES_WITHOUT_UPDATES = ("EVAL", "PREDICT")

# So many calls without an update are more likely a mistake than gradient accumulation.
MOST_CALLS_IN_A_STEP = 2048

UNSEEN_CALLS = (
    "Hooks miss a direct call of forward(), and a graph that was compiled before the model was "
    "registered: call torch.compiler.reset() after registering"
)


class Stepping(Recording):
    """A step is one call of a model or, with optimizers, one round of their updates. It stays open
    until the next one's work begins, so what a script saves after an update belongs to it."""

    def _attach_nothing(self) -> None:
        super()._attach_nothing()
        self._roots: list[Root] = []
        self._optimizers = Optimizers()
        self._passes = self._passes_before = 0
        """The backward passes of this round, and of the last one that had any."""
        self._calls = self._calls_before = 0
        """Likewise, the calls of a model with gradients on that an update should follow."""
        self._calls_seen = False
        """Whether a model has been called with gradients on."""
        self._calls_missed = False
        """Whether a backward pass has come without that."""

    def _detach(self) -> None:
        for watch in self._optimizers:
            watch.remove()
        # Learning rates keep the run from being empty, which would have had its own warning.
        writer, never_due = self._attempt.writer, self._has_stepped and self._last_saved_step < 0
        if self._optimizers and never_due and writer and not writer.is_empty:
            warn_safely(
                f"{writer.folder.url} holds no more than what is saved at every step: up to step "
                f"{self.step}, none of the collections {list(self.include_collections)} was due"
            )
        super()._detach()

    def _end_last_step(self) -> None:
        is_unusual = 2 * max(1, self._calls_before) < self._calls < MOST_CALLS_IN_A_STEP
        if is_unusual and self._lacks_updates():
            warn_safely(self._lack_of_updates())
        super()._end_last_step()

    def _end_step(self) -> None:
        super()._end_step()
        self._begin_round()

    def _begin_round(self) -> None:
        self._passes, self._passes_before = 0, self._passes or self._passes_before
        self._calls, self._calls_before = 0, self._calls or self._calls_before
        self._optimizers.begin_round()

    def _model_called(self) -> None:
        if not self._optimizers or self._mode_name in MODES_WITHOUT_UPDATES:
            self._forward_began()
        else:
            self._work_began()
            self._calls += torch.is_grad_enabled()
            if self._calls == MOST_CALLS_IN_A_STEP and self._lacks_updates():
                self._warn_once("no updates", self._lack_of_updates())
        if not self._calls_seen and torch.is_grad_enabled():
            self._calls_seen, self._calls_missed = True, False
            self._way_of_counting_changed()

    def _lacks_updates(self) -> bool:
        return not (self._explicit_steps or self._optimizers.have_updated())

    def _lack_of_updates(self) -> str:
        return (
            f"step {self.step} holds {self._calls} calls of a model, because no registered "
            "optimizer has updated since it began. Register the one whose step() is called"
        )

    def _way_of_counting_changed(self) -> None:
        """From now on backward passes are needed to count steps, or are no longer."""

    def _work_began(self) -> None:
        """A forward pass, a backward pass or an update, which may be the first of a step."""
        over = self._optimizers.round_is_over() if self._optimizers else self._passes > 0
        if self._explicit_steps:
            if over:
                self._begin_round()
        elif over or not self._in_step or self._step_mode_name != self._mode_name:
            self._forward_began()

    def _count_backward_pass(self) -> None:
        if self._calls_seen and self._optimizers and self._optimizers.round_is_over():
            self._calls_seen = False  # a call would have begun the next round
            self._way_of_counting_changed()
        if not self._calls_seen:
            self._calls_missed = True
            if not self._explicit_steps:
                self._warn_once(
                    "unseen calls",
                    f"a backward pass came without a call of {self._roots[0].label!r}, so it "
                    "begins a step: tensors may be missing, and what is saved before it "
                    f"may be filed a step early, unless begin_step() is used. {UNSEEN_CALLS}",
                )
        if self._optimizers or self._calls_missed:
            self._work_began()
        self._passes += 1

    def _stop_waiting_for_idle_optimizers(self) -> None:
        for watch in self._optimizers.give_up_on_idle():
            if not self._explicit_steps:
                self._warn_once(
                    ("idle", watch.number),
                    f"step {self.step} holds {MOST_UPDATES_IN_A_STEP} updates, because it waited "
                    f"for one by optimizer {watch.number} ({type(watch.optimizer).__name__}); "
                    "steps now go on without it. Register an optimizer when it comes into use",
                )
