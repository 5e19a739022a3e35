"""Makes an update a step for `tevent.watch`, where optimizers are known by their parameters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tevent._core.recorder import Request
from tevent._session.listener import Listener
from tevent._session.rounds import OptimizerTurn
from tevent._session.session import Session


class FoundOptimizers(Listener):
    """Registers optimizers with the clock, reports their updates and records their rates.

    Args:
        session: The hook's session.

    Example:
        >>> import tevent
        >>> with tevent.Hook("runs/optimizers") as hook:
        ...     optimizers = hook.session.listen(FoundOptimizers(hook.session))
        ...     optimizers.ended(optimizers.add(["Net_fc.weight"], "SGD", [("Net", "fc")]), [0.1])
        >>> tevent.create_trial("runs/optimizers").tensor_names()
        ['scalar/learning_rate']
    """

    def __init__(self, session: Session) -> None:
        self._session, self._clock = session, session.clock
        self._turns: dict[frozenset[str], OptimizerTurn] = {}
        self._has_rates = False

    def add(
        self, names: Iterable[str], class_name: str, places: Iterable[tuple[str, str]]
    ) -> OptimizerTurn:
        """Registers an optimizer, unless it takes the turn of an earlier one.

        Args:
            names: Those of its parameters.
            class_name: What a warning calls it.
            places: The model and the path of each layer that holds one of them.
        """
        own = frozenset(names)
        spent = (t for its, t in self._turns.items() if t.has_ever_updated and own & its)
        if (turn := self._turns.get(own) or next(spent, None)) is None:
            turn = self._clock.optimizer_added(class_name)
            turn.updates = 0
        self._turns[own] = turn
        paths = [(model, path.split(".")) for model, path in places]
        turn.models |= {(m, ".".join(path[:n])) for m, path in paths for n in range(len(path) + 1)}
        return turn

    def turn_of(self, names: Iterable[str]) -> OptimizerTurn | None:
        """That of the optimizer which has these parameters, or else some of them.

        Args:
            names: The parameters' names.
        """
        own = frozenset(names)
        return self._turns.get(own) or next(
            (t for its, t in self._turns.items() if own & its), None
        )

    def due(self, names: Iterable[str]) -> dict[str, Request]:
        """The requests for the updates that this step wants, by the parameter's name.

        Args:
            names: Those of the parameters that are about to be updated.
        """
        plan = self._session.plan
        if not (plan and plan.wants("update")):
            return {}
        return {n: request for n in names if (request := plan.request(f"update/{n}", "update"))}

    def ended(self, turn: OptimizerTurn, rates: Sequence[float]) -> None:
        """An optimizer has updated, or its loss scaler has skipped the update.

        Args:
            turn: Stands for it.
            rates: The learning rate of each of its groups of parameters.
        """
        if not ((routine := self._session.routine) and routine.updated()):
            self._clock.update_began(turn)
            self._clock.update_ended(turn)
        name = f"learning_rate{turn.number if turn.number > 1 else ''}"
        for group, rate in enumerate(rates):
            self._has_rates = True
            self._session.save_scalar(f"{name}.{group}" if group else name, float(rate))

    def ended_by_hand(self) -> None:
        """The script has changed the weights itself, and has left its optimizers unused."""
        for turn in self._clock.optimizers:
            self.ended(turn, ())

    def attempt_ending(self, failed: bool) -> None:
        if self._clock.train_step and self._clock.calls_seen and not (failed or self._has_rates):
            self._session.report_gap(
                "no optimizer",
                "no learning rate is recorded, nor any update by hand, since no optimizer was seen "
                "to run in this process; hook.save_scalar('learning_rate', rate) adds the rate",
            )
