"""A DTensor's local part and its place in the whole, found without a collective."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from tevent.exceptions import SMDebugTypeError

Place = tuple[tuple[int, ...], tuple[int, ...]]


def is_distributed(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = (tensor._local_tensor if is_distributed(tensor) else tensor).detach()
    wait = getattr(local, "wait", None)  # a collective of the model's own may still be writing it
    return wait() if wait else local


def place_of(tensor: Any) -> Place | None:
    """The global shape and the offsets of a DTensor, or None if this rank holds all of it."""
    return _place(tuple(tensor.shape), tensor.device_mesh, tuple(tensor.placements))


@functools.lru_cache(maxsize=4096)
def _place(shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]) -> Place | None:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if mesh.get_coordinate() is None:
        return shape, shape  # an empty part
    split = [(p, size) for p, size in zip(placements, mesh.shape, strict=True) if size > 1]
    for index, (placement, size) in enumerate(split):
        if placement.is_partial():
            raise SMDebugTypeError("it is a partial sum, and adding it up would take a collective")
        if factor := getattr(placement, "split_factor", None):
            # FSDP over tensor parallelism: one block, if the later splits undo the striding.
            later = (n for p, n in split[index + 1 :] if getattr(p, "dim", None) == placement.dim)
            if factor != math.prod(later) or shape[placement.dim] % (factor * size):
                raise SMDebugTypeError("its local part is not one block of the whole")
    if all(placement.is_replicate() for placement, _ in split):
        return None
    return shape, tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def sharded_originals(modules: Iterable[nn.Module]) -> dict[int, nn.Parameter]:
    """FSDP2's own parameters, by the id of the gathered stand-ins that it swaps in for a call.
    The root's stay until the next backward pass, so also after an evaluation."""
    originals = {}
    for module in modules:
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for entry in (entry for group in groups if group for entry in group.fsdp_params):
                for name in ("_unsharded_param", "_sharded_post_forward_param"):
                    if (stand_in := getattr(entry, name, None)) is not None:
                        originals[id(stand_in)] = entry.sharded_param
    return originals


def refuse_flattened(model: nn.Module) -> None:
    if any("_fsdp_wrapped_module" in dict(module._modules.items()) for module in model.modules()):
        raise SMDebugTypeError(
            "FullyShardedDataParallel flattens parameters, which cannot be recorded by name; "
            "shard the model with torch.distributed.fsdp.fully_shard"
        )
