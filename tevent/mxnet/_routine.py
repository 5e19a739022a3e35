"""Puts `Shortcuts` in place when a routine begins, if the loop is simple enough for them."""

from __future__ import annotations

from weakref import WeakSet

from tevent.adapter import Listener, Request, Session
from tevent.mxnet._blocks import Blocks
from tevent.mxnet._gradients import Gradients
from tevent.mxnet._shortcuts import Shortcuts, deactivate
from tevent.mxnet._sink import sink_of

_RATE = Request("scalar/learning_rate", "scalar", keep=True)
_open: WeakSet[Routines] = WeakSet()


class Routines(Listener):
    """Every hook has one, since shortcuts would hide the loop from any other hook."""

    def __init__(self, session: Session, blocks: Blocks, gradients: Gradients) -> None:
        self._session, self._blocks, self._gradients = session, blocks, gradients

    def replanned(self) -> None:
        _open.add(self)
        deactivate()

    def routine_began(self) -> None:
        session, blocks, plan = self._session, self._blocks, self._session.step_plan
        trainer = blocks.trainers and blocks.trainers.plain()
        is_plain = len(_open) == 1 and self._gradients.is_idle and sink_of(session).can_queue
        if not (is_plain and trainer and plan and blocks.losses):
            return
        [model] = blocks.models.roots
        if tap := blocks.tap_for_routine(model):
            losses = blocks.losses.known(plan)
            Shortcuts(session, blocks, self._gradients, model, tap, losses, trainer, _RATE)

    def routine_ended(self) -> None:
        self._session.stopwatch.catch_up = None
        deactivate()

    def detach(self) -> None:
        _open.discard(self)
        deactivate()
