"""Lends a MindSpore tensor's memory to the core."""

from __future__ import annotations

import time
from typing import Any

import mindspore
import ml_dtypes

from tevent.adapter import Sink, asnumpy

_OWN_SECONDS = 1e-4  # of a read, at most. The rest is a wait for the script's own operators.
waited = [0.0]
"""The seconds of such waits, until a stopwatch is told to leave them out."""


def array_of(tensor: Any) -> Any:
    """Shares a CPU tensor's memory. MindSpore has a bfloat16 dtype of its own."""
    began = time.perf_counter()
    array = asnumpy(tensor)
    waited[0] += max(0, time.perf_counter() - began - _OWN_SECONDS)
    return array.view(ml_dtypes.bfloat16) if tensor.dtype == mindspore.bfloat16 else array


class MindSporeSink(Sink):
    tensor_types = mindspore.Tensor

    def source(self, value: Any) -> object:
        return super().source(array_of(value) if isinstance(value, mindspore.Tensor) else value)
