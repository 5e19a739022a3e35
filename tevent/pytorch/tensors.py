"""Lends a PyTorch tensor's memory to the core."""

from __future__ import annotations

import sys

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from tevent.exceptions import SMDebugTypeError

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_STRIDED = torch.strided


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether DLPack describes the tensor truly."""
    try:
        return (
            type(tensor) in _PLAIN_TYPES
            and tensor.is_cpu
            # It would pass on the bytes without these two pending operations.
            and not (tensor.is_conj() or tensor.is_neg())
            # And a view of freed storage as a NULL pointer plus the view's offset.
            and not (
                (start := tensor.storage_offset()) and tensor.data_ptr() == start * tensor.itemsize
            )
            and tensor.layout is _STRIDED
            and not (tensor.is_nested or tensor.is_quantized)
        )
    except RuntimeError:
        return False


def capsule_of(tensor: torch.Tensor) -> object:
    """No copy is made of a dense CPU tensor."""
    return to_dlpack(tensor if is_plain(tensor) else _as_dense_cpu_tensor(tensor))


def tensor_source(tensor: torch.Tensor) -> object:
    return capsule_of(tensor)


def is_capturing() -> bool:
    """Whether this thread's work is going into a CUDA graph, and so is not being run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def _as_dense_cpu_tensor(tensor: torch.Tensor) -> torch.Tensor:
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed and isinstance(tensor, distributed.DTensor):
        raise SMDebugTypeError("it is a DTensor; save its to_local() part instead")
    if tensor.is_meta:
        raise SMDebugTypeError("it is on the meta device, which holds no values")
    tensor = tensor.detach()
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()]).cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not _STRIDED:
        tensor = tensor.to_dense()
    elif tensor.numel() and not tensor.untyped_storage().nbytes():
        raise SMDebugTypeError("its storage has been freed")
    return tensor.cpu().resolve_conj().resolve_neg()
