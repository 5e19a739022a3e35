"""Hands tensors to the recorder: at once on the host, and through a scheduler on a device."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

from tevent._core.recorder import Recorder, Request
from tevent._core.sparse import Sparse
from tevent._core.view import Lender, View
from tevent._devices.device import DeviceTensor, GraphCapture
from tevent._devices.scheduler import OnNonfinite, Scheduler, reducing_device
from tevent._session.attempt import Attempt
from tevent._session.clock import Clock
from tevent._session.sources import (
    Strings,
    is_tensor_of_one,
    one_number,
    source_of,
    sparse_on_device,
)
from tevent._session.stopwatch import Stopwatch
from tevent.exceptions import DataLossError, TeventWarning

MOST_GAPS, _GAP_LENGTH = 32, 400  # each head repeats them
NO_VALIDATION_LOSS = "validation loss"  # the key of any gap that says why there is none
_MOST_ELEMENTS_WAITING = 1 << 24  # on the host, where a source may be a copy
_scheduler_lock = threading.RLock()  # DataParallel's threads meet their first tensors at once


class Sink:
    """Takes a request and a tensor, and makes a row. A tensor that cannot be read is skipped.

    A framework's subclass names its tensor types, and overrides `source` if NumPy cannot read them.

    Args:
        attempt: The hook's part in the run.
        clock: The session's clock.
        strict: Whether a tensor that cannot be read raises, instead of warning.
        stopwatch: The session's stopwatch.

    Attributes:
        tensor_types: What counts as a tensor among a layer's inputs and outputs.
        lender: Views the framework's ordinary tensors without calling `source`, if it can.
        recorder: None while nothing is recorded, as on a rank that does not write.
        step: The global step that rows are filed under now; None between steps.

    Example:
        >>> import numpy as np
        >>> class ArraySink(Sink):
        ...     tensor_types = np.ndarray
    """

    tensor_types: ClassVar[type | tuple[type, ...]] = ()
    lender: ClassVar[Lender | None] = None

    def __init__(self, attempt: Attempt, clock: Clock, strict: bool, stopwatch: Stopwatch) -> None:
        self.attempt, self._clock, self.strict = attempt, clock, strict
        self.recorder: Recorder | Scheduler | None = None
        self.scheduler: Scheduler | None = None
        self._stopwatch = stopwatch
        self.step: int | None = None
        self.on_late_nonfinite: OnNonfinite | None = None
        self.warned: set[object] = set()
        self.gaps: list[str] = []

    def source(self, value: Any) -> object:
        """What the core can read of a value. It is read before `record` or `record_many` returns.

        Args:
            value: A framework's tensor, or anything that `Hook.save_tensor` takes.
        """
        return source_of(value)

    def holders(self, value: Any) -> set[int]:
        """The ranks among which a value is sharded; none if this rank holds all of it.

        Args:
            value: As for `source`.
        """
        return set()

    def record(self, request: Request, value: Any) -> None:
        """Reduces or copies one tensor now, or queues that on the tensor's device.

        Args:
            request: From `Plan.request`.
            value: The tensor.
        """
        if self.attempt.shards_only and self.attempt.leaves_out(request):
            return
        self._record(request, value, self.scheduler)

    def _record(self, request: Request, value: Any, scheduler: Scheduler | None) -> None:
        """Pass no scheduler for a tensor that its launcher has refused."""
        if recorder := self.recorder:
            try:
                if scheduler and scheduler.launcher.record(request, value):
                    return
                source = self.source(value)
                if type(source) is Sparse:
                    request, source = sparse_on_device(request, source)
                if type(source) is Strings:
                    recorder.record_strings(request, *source)
                elif type(source) is DeviceTensor:
                    self._scheduled(recorder).record(request, source)
                else:
                    recorder.record(request, source)
            except Exception as error:
                self.skip(request.name, error)

    def record_many(self, requests: Sequence[Request], values: Sequence[Any]) -> None:
        """As `record`, but neighbours go together: in one launch on a device, or one pass of the
        host's threads.

        Args:
            requests: One for each tensor.
            values: The tensors.
        """
        batch: list[tuple[Request, Any]] = []
        place, elements = None, 0
        for request, value in zip(requests, values, strict=True):
            if not self.recorder:
                return
            if self.attempt.shards_only and self.attempt.leaves_out(request):
                continue
            try:
                source: Any = self.source(value)
                if type(source) is Sparse:
                    request, source = sparse_on_device(request, source)
            except Exception as error:
                self.skip(request.name, error)
                continue
            on_device = type(source) is DeviceTensor
            last = place
            place = reducing_device(request, source) if on_device else type(source) is View
            if batch and (place is not last or elements > _MOST_ELEMENTS_WAITING):
                self._reduce(batch)
                batch, elements = [], 0
            if place:
                batch.append((request, source))
                elements += 0 if on_device else source.numel
                continue
            try:
                recorder = self._scheduled(self.recorder) if on_device else self.recorder
                recorder.record(request, source)
            except Exception as error:
                self.skip(request.name, error)
        if batch:
            self._reduce(batch)

    def _reduce(self, batch: list[tuple[Request, Any]]) -> None:
        requests, sources = zip(*batch, strict=True)
        if self.recorder and type(sources[0]) is View:
            self.recorder.record_each(requests, sources, self.skip)
            return
        try:
            if self.recorder:
                self._scheduled(self.recorder).reduce(requests, sources)
        except Exception as error:
            for request in requests:
                self.skip(request.name, error)

    def number(self, name: str, value: Any) -> object | None:
        """The source of a scalar, or None for a one-element tensor that had to be skipped.

        Args:
            name: The scalar's name, for messages.
            value: Anything but one number raises `SMDebugTypeError`.
        """
        try:
            return one_number(name, self.source, value)
        except Exception as error:
            if not (isinstance(error, GraphCapture) or is_tensor_of_one(value)):
                raise
            self.skip(f"scalar/{name}", error)
            return None

    def record_number(self, request: Request, number: object, microseconds: int | None) -> None:
        """Records a scalar.

        Args:
            request: The scalar's request.
            number: A float, or what `number` returned.
            microseconds: Its time since 1970, or None for now.
        """
        if not (recorder := self.recorder) or self.attempt.shards_only:
            return
        if type(number) is not DeviceTensor:
            recorder.record(request, number, microseconds)
            return
        try:
            self._scheduled(recorder).record(request, number, microseconds)
        except Exception as error:
            self.skip(request.name, error)

    def _scheduled(self, recorder: Recorder | Scheduler) -> Scheduler:
        """From the first tensor on a device, every row of the attempt goes through a scheduler."""
        if isinstance(recorder, Scheduler):
            return recorder
        with _scheduler_lock:
            if self.scheduler is None:
                assert self.attempt.writer is not None
                step = self._clock.step + (not self._clock.in_step)
                self.recorder = self.scheduler = Scheduler(
                    *(recorder, self.attempt.writer, step, self.on_late_nonfinite),
                    *(self.lender, self._stopwatch.add),
                )
            return self.scheduler

    def end_step(self, step: int, counters: dict[str, int]) -> None:
        """Tells the writer that a step is whole, once the devices have given their rows.

        Args:
            step: The global step.
            counters: The last step of each mode.
        """
        self.step = None
        if writer := self.attempt.writer:
            (self.scheduler or writer).end_step(step, counters)

    def close_devices(self, failed: bool) -> None:
        """Waits for the rows that are still on a device.

        Args:
            failed: Whether the job has failed, in which case the wait is shorter.
        """
        if scheduler := self.scheduler:
            scheduler.finish(failed)
            scheduler.close()
            self.scheduler = None

    def skip(self, name: str, error: Exception) -> None:
        """Says that a tensor is not recorded: once, or under `on_error="raise"` by raising.

        Args:
            name: The tensor's name.
            error: The cause.
        """
        if isinstance(error, DataLossError):  # the writer has said so itself
            return
        if isinstance(error, GraphCapture):
            self.report_gap("graph capture", str(error))
            return
        if self.strict:
            error.args = (f"cannot record {name!r}: {error}", *error.args[1:])
            raise error
        self.report_gap(("skipped", name), f"{name!r} is not recorded: {error}")

    def report_gap(self, key: object, message: str) -> None:
        """Says once, in a warning and in the run, that something which is wanted is missing.

        Args:
            key: As for `warn_once`.
            message: What is missing, and why.
        """
        if key not in self.warned and len(self.gaps) < MOST_GAPS:
            self.gaps = [*self.gaps, message[:_GAP_LENGTH]]
            if writer := self.attempt.writer:
                writer.set_gaps(self.gaps)
        self.warn_once(key, message)

    def warn_once(self, key: object, message: str) -> None:
        """Gives a `TeventWarning`, unless this hook has given one with the same key.

        Args:
            key: Any hashable value that stands for the subject.
            message: What the user reads.
        """
        if key not in self.warned:
            self.warned.add(key)
            warnings.warn(message, TeventWarning, stacklevel=4)
