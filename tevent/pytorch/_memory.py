"""Whether a tensor's elements exist. PyTorch lets a tensor outlive the bytes of its storage, and
its own operations then read past the end just as the core would."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from tevent.adapter import bytes_reached, refuse_storage
from tevent.pytorch._devices import choice_for

_functorch: Any = torch._C._functorch
_ELEMENTS_IN_A_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Whether each element lies where the pointer and strides say. Not for a nested tensor."""
    try:
        storage = tensor.untyped_storage()
        is_whole = tensor.is_contiguous() and not tensor.storage_offset()
        reach = tensor.nbytes if is_whole else bytes_reached(tensor)
        return not reach or (reach <= storage.nbytes() and storage.data_ptr() != 0)
    except RuntimeError:  # it has no storage, as a sparse tensor or a torch.func wrapper
        return False


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that decides for itself what its values are."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def require_memory(tensor: torch.Tensor) -> None:
    """Raises unless it is safe to give the tensor to one of PyTorch's operations."""
    if type(tensor) is torch.Tensor and not tensor.is_nested and has_own_memory(tensor):
        return
    if (parts := _parts(tensor)) is not None:
        for part in parts:
            require_memory(part)
    elif _needs_storage(tensor):
        reach = -(-bytes_reached(tensor) // _ELEMENTS_IN_A_BYTE.get(tensor.dtype, 1))
        storage = tensor.untyped_storage()
        if reach > (size := storage.nbytes() if storage.data_ptr() else 0):
            refuse_storage(size, reach)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    require_memory(tensor)
    return tensor.detach().clone()


def _parts(tensor: Any) -> Iterable[torch.Tensor] | None:
    """The tensors that hold this one's values, if it does not itself."""
    if is_wrapper(tensor):
        declared = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
        members = [*vars(tensor).values(), *(getattr(tensor, name) for name in declared)]
        return [m for m in members if isinstance(m, torch.Tensor) and m is not tensor]
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return [_functorch.get_unwrapped(tensor)]
    if torch._is_functional_tensor(tensor):
        return []
    if tensor.is_nested:
        return tuple(tensor.detach().unbind())
    if names := _SPARSE_PARTS.get(tensor.layout):
        return [getattr(tensor.detach(), name)() for name in names]
    return None


def _needs_storage(tensor: torch.Tensor) -> bool:
    """A device without events, such as XLA, keeps its memory to itself."""
    if tensor.is_meta or tensor.is_mkldnn or tensor._is_zerotensor():
        return False
    return tensor.is_cpu or choice_for(tensor.device).device is not None
