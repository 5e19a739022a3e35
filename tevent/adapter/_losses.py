"""Chooses the loss for `tevent.watch`, from what an adapter sees of losses, models and passes."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tevent._session.counters import EVAL, TRAIN
from tevent._session.listener import Listener
from tevent._session.nested import leaves_of_type
from tevent._session.session import Session
from tevent._session.sink import NO_VALIDATION_LOSS
from tevent.config import CollectionKeys

_OWN, _OF_BACKWARD = "loss", "backward_loss"
_MOST_OF_A_NAME = 64  # for one call of a model
_BY_NAME = "hook.record_tensor_value('loss', loss) records it"


class FoundLosses(Listener):
    """Records what loss layers give. If what is differentiated holds more, it records that too. It
    is the model's own loss if the model returned it, and is then known in validation too.

    Args:
        session: The hook's session.
        identity: Gives a tensor's place in autograd's graph, or None. It must keep no graph alive.

    Attributes:
        has_layer: Whether loss layers gave the last pass's loss, so that `returned` is not needed.
        marks: The identities of the losses that this step has recorded.

    Example:
        >>> import tevent
        >>> with tevent.Hook("runs/losses") as hook:
        ...     losses = hook.session.listen(FoundLosses(hook.session, lambda tensor: tensor.node))
    """

    def __init__(self, session: Session, identity: Callable[[Any], Hashable]) -> None:
        self._session, self._clock, self._identity = session, session.clock, identity
        self.marks: set[Hashable] = set()
        self._results: dict[Hashable, tuple[Hashable, int]] = {}
        """What models have returned for the coming pass, while no loss layer is known."""
        self._own_places: dict[Hashable, int] = {}
        self._validated: set[Hashable] = set()
        """The calls that validation has made before they were known to give a loss."""
        self.has_layer = self._is_by_hand = self._has_passed = self._lacks_loss = False
        self._prefixes: set[str] = set()
        self._named_at: int | None = None
        """The step in which the script has named a loss, until a pass follows."""
        self._collection = session.planner.settings.collection_manager.get(CollectionKeys.LOSSES)
        if not self._collection.matches(f"{_OWN}_output_0"):  # as with Gluon's pattern
            self._collection.include(r"loss_output_\d+$")

    def seen(self) -> set[str]:
        """The names of the losses that the model's latest call has had."""
        counts, gives_loss = self._session.layer_counts, self._session.planner.gives_loss
        return {key.removesuffix("_output") for key in counts if counts[key] and gives_loss(key)}

    def mark(self, loss: Any) -> None:
        """Adds to `marks`, by which an adapter tells whether a pass starts from more.

        Args:
            loss: A tensor that has been recorded as a loss, or several.
        """
        tensors = leaves_of_type(loss, self._session.sink.tensor_types)
        self.marks.update(filter(None, map(self._identity, tensors)))

    def named(self, name: str, result: Any) -> None:
        """The script has recorded a result. A loss takes the place of what is differentiated.

        Args:
            name: The script's name for it.
            result: A tensor, or several.
        """
        if self._session.planner.gives_loss(f"{name}_output"):
            self._named_at = self._clock.step
            self.mark(result)

    def record(self, name: str, loss: Any) -> None:
        """Records a loss that is known to be the model's, as `<name>_output_<k>`.

        Args:
            name: Such as its layer's.
            loss: A tensor, or several.
        """
        session, prefix = self._session, f"{name}_output"
        if prefix not in self._prefixes:
            self._prefixes.add(prefix)
            if not self._collection.matches(f"{prefix}_0"):
                self._collection.include(rf"^{re.escape(prefix)}_\d+$")
                session.plan_for_saving()  # which plans anew
        if session.layer_counts.get(prefix, 0) >= _MOST_OF_A_NAME:
            message = f"only the first {_MOST_OF_A_NAME} of a call's {prefix!r} are recorded"
            session.report_gap("many losses", message)
        elif plan := session.step_plan:
            session.record_layer(plan, prefix, "output", loss)
            self._react()

    def _react(self) -> None:
        if (budget := self._session.budget) and budget.oddities.has_nonfinite_loss:
            budget.react()

    def computed(self, name: str, loss: Any, with_gradients: bool) -> None:
        """A loss layer that is not registered has run. A metric of a training step is left out.

        Args:
            name: The layer's.
            loss: What it returned.
            with_gradients: Whether a backward pass can follow.
        """
        clock = self._clock
        if with_gradients:
            is_ours = clock.awaits_pass or not (clock.has_updated or clock.step_mode == EVAL)
        else:
            is_ours = clock.step_mode != TRAIN or clock.mode_is_open
        if is_ours and clock.in_step:
            self.mark(loss)
            self.record(name, loss)

    def returned(self, call: Hashable, outputs: Sequence[Any], with_gradients: bool) -> None:
        """A model has run.

        Args:
            call: Stands for the model and its number of inputs, since labels may be optional.
            outputs: The tensors that it gave.
            with_gradients: Whether a backward pass can follow.
        """
        if self.has_layer:
            return
        if self._has_passed:
            self._forget()
        call = call, *(output.ndim for output in outputs)
        if (place := self._own_places.get(call)) is not None:
            if with_gradients or self._clock.step_mode != TRAIN or self._clock.mode_is_open:
                self.mark(outputs[place])
                self.record(_OWN, outputs[place])
        elif with_gradients:
            for place, output in enumerate(outputs):
                if identity := self._identity(output):
                    self._results[identity] = call, place
        elif self._clock.step_mode == EVAL:
            self._validated.add(call)

    def differentiated(
        self, heads: Sequence[tuple[Hashable, Any]], unscaled: Callable[[Any], Any]
    ) -> None:
        """A backward pass is for the models.

        Args:
            heads: Each tensor that it starts from, after its identity, unless it is a weighted
                sum of those in `marks`.
            unscaled: Takes such a tensor, and gives it without the loss scale.
        """
        has_layer, self._has_passed = bool(self.seen() - {_OWN, _OF_BACKWARD}), True
        is_named, self._named_at = self._named_at == self._clock.step, None
        for identity, head in () if is_named else heads:
            if result := self._results.pop(identity, None):
                self._own_places[result[0]] = result[1]
                self.record(_OWN, unscaled(head))
                if result[0] in self._validated:
                    message = "the validation before the first backward pass has no loss"
                    self._session.report_gap(NO_VALIDATION_LOSS, f"{message}; {_BY_NAME}")
            else:
                self._is_by_hand |= not has_layer
                self.record(_OF_BACKWARD, unscaled(head))
        self._lacks_loss = not (has_layer or heads)
        self.has_layer = has_layer and not self._own_places
        self._react()

    def any_step_ending(self) -> None:
        session = self._session
        self._forget()
        self.marks.clear()
        lacks_loss, self._lacks_loss = self._lacks_loss, False
        if lacks_loss and session.step_plan and not session.has_seen_loss:
            message = "the loss is not known, since the backward pass is given an output's gradient"
            session.report_gap("no loss", f"{message}; {_BY_NAME}")
        is_validation = self._clock.step_mode == EVAL and session.step_plan
        if self._is_by_hand and is_validation and not (self.has_layer or self.seen()):
            session.report_gap(
                NO_VALIDATION_LOSS,
                "no validation loss is recorded, since the training loss is known only from the "
                "backward pass; hook.record_tensor_value('loss', loss) records both",
            )

    def _forget(self) -> None:
        self._results, self._has_passed = {}, False
