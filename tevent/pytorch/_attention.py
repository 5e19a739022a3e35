"""For `tevent.watch`: the size of the logits within `nn.MultiheadAttention`, from a sample."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tevent.adapter import Session
from tevent.pytorch._taps import in_backward_pass
from tevent.pytorch._tensors import is_ordinary

_POSITIONS, _FIRST_STEPS, _INTERVAL = 32, 8, 16


class AttentionLogits:
    """Takes the arguments of one inner layer's calls, and passes them on to `then`."""

    def __init__(
        self, session: Session, name: str, layer: Any, then: Callable[[Any, Any], None]
    ) -> None:
        self._session, self._name, self._then = session, name, then
        self._layer, self._heads = weakref.ref(layer), int(layer.num_heads)
        self._batch_axis, self._last_step = 0 if layer.batch_first else 1, -1

    def __call__(self, args: Any, kwargs: Any) -> None:
        self._then(args, kwargs)
        plan, clock = self._session.plan, self._session.clock
        step = clock.counters["TRAIN"]
        if not plan or step == self._last_step or (step >= _FIRST_STEPS and step % _INTERVAL):
            return
        trains = clock.step_mode == "TRAIN" and not (clock.is_aside or in_backward_pass())
        if trains and plan.wants("output") and type(args) is tuple:
            self._last_step = step
            given = kwargs | dict(zip(("query", "key"), args, strict=False))
            if (largest := self._largest(given.get("query"), given.get("key"))) is not None:
                self._session.record_state(f"attention_logit/{self._name}", largest, self._name)

    def _largest(self, query: Any, key: Any) -> float | torch.Tensor | None:
        own = getattr(self._layer(), "_parameters", {})  # an attribute may run a parametrization
        packed, bias = own.get("in_proj_weight"), own.get("in_proj_bias")
        apart = [own.get("q_proj_weight"), own.get("k_proj_weight")]
        needed: list[Any] = [query, key, *(apart if packed is None else [packed])]
        if not all(is_ordinary(t) and t.device == query.device and t.numel() for t in needed):
            return None
        with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
            weights = apart if packed is None else packed.detach().chunk(3)
            biases = [None, None] if bias is None else bias.detach().float().chunk(3)
            q, k = map(self._heads_of, (query, key), weights, biases)
            largest: torch.Tensor = (q @ k.mT).abs().max() / q.shape[-1] ** 0.5
        if not largest.is_cpu:
            return largest.nan_to_num().double()
        return largest.item() if largest.isfinite() else None

    def _heads_of(self, batch: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
        sample = batch.select(self._batch_axis, 0) if batch.ndim == 3 else batch
        projected = nn.functional.linear(sample[:_POSITIONS].float(), weight.float(), bias)
        return projected.view(len(projected), self._heads, -1).transpose(0, 1)
