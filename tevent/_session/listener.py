"""The events that a session sends to its listeners."""

from __future__ import annotations

from typing import Any

from tevent._session.plan import Plan


class Listener:
    """Watches one sort of thing, such as parameters or layer outputs, and owns its state.

    `Session.listen` attaches a listener. Override the events that it needs; the others cost
    nothing. Listeners hear each event in the order in which they were attached.

    Example:
        >>> class Weights(Listener):
        ...     def __init__(self, session, weights):
        ...         self.session, self.weights = session, weights
        ...     def step_began(self, plan):
        ...         if request := plan.request("weights", "parameter"):
        ...             self.session.sink.record(request, self.weights)
    """

    def detach(self) -> None:
        """The hook has closed. Take everything off the framework's objects, and let go of them."""

    def layer_names(self, layer: Any) -> list[str]:
        """The names under which a layer is recorded, if this listener knows the layer.

        Args:
            layer: The framework's object, which the script has added to a collection.
        """
        return []

    def replanned(self) -> None:
        """The collections or the models have changed, so other layers may need watching."""

    def step_began(self, plan: Plan) -> None:
        """A step has begun at which something is due.

        Args:
            plan: Says what is due.
        """

    def step_widened(self, earlier: Plan, plan: Plan) -> None:
        """The budget wants more of the open step after all, since its loss is not finite.

        Args:
            earlier: The plan that the step began with.
            plan: The one that it has from now on.
        """

    def routine_began(self) -> None:
        """No listener will hear of the coming steps, at which no tensor is due. See `Routine`."""

    def routine_ended(self) -> None:
        """Listeners will hear of the rest of this step, and of those that follow."""

    def step_ending(self, plan: Plan) -> None:
        """That step is about to end.

        Args:
            plan: Says what is due.
        """

    def any_step_ending(self) -> None:
        """The last moment of every step, due or not."""

    def between_steps(self) -> None:
        """One step has ended and the next is about to begin. Raising keeps it from beginning."""

    def round_began(self) -> None:
        """The counts of passes and updates start anew: between steps, or within a named one."""

    def model_called(self, model: Any) -> None:
        """A registered model is about to run. Only an adapter sends this, as PyTorch's does.

        Args:
            model: The framework's object.
        """

    def model_returned(self) -> None:
        """A registered model has run in a due step. Only an adapter sends this, too."""

    def differentiating(self, loss: Any) -> None:
        """A library is about to scale a loss and differentiate it. Only an adapter sends this.

        Args:
            loss: As the script handed it over.
        """

    def counting(self) -> None:
        """The counters are about to be used, so report an update that only a look can show."""

    def flushing(self) -> None:
        """All rows are about to be stored, so record whatever is being held back."""

    def flushed(self, seconds: float) -> None:
        """All rows have been stored.

        Args:
            seconds: The longest that the caller wants to wait for more.
        """

    def finishing(self) -> None:
        """The job is ending without a failure, and its last step is still open."""

    def attempt_began(self) -> None:
        """The hook has begun to write: at its first step, or after going back to a checkpoint."""

    def attempt_ending(self, failed: bool) -> None:
        """The attempt's last step has ended, and its writer is still open.

        Args:
            failed: Whether the job is ending on an error or a signal, so that time is short.
        """

    def went_back(self) -> None:
        """The script has gone back to an earlier step, so another attempt will follow."""
