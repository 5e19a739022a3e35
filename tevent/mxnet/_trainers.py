"""For `tevent.watch`: finds the Trainers, and records their updates and learning rates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

from mxnet import autograd
from mxnet.gluon import Trainer
from mxnet.ndarray import NDArray

from tevent.adapter import FoundOptimizers, OptimizerTurn, Request, Session
from tevent.mxnet._engine import Reading
from tevent.mxnet._names import Models
from tevent.mxnet._replicas import is_initialized, value_of
from tevent.mxnet._sink import sink_of


def _copy(array: NDArray) -> NDArray:
    with autograd.pause():
        return array.as_nd_ndarray().tostype("default")


def _is_remote(trainer: Trainer) -> bool:
    """Whether servers run its optimizer, and so its schedule."""
    return bool(trainer._distributed and trainer._update_on_kvstore)


class Trainers(FoundOptimizers):
    def __init__(self, session: Session, models: Models) -> None:
        super().__init__(session)
        self._models, self._sink = models, sink_of(session)
        self._known: WeakKeyDictionary[Trainer, OptimizerTurn] = WeakKeyDictionary()
        self._last: Callable[[], Trainer | None] = lambda: None
        self._spares: dict[OptimizerTurn, Reading] = {}
        """The last copies, since fresh memory would cost several times the copying."""
        self._before: dict[OptimizerTurn, tuple[list[Request], list[Any], Reading | list[Any]]] = {}
        """The due updates and their parameters, with copies from before the round's first."""

    def search(self) -> None:
        """The first step must already know which updates end it."""
        for parameter in () if self._clock.optimizers else self._models.parameters:
            if parameter._trainer and parameter.grad_req != "null":
                self.register(parameter._trainer)

    def register(self, trainer: Trainer) -> OptimizerTurn:
        if (turn := self._known.get(trainer)) is None:
            models, own = self._models, set(trainer._params)
            names = filter(None, map(models.parameters.get, own))
            places = (p for b, p in models.places.items() if not own.isdisjoint(b.params.values()))
            turn = self._known[trainer] = self.add(names, type(trainer.optimizer).__name__, places)
        return turn

    def plain(self) -> Trainer | None:
        """The last that has updated, if it scales no loss and its learning rate is known here."""
        trainer = self._last()
        is_plain = trainer and not (hasattr(trainer, "_amp_loss_scaler") or _is_remote(trainer))
        return trainer if is_plain else None

    def has_updated(self, trainer: Trainer | None) -> bool:
        """In this round. A generator's pass then writes gradients that it will never apply."""
        return bool(trainer and (turn := self._known.get(trainer)) and turn.updates)

    def update_begins(self, trainer: Trainer) -> None:
        self._clock.update_began(turn := self.register(trainer))
        if turn in self._before or not self._session.plan:
            return
        trained = (p for p in trainer._params if p.grad_req != "null" and is_initialized(p))
        named = {name: p for p in trained if (name := self._models.parameters.get(p))}
        if due := self.due(named):
            requests, parameters = list(due.values()), [named[name] for name in due]
            arrays = list(map(value_of, parameters))
            copies = self._spares.pop(turn, None)
            if copies and self._sink.can_queue and copies.copy_again(arrays):
                self._sink.readings.append(copies)
            else:
                copies = self._sink.queue([], arrays, copies=True)
            if copies:
                self._spares[turn] = copies
            self._before[turn] = requests, parameters, copies or list(map(_copy, arrays))

    def update_ended(self, trainer: Trainer) -> None:
        self._last, is_remote = ref(trainer), _is_remote(trainer)
        self.ended(turn := self.register(trainer), [] if is_remote else [trainer.learning_rate])
        if turn in self._before:
            requests, parameters, before = self._before[turn]
            arrays = list(map(value_of, parameters))
            if isinstance(before, Reading):
                if not self._sink.queue(requests, arrays, earlier=before, copies=True):
                    self._sink.skip("update/*", RuntimeError("the engine cannot read the result"))
                return
            for request, array, earlier in zip(requests, arrays, before, strict=True):
                with autograd.pause():
                    self._sink.record(request, _copy(array) - earlier)

    def round_began(self) -> None:
        if self._before:  # a named step may have another round, which must not overwrite them
            self._sink.catch_up()
        self._before = {}

    def detach(self) -> None:
        self._before, self._spares = {}, {}
