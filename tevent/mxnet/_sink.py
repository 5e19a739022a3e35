"""Waits for an NDArray before the core reads it."""

from __future__ import annotations

from typing import Any

from mxnet.ndarray import NDArray

from tevent.adapter import Request, Sink
from tevent.mxnet._arrays import is_on_gpu, source_of_array, wait_for


class MXNetSink(Sink):
    tensor_types = NDArray

    def record(self, request: Request, value: Any) -> None:
        # Before Sink.record, for which an operator's error is a tensor that cannot be read.
        if self.recorder and isinstance(value, NDArray) and not is_on_gpu(value):
            wait_for(value, readers=request.kind in ("parameter", "custom"))
        super().record(request, value)

    def source(self, value: Any) -> object:
        return source_of_array(value) if isinstance(value, NDArray) else super().source(value)
