"""Follows a hook of `tevent.watch` from the line that it prints to its end, or its replacement."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from tevent._session.listener import Listener
from tevent._session.models import WeakList
from tevent._session.session import Session
from tevent._session.sink import NO_VALIDATION_LOSS
from tevent._warnings import say
from tevent.hook import _folders
from tevent.hook._summary import command, summarise

_LIBRARIES = ("tevent", "torch", "mxnet", "mindspore")
_open: list[Lifecycle] = []
os.register_at_fork(after_in_child=_open.clear)


def _notebook() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def calling_line() -> tuple[object, object]:
    """What stands for the script's line that is running, and for this run of a notebook's cell."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    line = frame.f_code.co_filename, frame.f_lineno
    if cell := (shell := _notebook()) and shell.displayhook.exec_result:
        # A cell's file has another name each time that it runs.
        return linecache.getline(*line).strip() or line, weakref.ref(cell)
    return line, None


def close_replaced(models: Sequence[object]) -> list[object]:
    """Closes the hooks that a new one for these models takes the place of, and returns the
    identities of the others' folders."""
    line, cell = calling_line()
    for earlier in list(_open):
        if earlier.is_replaced(models, line, cell):
            earlier.is_replacing = True
            earlier.session.end(None)
    return [each.session.attempt.folder.identity for each in _open]


class Lifecycle(Listener):
    def __init__(self, session: Session, budget: float | None, models: Sequence[object]) -> None:
        self.session, self._budget, self._models = session, budget, WeakList()
        for model in models:
            self._models.append(model)
        self._had_models = bool(models)
        self._line, self._cell = calling_line()
        self._step_after_cell = -1
        self.is_announced = self.is_replacing = False
        self._validations: set[bool] = set()
        """Whether steps of validation have had a loss."""
        session.after_end = self._ended
        _open.append(self)
        if shell := _notebook():
            shell.events.register("post_run_cell", self._cell_ended)

    @property
    def has_trained(self) -> bool:
        return self.session.clock._has_trained

    def is_replaced(self, models: Sequence[object], line: object, cell: object) -> bool:
        """A hook that has yet to train may be a partner's, as a GAN's generator is."""
        known = self.session.models
        if any(model in self._models or model in known for model in models):
            return True
        if self._had_models and not (self._models or known):
            return True
        same = line == self._line
        return (same or self.has_trained) if cell != self._cell else (same and self.has_trained)

    def announce(self) -> None:
        attempt, self.is_announced = self.session.attempt, True
        verb = "continuing the run in" if attempt.continuation.attempt else "recording to"
        say(f"{verb} {attempt.folder.url}; to look: {command('ls', attempt.folder)}")

    @property
    def _leads(self) -> bool:
        attempt = self.session.attempt
        return bool(attempt.writer and attempt.writer.leads) and not attempt.shards_only

    def attempt_began(self) -> None:
        if self._leads and not self.is_announced:
            self.announce()
        elif not (attempt := self.session.attempt).writer and attempt.rank.is_task:
            say(
                f"{attempt.rank.worker} leaves the recording to worker_0; if it trains a model of "
                "its own, give it its own out_dir"
            )

    def any_step_ending(self) -> None:
        if self.session.clock.step_mode == "EVAL":
            self._validations.add(self.session.has_new_loss)

    def _cell_ended(self, result: Any) -> None:
        """The last cell that took a step decides whether the run has failed."""
        self.session.catch_up()
        clock = self.session.clock
        if clock.has_stepped and clock.step != self._step_after_cell:
            self._step_after_cell, error = clock.step, result and result.error_in_exec
            self.session.notice.interruption = type(error).__name__ if error else None

    def detach(self) -> None:
        _open[:] = [each for each in _open if each is not self]
        if shell := _notebook():
            with contextlib.suppress(ValueError):
                shell.events.unregister("post_run_cell", self._cell_ended)

    def _ended(self, error: str | None) -> None:
        session, folder = self.session, self.session.attempt.folder
        if session.attempt.is_tentative:
            _folders.used.discard(folder.identity)
        if not (self._leads and self.is_announced):
            return
        if self.is_replacing:
            say(f"closed {folder.url}, since a new run takes its place")
        if not session.attempt.begun or session.clock.step < 0:
            say(f"no step was recorded in {folder.url}")
        elif error and error.startswith("SIG") and error != "SIGINT":  # the job's time is short
            say(f"the run ended on {error}; to look: {command('explain', folder)}")
        else:
            with contextlib.suppress(Exception):
                summarise(session, self._budget)
            # That is no gap in the run, since a script may only predict, or take an accuracy.
            if self._validations == {False} and NO_VALIDATION_LOSS not in session.sink.warned:
                say(
                    "no loss was found in the validation; if the script computes one by hand, "
                    "hook.record_tensor_value('loss', loss) records it"
                )
