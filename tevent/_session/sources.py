"""Turns what a user hands to a hook into something that the core reads."""

from __future__ import annotations

import functools
import importlib
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tevent._core.recorder import Request
from tevent._core.sparse import Sparse
from tevent._core.view import View, checked_view_of, view_of
from tevent._devices import dlpack
from tevent._devices.awaited import awaited_tensor
from tevent._devices.device import DeviceTensor
from tevent._session.masks import Masked, present, split_mask, stacked
from tevent.exceptions import SMDebugTypeError, SMDebugValueError


class Strings(NamedTuple):
    items: list[str]
    shape: tuple[int, ...]


def _is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def _torch_reader() -> Any:
    """Any hook may be given a PyTorch tensor, which only that adapter can read safely."""
    return importlib.import_module("tevent.pytorch._tensors")


def is_tensor_of_one(value: Any) -> bool:
    """Whether a framework's tensor or a masked array has one element, be that readable or not."""
    is_list_of_one = isinstance(value, list | tuple) and len(value) == 1
    if masked := split_mask(value[0] if is_list_of_one else value):
        return np.size(masked[1]) == 1
    is_tensor = hasattr(value, "shape") and not isinstance(value, np.ndarray | np.generic)
    return is_tensor and math.prod(value.shape) == 1


def one_number(name: str, source_of: Callable[[Any], object], value: Any) -> object:
    """The source of a value that must have exactly one element."""
    try:
        source = source_of(value)
        if isinstance(source, DeviceTensor | Sparse):
            view: DeviceTensor | Sparse | View | None = source
        else:
            view = None if isinstance(source, Strings) else view_of(source)
    except (SMDebugTypeError, SMDebugValueError) as error:
        raise SMDebugTypeError(f"scalar {name!r} must be one number: {error}") from error
    if view is None or view.numel != 1:
        found = repr(value) if view is None else f"{view.numel} elements"
        raise SMDebugTypeError(f"scalar {name!r} must be one number, not {found}")
    return view


def sparse_on_device(request: Request, source: Sparse) -> tuple[Request, object]:
    """Leaves a sparse tensor on its device, unless the request needs the dense tensor's bytes."""
    if source.on_device is None or request.keep or request.digest:
        return request, source
    return request.changed(dense_shape=source.shape), source.on_device()


def bytes_reached(tensor: Any) -> int:
    """How many bytes of its storage a strided tensor needs.

    Args:
        tensor: One of PyTorch or MindSpore.
    """
    shape, strides = tensor.shape, tensor.stride()
    last = tensor.storage_offset() + sum(map(operator.mul, shape, strides)) - sum(strides)
    return int((last + 1) * tensor.itemsize) if all(shape) else 0


def refuse_storage(size: int, needed: int) -> NoReturn:
    """Raises `SMDebugTypeError` for a tensor that reaches past its storage.

    Args:
        size: The storage's bytes.
        needed: From `bytes_reached`.
    """
    state = f"holds {size} of the {needed} bytes that it needs" if size else "has been freed"
    raise SMDebugTypeError(f"its storage {state}")


def asnumpy(tensor: Any) -> Any:
    """`tensor.asnumpy()`, unless MindSpore would make up zeros for a storage that was resized.

    Args:
        tensor: One of MXNet or MindSpore.
    """
    if hasattr(tensor, "untyped_storage"):
        if getattr(tensor, "has_init", False) and type(tensor).__name__ == "Parameter":
            raise SMDebugTypeError("it has yet to be initialised, which reading it would do")
        try:
            size = tensor.untyped_storage().nbytes()
        except RuntimeError:  # it is on no device yet
            pass
        else:
            if size < (needed := bytes_reached(tensor)):
                refuse_storage(size, needed)
    return tensor.asnumpy()


def _stackable(value: Any) -> tuple[Any, Masked | None]:
    """Lists of tensors in a form that NumPy can stack, or else their elements and their mask."""
    if not isinstance(value, list | tuple):
        masked = split_mask(value)
        return None if masked else _detached(value), masked
    if set(map(type, value)) <= {int, float}:
        return value, None
    items, masks = map(list, zip(*map(_stackable, value), strict=True))
    return items, stacked(items, masks) if any(masks) else None


def _detached(value: Any) -> Any:
    if _is_torch_tensor(value):
        return _torch_reader().on_host(value).numpy(force=True)
    if hasattr(value, "asnumpy"):
        return asnumpy(value)
    if hasattr(value, "__array_interface__") and (array := np.asarray(value)).dtype.kind in "biufc":
        checked_view_of(array)  # before NumPy copies it
    return value


def source_of(value: Any) -> object:
    """`Strings`, `Sparse`, a `DeviceTensor`, or what `view_of` takes.

    A lone value has shape (1,).
    """
    if isinstance(value, Sparse):
        return value
    if isinstance(value, str):
        return Strings([str(value)], (1,))
    if isinstance(value, int | float | complex | np.generic):
        value = np.array([value])
    elif isinstance(value, list | tuple | range):
        items, masked = _stackable(value)
        value = present(masked) if masked else np.array(items)
    elif _is_torch_tensor(value):
        # Whatever the hook: such a tensor's own DLPack export may leave out a pending negation.
        return _torch_reader().tensor_source(value)
    elif type(value) is not np.ndarray and (masked := split_mask(value)):
        value = present(masked)
    elif not isinstance(value, np.ndarray):
        index = dlpack.cuda_index(value)
        tensor = None if index is None else dlpack.device_tensor(value, index)
        if tensor := tensor or awaited_tensor(value):
            return tensor
        if index is not None:  # CuPy insists on get
            value = value.get() if hasattr(value, "get") else np.asarray(value)

    if not isinstance(value, np.ndarray):
        try:
            return checked_view_of(value)
        except (SMDebugTypeError, BufferError):
            if hasattr(value, "asnumpy"):
                value = asnumpy(value)
            elif hasattr(value, "__array__"):
                value = np.asarray(value)
            else:
                raise
    if value.dtype.kind == "S":
        value = np.char.decode(value, "utf-8")
    if value.dtype.kind in "UT":
        return Strings(value.ravel().tolist(), value.shape)
    return checked_view_of(value)
