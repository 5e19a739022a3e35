"""Lends a MindSpore tensor's memory to the core."""

from __future__ import annotations

from typing import Any

import mindspore
import ml_dtypes

from tevent.adapter import Sink, asnumpy


def array_of(tensor: Any) -> Any:
    """Shares a CPU tensor's memory. MindSpore has a bfloat16 dtype of its own."""
    array = asnumpy(tensor)
    return array.view(ml_dtypes.bfloat16) if tensor.dtype == mindspore.bfloat16 else array


class MindSporeSink(Sink):
    tensor_types = mindspore.Tensor

    def source(self, value: Any) -> object:
        return super().source(array_of(value) if isinstance(value, mindspore.Tensor) else value)
