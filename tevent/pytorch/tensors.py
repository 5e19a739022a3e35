"""Lends a PyTorch tensor's memory to the core, or to its device's path."""

from __future__ import annotations

import sys

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from tevent._devices.device import GraphCapture
from tevent.exceptions import SMDebugTypeError
from tevent.pytorch.device_portable import is_capturing
from tevent.pytorch.devices import choice_for, described

__all__ = ["capsule_of", "is_capturing", "is_plain", "tensor_source"]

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
    return to_dlpack(tensor if is_plain(tensor) else _as_dense(tensor).cpu())


def tensor_source(tensor: torch.Tensor) -> object:
    """A `DeviceTensor` on an accelerator, and else a capsule."""
    if is_plain(tensor):
        return to_dlpack(tensor)
    if not (tensor.is_cpu or tensor.is_meta):
        if is_capturing():
            raise GraphCapture
        is_dense = _is_dense(tensor) or _is_dense(tensor := _as_dense(tensor))
        if is_dense and (device := choice_for(tensor.device).device):
            return described(device, tensor)
    return capsule_of(tensor)


def _is_dense(tensor: torch.Tensor) -> bool:
    """As `is_plain`, on any device. A kernel that read freed storage would end the training."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is _STRIDED
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized)
        and (not tensor.numel() or tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize)
    )


def _as_dense(tensor: torch.Tensor) -> torch.Tensor:
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed and isinstance(tensor, distributed.DTensor):
        raise SMDebugTypeError("it is a DTensor; save its to_local() part instead")
    if tensor.is_meta:
        raise SMDebugTypeError("it is on the meta device, which holds no values")
    tensor = tensor.detach()
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not _STRIDED:
        tensor = tensor.to_dense()
    elif tensor.numel() and not tensor.untyped_storage().nbytes():
        raise SMDebugTypeError("its storage has been freed")
    return tensor.resolve_conj().resolve_neg()
