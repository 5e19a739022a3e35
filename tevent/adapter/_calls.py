"""Reports calls to the clock for a framework whose models do not show whether they validate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tevent._session.counters import EVAL, TRAIN
from tevent._session.listener import Listener
from tevent._session.session import Session


class ModelCalls(Listener):
    """Takes each outermost call of a model, or of a part that the script calls in its place.

    A call with neither gradients nor training mode may be validation, a teacher's or a GAN's
    generator's. Where it can be any of them, the step's mode waits for the calls that follow.

    Args:
        session: The hook's session.

    Attributes:
        optimized: The models that an optimizer is known to train. The adapter adds to it.

    Example:
        >>> import tevent
        >>> with tevent.Hook("runs/calls") as hook:
        ...     calls = hook.session.listen(ModelCalls(hook.session))
        ...     for part in ["encoder", "decoder"] * 2:
        ...         calls.called("Net", part, with_gradients=False, is_training=True)
        ...     hook.save_scalar("loss", 0.5)
        >>> hook.step
        1
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.optimized: set[str] = set()
        self._trained: dict[str, set[str]] = {}
        """The parts of each model that have been called with gradients."""
        self._called: dict[tuple[str, str], bool] = {}
        """The models and parts that this step has called, in order. True if with gradients."""
        self._leader: tuple[str, str] | None = None
        """The first call of the last step that had a backward pass."""
        self._leader_has_gradients = False
        self._thinned_for_training: frozenset[str] = frozenset()
        """What the step's first call went without, since training steps begin with the same."""
        self._results: dict[int, Any] = {}
        self._leaves_mode_open = False

    def called(
        self,
        model: str,
        part: str,
        with_gradients: bool,
        is_training: bool,
        inputs: Sequence[Any] = (),
    ) -> None:
        """A model is about to run. This may begin a step.

        Args:
            model: Its name.
            part: The path of the layer that is called, or `""` for the model itself.
            with_gradients: Whether a backward pass can follow.
            is_training: Whether it runs in training mode.
            inputs: The tensors that it is given.
        """
        session, clock, routine = self._session, self._session.clock, self._session.routine
        if (turns := clock.optimizers) and (len(turns) > 1 or not clock.has_updated):
            session.tell("counting")  # an update that only a look can show ends the step too
        if routine and routine.is_on and with_gradients and not part and routine.called():
            return
        step, evaluates = clock.step, not (with_gradients or is_training)
        is_teacher = evaluates and self._is_teacher(model, part)
        waits = False
        if clock.named_mode is not None:
            pass
        elif not evaluates:
            is_fed = any(id(tensor) in self._results for tensor in inputs)
            clock.settle_mode(TRAIN if is_fed or clock.explicit else None)
        elif clock.explicit:
            if is_teacher or clock.mode_is_open:
                clock.presumed_mode = clock.presumed_mode if is_teacher else EVAL
                return
        elif clock.awaits_pass:
            evaluates = not (is_teacher or part)
        elif part or len(self._session.models) > 1:
            comes_round = bool(turns) and (model, part) in self._called
            if clock.presumed_mode == EVAL and (comes_round or (model, part) == self._leader):
                clock.end_step()
            waits, evaluates = True, False

        if part and self._adds_to_whole(model, with_gradients, evaluates, waits):
            return
        clock.calls_parts |= bool(part)
        self._leaves_mode_open = waits
        leads_training = (model, part) == self._leader and not self._leader_has_gradients
        clock.may_validate = waits and (clock.mode == EVAL or not leads_training)
        try:
            clock.model_called(with_gradients, (model, part), evaluates)
        finally:
            self._leaves_mode_open = False
        if waits and clock.mode_is_open and not is_teacher:
            clock.presumed_mode = EVAL
        if waits and clock.step != step and not clock.may_validate and session.step_plan:
            self._thinned_for_training = session.step_plan.thinned
        self._called.setdefault((model, part), with_gradients)
        if with_gradients:
            self._trained.setdefault(model, set()).add(part)
        if clock.counts_updates:
            session.number_call((model, part))
        if routine and with_gradients and clock.step != step and len(session.models) == 1:
            routine.start()

    def backward_ended(self) -> None:
        """As `Clock.backward_ended`."""
        if not ((routine := self._session.routine) and routine.passed()):
            self._session.clock.backward_ended()

    def returned(self, outputs: Sequence[Any]) -> None:
        """That call has ended. If training takes its result, it was no validation.

        Args:
            outputs: The tensors that it gave.
        """
        if self._session.clock.mode_is_open:
            self._results.update({id(tensor): tensor for tensor in outputs})

    def _is_teacher(self, model: str, part: str) -> bool:
        if parts := self._trained.get(model):
            return bool(part) and parts.isdisjoint((part, ""))
        return model not in self.optimized and bool(self._trained or self.optimized)

    def _adds_to_whole(
        self, model: str, with_gradients: bool, evaluates: bool, waits: bool
    ) -> bool:
        """Whether a part's call belongs with the call of its whole model, as a loss's does."""
        clock = self._session.clock
        if (model, "") not in self._called or (clock.passes and (with_gradients or waits)):
            return False
        mode = EVAL if evaluates else TRAIN
        return waits or (clock.named_mode or mode) == clock.step_mode

    def between_steps(self) -> None:
        self._session.clock.mode_is_open |= self._leaves_mode_open

    def any_step_ending(self) -> None:
        session, thinned = self._session, self._thinned_for_training
        if session.clock.passes:
            self._leader, self._leader_has_gradients = next(
                iter(self._called.items()), (None, False)
            )
        self._called.clear()
        self._results.clear()
        self._thinned_for_training = frozenset()
        plan = session.step_plan
        if thinned and plan and session.clock.step_mode == EVAL and thinned - plan.thinned:
            session.report_gap(
                "late mode",
                f"step {session.clock.step} lacks tensors from before its mode was known, as may "
                "any validation's first, since training steps also begin with that call without "
                "gradients; hook.set_mode() before each loop tells them apart",
            )
