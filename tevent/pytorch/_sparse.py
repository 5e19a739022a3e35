"""Describes a sparse PyTorch tensor to the core, in memory that follows its stored elements."""

from __future__ import annotations

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from tevent.adapter.gpu import Sparse
from tevent.exceptions import SMDebugValueError
from tevent.pytorch._devices import choice_for, described

LAYOUTS = (
    *(torch.sparse_coo, torch.sparse_csr, torch.sparse_csc),
    *(torch.sparse_bsr, torch.sparse_bsc),
)


def sparse_source(tensor: torch.Tensor) -> Sparse:
    """`tensor` is detached, and its memory is known to exist. It is left as it is."""
    shape = tuple(tensor.shape)
    device = None if tensor.is_cpu else choice_for(tensor.device).device

    def read() -> tuple[NDArray[Any], object]:
        with torch._C._DisableFuncTorch():
            on_host = tensor.cpu()
            check_indices(on_host)
            places, values = _entries(on_host)
            blocks, slots = torch.unique(places, return_inverse=True)
            if not torch.equal(blocks, places):
                values = _summed(values, slots, len(blocks))
            return blocks.numpy(), to_dlpack(values)

    def on_device() -> Any:
        assert device is not None
        with torch._C._DisableFuncTorch():
            return described(device, stored_elements(tensor))

    return Sparse(shape, read, None if device is None else on_device)


def check_indices(tensor: torch.Tensor) -> None:
    """PyTorch builds a sparse tensor unchecked, and then writes wherever an index points."""
    try:
        if tensor.is_sparse:
            torch._validate_sparse_coo_tensor_args(
                tensor._indices(), tensor._values(), tensor.shape
            )
        else:
            _check_compressed(tensor)
    except RuntimeError as error:
        raise SMDebugValueError(f"its sparse indices are not valid: {error}") from error


def _compressed_indices(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """Where each row's entries start, their columns, and True; or the same for columns."""
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), True
    return tensor.ccol_indices(), tensor.row_indices(), False


def _block_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    batch_axes = _compressed_indices(tensor)[0].ndim - 1
    is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    return tuple(tensor.values().shape[batch_axes + 1 :][:2]) if is_blocked else (1, 1)


def _check_compressed(tensor: torch.Tensor) -> None:
    """PyTorch's own check would refuse the unsorted columns that its operations accept."""
    starts, others, by_row = _compressed_indices(tensor)
    length = tensor.shape[starts.ndim - 1 + by_row] // _block_shape(tensor)[by_row]
    count = others.shape[-1]
    if (starts[..., 0] != 0).any() or (starts[..., -1] != count).any() or (starts.diff() < 0).any():
        raise RuntimeError(f"the compressed ones do not rise from 0 to {count}")
    if ((others < 0) | (others >= length)).any():
        raise RuntimeError(f"one lies outside 0 to {length - 1}")


def _entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each entry's place in C order among the sparse axes, and its values. Places may repeat."""
    if tensor.is_sparse:
        places = tensor._indices().new_zeros(tensor._nnz())
        for index, length in zip(tensor._indices(), tensor.shape, strict=False):
            places = places * length + index
        return places, tensor._values().resolve_conj().resolve_neg()

    starts, others, by_row = _compressed_indices(tensor)
    batch_axes, (height, width) = starts.ndim - 1, _block_shape(tensor)
    rows, columns = tensor.shape[batch_axes : batch_axes + 2]

    def counted(length: int) -> torch.Tensor:
        return torch.arange(length, device=tensor.device)

    entries = counted(others.shape[-1]).expand(others.shape).contiguous()
    lines = torch.searchsorted(starts.long().contiguous(), entries, right=True) - 1
    row, column = (lines, others.long()) if by_row else (others.long(), lines)
    batch = counted(math.prod(others.shape[:-1])).view(*others.shape[:-1], 1)
    corners = (batch * rows + row * height) * columns + column * width
    within = counted(height)[:, None] * columns + counted(width)
    places = (corners.reshape(-1, 1, 1) + within).reshape(-1)
    values = tensor.values().resolve_conj().resolve_neg()
    return places, values.reshape(len(places), *tensor.shape[batch_axes + 2 :])


def _summed(values: torch.Tensor, slots: torch.Tensor, count: int) -> torch.Tensor:
    """A sum of many terms would stall in 16 bits, so it is taken in 32."""
    is_narrow = values.is_floating_point() and values.itemsize < 4
    terms = values.float() if is_narrow else values
    sums = terms.new_zeros((count, *values.shape[1:]))
    return sums.index_add_(0, slots, terms).to(values.dtype)


def stored_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Each once, followed by some of the zeros. `coalesce()` would wait for the device to count
    the distinct indices, whereas this leaves room for all of them to be."""
    places, values = _entries(tensor)
    if not len(places) or (tensor.is_sparse and tensor.is_coalesced()):
        return values
    count = min(len(places), math.prod(tensor.shape[: tensor.ndim - tensor.dense_dim()]))
    ordered, order = places.sort()
    ranks = (ordered.diff(prepend=ordered[:1]) != 0).cumsum(0).clamp_(max=count - 1)
    return _summed(values, torch.empty_like(ranks).scatter_(0, order, ranks), count)
