"""Hands PyTorch's tensors to the recorder: alone, in batches, unscaled, or as shards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from tevent.adapter import Request, Sink
from tevent.adapter.gpu import GraphCapture, place_of_copy
from tevent.exceptions import SMDebugTypeError
from tevent.pytorch._memory import require_memory
from tevent.pytorch._shards import Place, holders_of, is_distributed, local_part, place_of
from tevent.pytorch._tensors import PLAIN_TYPES, is_capturing, lender, tensor_source

Offer = tuple[Request, torch.Tensor]
Difference = tuple[Request, torch.Tensor, Any]
"""With a tensor and its earlier copy: a tensor too, or the view that `copy_on_device` gave."""
Compute = Callable[[list[torch.Tensor]], Iterable[torch.Tensor]]

# The most memory that the hook's own results, such as unscaled gradients, take at a time.
TEMPORARY_BYTES = 256 << 20


def size_in_bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def in_batches(offers: Iterable[Offer]) -> Iterator[list[Offer]]:
    batch: list[Offer] = []
    size = 0
    for offer in offers:
        batch.append(offer)
        if (size := size + size_in_bytes(offer[1])) >= TEMPORARY_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.clone() for tensor in tensors]


def unscaled(scale: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies, to the bit as `GradScaler.unscale_` would leave the tensors."""
    inverse = scale.reciprocal() if scale.is_mps else scale.double().reciprocal().float()
    if all(t.device == scale.device and t.layout is torch.strided for t in tensors):
        return list(torch._foreach_mul(tensors, inverse))
    return [t * inverse.to(t.device, non_blocking=not t.is_cpu) for t in tensors]


def _as_tensor(copy: Any) -> torch.Tensor:
    if isinstance(copy, torch.Tensor):
        return copy
    memory, dtype, *layout = place_of_copy(copy)
    tensor: torch.Tensor = memory.view(getattr(torch, dtype)).as_strided(*layout)
    return tensor


@functools.lru_cache(1 << 14)
def _of_shard(request: Request, place: Place | None) -> Request:
    return request.changed(shard=place)


class TorchSink(Sink):
    tensor_types, lender = torch.Tensor, lender

    def source(self, value: Any) -> object:
        if type(value) is not torch.Tensor:
            if not isinstance(value, torch.Tensor):
                return super().source(value)
            if is_distributed(value) and place_of(value) is None:  # a scalar, such as a norm
                value = local_part(value)
        return tensor_source(value)

    def holders(self, value: Any) -> set[int]:
        return holders_of(value)

    def record(self, request: Request, value: Any) -> None:
        if type(value) is torch.Tensor or not is_distributed(value):
            super().record(request, value)
        else:
            self.record_all([(request, value)])

    def record_directly(self, requests: Sequence[Request], tensors: Sequence[Any]) -> bool:
        """Records all in one call of the core, or none and returns False."""
        recorder = None if self.attempt.shards_only else self.recorder
        if not (recorder and (views := lender.views(tensors))):
            return self.launch(requests, tensors)
        recorder.record_each(requests, views, self.skip)
        return True

    def record_all(self, offers: Iterable[Offer]) -> None:
        if (offers := list(offers)) and not self.record_directly(*zip(*offers, strict=True)):
            local = self.localised(offers)
            requests, tensors = [request for request, _ in local], [tensor for _, tensor in local]
            if not self.launch(requests, tensors):
                self.record_many(requests, tensors)

    def launch(
        self,
        requests: Sequence[Request],
        tensors: Sequence[Any],
        minus: list[Any] | None = None,
        scale: torch.Tensor | None = None,
    ) -> bool:
        """As `Launcher.record_each`, if the fused kernel is in use."""
        if not (self.recorder and (scheduler := self.scheduler)):
            return False
        if self.attempt.shards_only and any(map(self.attempt.leaves_out, requests)):
            return False
        try:
            return scheduler.launcher.record_each(list(requests), tensors, minus, scale)
        except Exception as error:
            for request in requests:
                self.skip(request.name, error)
            return True

    def record_unscaled(self, offers: list[Offer], scale: torch.Tensor) -> None:
        if not self.launch([r for r, _ in offers], [tensor for _, tensor in offers], None, scale):
            for batch in in_batches(offers):
                self.record_all(self.computed(batch, functools.partial(unscaled, scale)))

    def copy_on_device(self, offers: list[Offer]) -> list[tuple[Request, Any]] | None:
        """Copies all with the fused kernel, for `record_differences`, or none and returns None."""
        if not (offers and (scheduler := self.scheduler)):
            return None
        requests, tensors = [r for r, _ in offers], [tensor for _, tensor in offers]
        allocate = functools.partial(torch.empty, dtype=torch.uint8, device=tensors[0].device)
        try:
            views = scheduler.launcher.copy_each(requests, tensors, allocate)
        except Exception:  # the other way to copy will name the cause
            return None
        return None if views is None else list(zip(requests, views, strict=True))

    def copy_into(self, targets: list[torch.Tensor], tensors: list[torch.Tensor]) -> bool:
        """Copies all in one call of the core, or none and returns False."""
        if not (self.recorder and (views := lender.views(targets))):
            return False
        return self.recorder.copy_each(lender.views(tensors) or [], views)

    def record_differences(self, pairs: list[Difference]) -> None:
        """Records each tensor less an earlier copy of it, or of its local part."""
        if not isinstance(pairs[0][2], torch.Tensor):
            requests, tensors, minus = map(list, zip(*pairs, strict=True))
            if self.launch(requests, tensors, minus) or self.launch(
                requests, list(map(local_part, tensors)), minus
            ):
                return
            pairs = [(request, now, _as_tensor(then)) for request, now, then in pairs]
        if (recorder := self.recorder) and not self.attempt.shards_only:
            views = [(r, lender.view(now), lender.view(then)) for r, now, then in pairs]
            if not (left_over := set(recorder.record_differences(views, self.skip))):
                return
            pairs = [pair for pair in pairs if pair[0] in left_over]
        after = {request: local_part(now) for request, now, _ in pairs}
        for batch in in_batches((r, then) for r, _, then in pairs if self.has_memory(r, after[r])):
            subtract = functools.partial(torch._foreach_sub, [after[r] for r, _ in batch])
            self.record_all(self.computed(batch, subtract))

    def has_memory(self, request: Request, tensor: torch.Tensor) -> bool:
        try:
            require_memory(tensor)
        except Exception as error:
            self.skip(request.name, error)
            return False
        return True

    def computed(self, offers: list[Offer], compute: Compute) -> list[Offer]:
        """Applies an operation of the hook's own. If that fails, as for want of memory, the tensors
        are skipped."""
        if not lender.views([tensor for _, tensor in offers]):
            offers = [offer for offer in offers if self.has_memory(*offer)]
        if not offers:
            return []
        try:
            if is_capturing():
                raise GraphCapture
            with torch.no_grad():
                results = compute([tensor for _, tensor in offers])
        except Exception as error:
            for request, _ in offers:
                self.skip(request.name, error)
            return []
        return [(request, result) for (request, _), result in zip(offers, results, strict=True)]

    def localised(self, offers: Iterable[Offer]) -> list[Offer]:
        """Replaces each DTensor by its local part, with a request that says where that lies."""
        local = []
        for request, tensor in offers:
            if type(tensor) in PLAIN_TYPES or not is_distributed(tensor):
                local.append((request, tensor))
                continue
            try:
                place = place_of(tensor)
            except SMDebugTypeError as error:
                self.skip(request.name, error)
                continue
            local.append((_of_shard(request, place), local_part(tensor)))
        return local
