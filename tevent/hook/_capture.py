"""Keeps what is needed to repeat the first step that held NaN or Inf."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from tevent._core.recorder import Recorder, Request
from tevent._session.listener import Listener
from tevent._session.session import Session
from tevent._store.format import CAPTURE
from tevent.analysis._masks import Masks, may_be_masked, may_overflow

# How far a device may fall behind before an adapter drops what it holds of a step.
_MOST_STEPS_BEHIND = 2


class NonfiniteCapture(Listener):
    """The listener behind `capture_on_nonfinite`. An adapter finds it with `Session.find`.

    Args:
        session: The hook's session.

    Attributes:
        keep_step: Set by an adapter. It gets the step that held the fault, and calls `keep` for
            all that repeats that step.
        scales_loss: Set by an adapter. If so, gradients overflow now and then by design.
        captured_step: The step that has been captured, if one has.
        settled_step: Nothing more will be learnt of this step or an earlier one.
    """

    def __init__(self, session: Session) -> None:
        self._sink, self._clock = session.sink, session.clock
        self._sink.on_late_nonfinite = self._seen_late
        self.keep_step: Callable[[int], None] = lambda step: None
        self.scales_loss, session.needs_every_step = False, True
        self.went_back()

    def went_back(self) -> None:
        """Each attempt makes a capture of its own, since it may hide an earlier one's."""
        self.settled_step = -1
        self.captured_step: int | None = None
        self._late: tuple[Request, int, bool] | None = None
        self._masks = Masks()

    def attempt_began(self) -> None:
        """Has the new recorder report each non-finite tensor."""
        if isinstance(recorder := self._sink.recorder, Recorder):
            recorder.on_nonfinite = self._seen

    def any_step_ending(self) -> None:
        """Keeps training from running so far ahead of a device that a step's inputs are gone."""
        if self._sink.scheduler and self.captured_step is None:
            self._sink.scheduler.await_step(self._clock.step - _MOST_STEPS_BEHIND)
        self._catch_up()

    def attempt_ending(self, failed: bool) -> None:
        """Captures a fault that a device reported after the last step.

        Args:
            failed: Whether the job has failed.
        """
        if self._sink.scheduler:
            self._catch_up()
            self._sink.scheduler.finish(failed)

    def detach(self) -> None:
        """Lets go of the adapter, which holds the models."""
        self.keep_step = lambda step: None

    @property
    def step(self) -> int | None:
        """The step that is being recorded, if one is."""
        return self._sink.step

    def examine(self, name: str, value: Any) -> None:
        """Looks for NaN and Inf in a model's result, and makes no row. Call it at every step.

        Args:
            name: Such as `Net_output_0`.
            value: The tensor.
        """
        self._masks.saw(name, self._clock.step)
        self._sink.record(Request(name, "output", due=False), value)

    def keep(self, name: str, value: Any) -> None:
        """Stores a part of the capture.

        Args:
            name: It is stored as `capture/<name>`.
            value: A tensor, or a dict, which is stored as JSON.
        """
        value = json.dumps(value) if isinstance(value, dict) else value
        self._sink.record(Request(f"{CAPTURE}/{name}", CAPTURE, keep=True), value)

    @contextlib.contextmanager
    def failures_reported(self, name: str) -> Iterator[None]:
        """Treats an error in the block like a tensor that cannot be recorded.

        Args:
            name: The part of the capture that the block makes.
        """
        try:
            yield
        except Exception as error:
            self._sink.skip(f"{CAPTURE}/{name}", error)

    def _is_first_fault(self, request: Request, step: int, nans: int, posinfs: int) -> bool:
        name, kind = request.name, request.kind
        if self.captured_step is not None or (self.scales_loss and may_overflow(name, kind)):
            return False
        if nans or posinfs or kind == "parameter" or not may_be_masked(name, kind):
            return True
        # Only a model's results are seen while they are finite. So any other tensor counts as
        # masked from the start, and sets off a capture only by spoiling a result.
        self._masks.saw(name, step, masked=True)
        return not self._masks.from_start(name)

    def _seen(self, request: Request, value: Any, nans: int, posinfs: int, neginfs: int) -> None:
        if self.step is not None and self._is_first_fault(request, self.step, nans, posinfs):
            self._capture(request, self.step, not (nans or posinfs))
            self.keep("offender", value)

    def _seen_late(self, request: Request, step: int, nans: int, posinfs: int) -> None:
        """From any thread, for a tensor that was reduced on a device. Its values are gone."""
        if self._late is None and self._is_first_fault(request, step, nans, posinfs):
            self._late = request, step, not (nans or posinfs)

    def _catch_up(self) -> None:
        if writer := self._sink.attempt.writer:
            settled_step = writer.ended[0]  # read first: a fault up to there is in `_late` by now
            if self._late and self.captured_step is None:
                self._capture(*self._late)
            self.settled_step = settled_step

    def _capture(self, request: Request, step: int, only_neginf: bool) -> None:
        self.captured_step = step
        cause = {"tensor": request.name, "step": step}
        if only_neginf and may_be_masked(request.name, request.kind):
            cause["may_be_mask"] = True  # worth a capture, but no rule should stop a job for it
        self.keep("cause", cause)
        with self.failures_reported("call"):
            self.keep_step(step)
