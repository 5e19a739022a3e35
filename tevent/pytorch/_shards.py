"""Finds a model's shards, and each one's place in the whole, without a collective."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from tevent.adapter import Listener, Session
from tevent.config import CollectionKeys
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


def holders_of(value: object) -> set[int]:
    """The ranks among which a tensor is sharded; none if it is not."""
    tensor: Any = value
    with contextlib.suppress(SMDebugTypeError):  # it is skipped, with a warning, when it is offered
        if is_distributed(tensor) and place_of(tensor):
            return set(tensor.device_mesh.mesh.flatten().tolist())
    return set()


class Shards(Listener):
    """Has this rank store its shards of the models, and says so if other ranks do not.

    `resurvey` has the session replan if a model has changed.
    """

    def __init__(self, session: Session, resurvey: Callable[[], object]) -> None:
        self._session, self._resurvey = session, resurvey
        self._is_checked = False

    def _is_looking(self) -> bool:
        if self._session.attempt.shard_holders or "torch.distributed.tensor" not in sys.modules:
            return False
        selection = self._session.planner.selection
        return selection.active != selection.bits_of([CollectionKeys.LOSSES])

    def replanned(self) -> None:
        if self._is_looking():
            modules = [module for model in self._session.models for module in model.modules()]
            own = (parameter for module in modules for parameter in module._parameters.values())
            parameters = itertools.chain(sharded_originals(modules).values(), own)
            self._session.store_shards(next(filter(None, map(holders_of, parameters)), set()))

    def between_steps(self) -> None:
        """A rank that records nothing has no due step at which to notice a change."""
        if self._session.attempt.writer is None and self._is_looking():
            self._resurvey()

    def any_step_ending(self) -> None:
        if self._session.clock.passes:  # whose collectives every rank has come to, hook and all
            self._check()

    def attempt_ending(self, failed: bool) -> None:
        if not failed:
            self._check()

    def _check(self) -> None:
        attempt = self._session.attempt
        if (
            self._is_checked
            or attempt.shards_only
            or not (attempt.shard_holders and attempt.writer)
        ):
            return
        self._is_checked = True
        if absent := attempt.absent_holders():
            more = f" and {len(absent) - 1} more" if absent[1:] else ""
            self._session.report_gap(
                "shards",
                f"tensors are sharded, and the run lacks the shards of rank {absent[0]}{more}; "
                "build the hook on every rank, with an out_dir that all share",
            )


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
