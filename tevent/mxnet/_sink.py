"""Has the engine reduce an NDArray in its own order, or else waits for it and reads it."""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import mxnet
from mxnet.base import _LIB, NDArrayHandle
from mxnet.ndarray import NDArray

from tevent.adapter import GradientChange, Listener, Request, Session, Sink
from tevent.mxnet._arrays import is_on_gpu, source_of_array, wait_for
from tevent.mxnet._engine import SYMBOLS, Reading, bind, deliver, queue

MOST_READINGS = 1024

if mxnet.__version__.startswith("1.9.") and all(hasattr(_LIB, name) for name in SYMBOLS):
    bind(ctypes.cast(_LIB[name], ctypes.c_void_p).value or 0 for name in SYMBOLS)


class _Thread(threading.local):
    runs_operators: bool
    """Whether MXNet has started this thread to run custom operators. They run at times unrelated
    to the script's, and a reading may be queued behind one."""

    def __init__(self) -> None:
        frame = sys._getframe()
        while frame.f_back:
            frame = frame.f_back
        self.runs_operators = frame.f_globals.get("__name__") == "mxnet.operator"


this_thread = _Thread()


class _Calls(threading.local):
    may_queue = False
    """Whether this thread is in a block's call, at whose end it will catch up."""


class _LazyCalls(_Calls):
    may_queue = True


class MXNetSink(Sink, Listener):
    """Queued readings become rows in order: before any other row, and within their step.

    Only gradients are left in the queue while the script's own code runs outside a block, unless
    the sink is lazy. Then all readings wait there until their step ends."""

    tensor_types = NDArray

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.calls = _Calls()
        self.readings: deque[Reading] = deque()
        self.lock = threading.RLock()
        self._attempt_ended: threading.Event | None = None
        self.is_lazy = False

    def time_with(self, session: Session) -> None:
        """The engine's passes are recording. A wait for the script's own operators is not."""
        self._add_seconds, self._deliver = session.stopwatch.add, session.stopwatch.timed(deliver)

    def make_lazy(self) -> None:
        self.is_lazy, self.calls = True, _LazyCalls()

    def wait_for(self, array: NDArray, readers: bool = False) -> None:
        """Call it only while the stopwatch runs."""
        if not is_on_gpu(array):
            began = time.monotonic()
            wait_for(array, readers)
            self._add_seconds(began - time.monotonic())

    def record(self, request: Request, value: Any) -> None:
        may_queue = (
            self.calls.may_queue and request.kind != "custom"
        )  # whose row may have to be held
        if may_queue and isinstance(value, NDArray):
            copies = self.is_lazy and request.loss  # whose values are kept
            if self.queue([request], [value], copies=copies):
                return
        self.catch_up()
        # Before Sink.record, for which an operator's error is a tensor that cannot be read.
        if self.recorder and isinstance(value, NDArray):
            self.wait_for(value, readers=request.kind in ("parameter", "buffer", "custom"))
        super().record(request, value)

    def record_many(self, requests: Sequence[Request], values: Sequence[Any]) -> None:
        are_arrays = all(isinstance(value, NDArray) for value in values)
        if not (are_arrays and self.queue(list(requests), list(values))):
            for request, value in zip(requests, values, strict=True):
                self.record(request, value)
        if not self.calls.may_queue:
            self.catch_up()

    def number(self, name: str, value: Any) -> object | None:
        if isinstance(value, NDArray):
            self.wait_for(value)  # as in `record`
        return super().number(name, value)

    def record_number(self, request: Request, number: object, microseconds: int | None) -> None:
        self.catch_up(waits=not self.is_lazy)
        super().record_number(request, number, microseconds)

    def holders(self, value: Any) -> set[int]:
        """`save_tensor` asks this before it has the recorder hold rows for the next step."""
        self.catch_up()
        return set()

    def source(self, value: Any) -> object:
        return source_of_array(value) if isinstance(value, NDArray) else super().source(value)

    @property
    def can_queue(self) -> bool:
        """A capture needs the first non-finite tensor's values, so none is queued for one."""
        recorder: Any = self.recorder
        is_on_host = bool(recorder) and not self.scheduler
        return is_on_host and not (recorder.on_nonfinite or self.attempt.shards_only)

    def queue(
        self,
        requests: list[Request],
        arrays: list[NDArray],
        samples: bool = False,
        earlier: Reading | None = None,
        is_wanted: Callable[[list[Any], list[Any], bool], bool] | None = None,
        copies: bool = False,
    ) -> Reading | None:
        """As `_engine.queue`."""
        if not self.can_queue or this_thread.runs_operators:
            return None
        if len(self.readings) >= MOST_READINGS:
            self.catch_up()
        stride_of = GradientChange.stride if samples else None
        if reading := queue(requests, arrays, stride_of, earlier, is_wanted, copies):
            self.readings.append(reading)
            if self._attempt_ended is None:
                self._attempt_ended = threading.Event()
                arguments = (self._attempt_ended,)
                threading.Thread(
                    None, self._collect, "tevent-mxnet", arguments, daemon=True
                ).start()
        return reading

    def catch_up(self, raises: bool = False, waits: bool = True) -> None:
        """Waits for the queued readings, and makes their rows.

        A failed operator's error is left for the script's own next wait, unless `raises`."""
        if not self.recorder:  # as in a fork, whose engine would never run them
            self.readings.clear()
            return
        if this_thread.runs_operators:
            return
        with self.lock:
            failed = self._deliver(
                self.readings, self.recorder, self.skip, waits, self._add_seconds
            )
        for reading in failed if raises else ():
            for array in [NDArray(NDArrayHandle(each)) for each in reading.take_handles()]:
                wait_for(array)
        if failed:
            self.report_failed(failed)

    def report_failed(self, failed: list[Reading]) -> None:
        if names := [request.name for reading in failed for request in reading.requests]:
            self.report_gap(
                "failed operator",
                f"{names[0]!r} and the tensors read with it or computed "
                f"from it are not recorded at step {self.step}, since an operator failed",
            )

    def _collect(self, attempt_ended: threading.Event) -> None:
        """Keeps rows from staying in the queue while the script hangs."""
        writer = self.attempt.writer
        while writer and not attempt_ended.wait(min(writer.flush_seconds / 4, 60)):
            with self.lock:
                deliver(self.readings, self.recorder, self.skip, False, self._add_seconds)

    # As a listener, which comes after those that record

    def any_step_ending(self) -> None:
        self.catch_up()

    flushing = any_step_ending

    def attempt_ending(self, failed: bool) -> None:
        self.catch_up()
        self.detach()

    def detach(self) -> None:
        if self._attempt_ended:
            self._attempt_ended.set()
        self._attempt_ended = None


def sink_of(session: Session) -> MXNetSink:
    assert isinstance(session.sink, MXNetSink)
    return session.sink
