"""Turns what a user hands to a hook into something that the core reads."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from tevent._core.view import view_of
from tevent._devices import dlpack
from tevent._devices.awaited import awaited_tensor
from tevent.exceptions import SMDebugTypeError


class Strings(NamedTuple):
    items: list[str]
    shape: tuple[int, ...]


def _is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _detached(value: Any) -> Any:
    """Lists of a framework's tensors, in a form that NumPy can stack."""
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) <= {int, float} else list(map(_detached, value))
    if _is_torch_tensor(value):
        return value.numpy(force=True)
    return value.asnumpy() if hasattr(value, "asnumpy") else value


def source_of(value: Any) -> object:
    """`Strings`, a `DeviceTensor`, or what `view_of` takes. A lone value has shape (1,)."""
    if isinstance(value, str):
        return Strings([str(value)], (1,))
    if isinstance(value, int | float | complex | np.generic):
        value = np.array([value])
    elif isinstance(value, list | tuple | range):
        value = np.array(_detached(value))
    elif _is_torch_tensor(value):
        # Whatever the hook: such a tensor's own DLPack export may leave out a pending negation.
        from tevent.pytorch.tensors import tensor_source

        return tensor_source(value)
    elif not isinstance(value, np.ndarray):
        index = dlpack.cuda_index(value)
        tensor = None if index is None else dlpack.device_tensor(value, index)
        if tensor := tensor or awaited_tensor(value):
            return tensor
        if index is not None:  # CuPy insists on get
            value = value.get() if hasattr(value, "get") else np.asarray(value)

    if not isinstance(value, np.ndarray):
        try:
            return view_of(value)
        except (SMDebugTypeError, BufferError):
            if hasattr(value, "asnumpy"):
                value = value.asnumpy()
            elif hasattr(value, "__array__"):
                value = np.asarray(value)
            else:
                raise
    if value.dtype.kind == "S":
        value = np.char.decode(value, "utf-8")
    if value.dtype.kind in "UT":
        return Strings(value.ravel().tolist(), value.shape)
    return view_of(value)
