"""Hands tensors to the recorder: at once on the host, and through a scheduler on a device."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from typing import Any

from tevent._core.recorder import Recorder, Request
from tevent._devices.device import DeviceTensor, GraphCapture
from tevent._devices.scheduler import Scheduler, reducing_device
from tevent._session.attempt import Attempt
from tevent._session.counters import GLOBAL
from tevent._session.sources import Strings, source_of
from tevent.exceptions import DataLossError, TeventWarning
from tevent.hook._capture import NonfiniteCapture

_scheduler_lock = threading.RLock()  # DataParallel's threads meet their first tensors at once


class Handover:
    """An adapter overrides `_source`, and calls `_record`, `_record_many` and `_skip`.
    `Capture` keeps the attributes up to date."""

    _attempt: Attempt
    _counters: dict[str, int]
    _in_step: bool
    _raises: bool
    _warned: set[object]
    _recorder: Recorder | Scheduler | None
    _scheduler: Scheduler | None = None
    _nonfinite: NonfiniteCapture | None = None

    def _source(self, value: Any) -> object:
        """What the core can read of a framework's tensor. It is used before the caller goes on."""
        return source_of(value)

    def _record(self, request: Request, value: Any) -> None:
        if recorder := self._recorder:
            try:
                source = self._source(value)
                if type(source) is Strings:
                    recorder.record_strings(request, *source)
                elif type(source) is DeviceTensor:
                    self._scheduled(recorder).record(request, source)
                else:
                    recorder.record(request, source)
            except Exception as error:
                self._skip(request.name, error)

    def _record_many(self, requests: Sequence[Request], values: Sequence[Any]) -> None:
        """For tensors. Neighbours that one device reduces go in one launch."""
        batch: list[tuple[Request, DeviceTensor]] = []
        for request, value in zip(requests, values, strict=True):
            if not self._recorder:
                return
            try:
                source: Any = self._source(value)
            except Exception as error:
                self._skip(request.name, error)
                continue
            on_device = type(source) is DeviceTensor
            device = reducing_device(request, source) if on_device else None
            if batch and device is not batch[0][1].device:
                self._reduce(batch)
                batch = []
            if device:
                batch.append((request, source))
                continue
            try:
                recorder = self._scheduled(self._recorder) if on_device else self._recorder
                recorder.record(request, source)
            except Exception as error:
                self._skip(request.name, error)
        if batch:
            self._reduce(batch)

    def _reduce(self, batch: list[tuple[Request, DeviceTensor]]) -> None:
        requests, tensors = zip(*batch, strict=True)
        try:
            if self._recorder:
                self._scheduled(self._recorder).reduce(requests, tensors)
        except Exception as error:
            for request in requests:
                self._skip(request.name, error)

    def _scheduled(self, recorder: Recorder | Scheduler) -> Scheduler:
        """From the first tensor on a device, every row of the attempt goes through a scheduler."""
        if isinstance(recorder, Scheduler):
            return recorder
        with _scheduler_lock:
            if self._scheduler is None:
                assert self._attempt.writer is not None
                step = self._counters[GLOBAL] + (not self._in_step)
                seen = self._nonfinite.seen_late if self._nonfinite else None
                self._recorder = self._scheduler = Scheduler(
                    recorder, self._attempt.writer, step, seen
                )
            return self._scheduler

    def _finish_devices(self, failed: bool) -> None:
        if scheduler := self._scheduler:
            try:
                scheduler.finish(failed)
                if self._nonfinite and (writer := self._attempt.writer):
                    self._nonfinite.catch_up(writer.ended[0])
            finally:
                scheduler.finish(failed)
                scheduler.close()
                self._scheduler = None

    def _skip(self, name: str, error: Exception) -> None:
        if isinstance(error, DataLossError):  # the writer has said so itself
            return
        if isinstance(error, GraphCapture):
            self._warn_once("graph capture", str(error))
            return
        if self._raises:
            error.args = (f"cannot record {name!r}: {error}", *error.args[1:])
            raise error
        self._warn_once(("skipped", name), f"{name!r} is not recorded: {error}")

    def _warn_once(self, key: object, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, TeventWarning, stacklevel=4)
