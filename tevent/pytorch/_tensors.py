"""Lends a PyTorch tensor's memory to the core, or to its device's path."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from tevent.adapter import Lender
from tevent.adapter.gpu import GraphCapture
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.pytorch._device_portable import is_capturing
from tevent.pytorch._devices import choice_for, described
from tevent.pytorch._memory import has_own_memory, is_wrapper, require_memory
from tevent.pytorch._shards import is_distributed
from tevent.pytorch._sparse import LAYOUTS, check_indices, sparse_source

__all__ = [
    "PLAIN_TYPES",
    "is_capturing",
    "is_ordinary",
    "is_plain",
    "lender",
    "on_host",
    "tensor_source",
]

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_MOST_MADE_DENSE = 1 << 16  # elements of a sparse tensor that is in a list
_functorch: Any = torch._C._functorch
lender = Lender(PLAIN_TYPES, torch.Tensor.untyped_storage, torch.Tensor.is_neg)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether DLPack describes the tensor truly, and the core may read it."""
    return type(tensor) in PLAIN_TYPES and tensor.is_cpu and _is_dense(tensor)


def is_ordinary(value: Any) -> bool:
    """Whether the hook can compute with it now, unnoticed by a graph or a selective checkpoint."""
    if type(value) not in PLAIN_TYPES or value.layout is not torch.strided:
        return False
    is_free = value.is_cpu or (value.is_cuda and not is_capturing())
    return is_free and _is_dense(value) and not torch._C._len_torch_dispatch_stack()


def _is_dense(tensor: torch.Tensor) -> bool:
    """DLPack would pass on the bytes without a pending conjugation or negation."""
    return not (
        tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized
    ) and has_own_memory(tensor)


def tensor_source(tensor: torch.Tensor) -> object:
    """A `Sparse`, a `DeviceTensor` or what the core reads. A dense tensor is not copied."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.wait()  # type: ignore[attr-defined]  # on a GPU, only the stream waits
    if tensor.is_cpu and (view := lender.view(tensor)):
        return view
    if is_plain(tensor):
        return _exported(tensor)
    is_on_device = not (tensor.is_cpu or tensor.is_meta)
    if is_on_device and is_capturing():
        raise GraphCapture
    if tensor.layout in LAYOUTS and not (is_wrapper(tensor) or tensor.is_meta):
        require_memory(tensor := _untracked(tensor))
        with torch._C._DisableFuncTorch():
            return sparse_source(tensor.detach())
    if is_on_device:
        if is_wrapper(tensor) or not _is_dense(tensor):
            tensor = _as_dense(tensor)
        if (device := choice_for(tensor.device).device) and _is_dense(tensor):
            return described(device, tensor)
    with torch._C._DisableFuncTorch():  # PyTorch 2.6 exports a view, which would be wrapped
        return _exported(on_host(tensor))


def _exported(tensor: torch.Tensor) -> object:
    try:
        return to_dlpack(tensor)
    except RuntimeError:  # an older PyTorch's DLPack has no float8
        if not (name := str(tensor.dtype).removeprefix("torch.")).startswith("float8"):
            raise
        return tensor.detach().view(torch.uint8).numpy().view(getattr(ml_dtypes, name))


def _untracked(tensor: torch.Tensor) -> torch.Tensor:
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The values, in CPU memory that is known to exist."""
    with torch._C._DisableFuncTorch():  # or a transform would wrap each result again
        tensor = _as_dense(_untracked(tensor)).cpu()
    if is_wrapper(tensor) or not _is_dense(tensor):
        raise SMDebugTypeError("it has no memory of its own, as under vmap or while being traced")
    return tensor


def _as_dense(tensor: torch.Tensor) -> torch.Tensor:
    if is_distributed(tensor):
        raise SMDebugTypeError("it is a DTensor; save its to_local() part instead")
    if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        raise SMDebugTypeError("it is a meta or fake tensor, which holds no values")
    require_memory(tensor)
    if tensor.is_nested:
        return torch.cat([_as_dense(part).reshape(-1) for part in tensor.detach().unbind()])
    if isinstance(tensor, torch.masked.MaskedTensor):
        return _unmasked(tensor)
    if is_wrapper(tensor):
        return _unwrapped(tensor)
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not torch.strided:
        if tensor.layout in LAYOUTS and tensor.numel() > _MOST_MADE_DENSE:
            raise SMDebugTypeError("it holds a large sparse tensor; save that one by itself")
        if tensor.layout in LAYOUTS and tensor.is_cpu:
            check_indices(tensor)
        tensor = tensor.to_dense()
    elif tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg()


def _unmasked(tensor: Any) -> torch.Tensor:
    """The elements that are specified: along one axis, unless that is all of them."""
    parts = tensor._masked_data.detach(), tensor._masked_mask
    if parts[0].layout in LAYOUTS:  # both store the same places, and no other is specified
        parts = tuple((part.coalesce() if part.is_sparse else part).values() for part in parts)
    data, is_specified = map(_as_dense, parts)
    if tensor.numel() and not is_specified.any():
        raise SMDebugValueError("its mask hides every element")
    return data if is_specified.all() else data[is_specified]


def _unwrapped(wrapper: torch.Tensor) -> torch.Tensor:
    """Has the subclass copy its values into ordinary tensors. One that only pretends to would
    leave two different fillings as they were."""
    shape, dtype, device = wrapper.shape, wrapper.dtype, wrapper.device
    copies = [torch.full(shape, filling, dtype=dtype, device=device) for filling in (0, 1)]
    refusal = f"a {type(wrapper).__name__} does not give up its values"
    try:
        with torch.no_grad():
            for copy in copies:
                copy.copy_(wrapper)
    except Exception as error:
        raise SMDebugTypeError(f"{refusal}: {error}") from error
    if not torch.equal(*(copy.view(-1).view(torch.uint8) for copy in copies)):
        raise SMDebugTypeError(refusal)
    return copies[0]
