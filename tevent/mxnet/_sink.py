"""Waits for an NDArray before the core reads it."""

from __future__ import annotations

from typing import Any

from mxnet.ndarray import NDArray

from tevent.adapter import Request, Sink
from tevent.mxnet._arrays import is_on_gpu, source_of_array, wait_for_readers


class MXNetSink(Sink):
    tensor_types = NDArray

    def record(self, request: Request, value: Any) -> None:
        # A wait raises the error of any operator that led to the array, and only once. That is
        # the script's to see, so it must not pass for a tensor that cannot be recorded.
        if self.recorder and isinstance(value, NDArray) and not is_on_gpu(value):
            if request.kind in ("parameter", "custom"):
                wait_for_readers(value)
            value.wait_to_read()
        super().record(request, value)

    def source(self, value: Any) -> object:
        return source_of_array(value) if isinstance(value, NDArray) else super().source(value)
