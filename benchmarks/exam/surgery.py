"""Ways to look into a model and to change it, which healthy and faulty cases share."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import nn

from benchmarks.exam.script import Script

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)
ACTIVATIONS = (nn.ReLU, nn.GELU, nn.ELU, nn.SiLU, nn.Tanh, nn.Sigmoid)


def weights(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.ndim > 1]


@torch.no_grad()
def norm(parameters: Iterable[torch.Tensor]) -> float:
    return torch.cat([parameter.flatten() for parameter in parameters]).norm().item()


def wrap_head(s: Script, *before: nn.Module) -> list[str]:
    """Puts layers before the head, and returns their paths."""
    path = s.head
    s.model.set_submodule(path, nn.Sequential(*before, s.layer(path)))
    s.head = f"{path}.{len(before)}"
    return [f"{path}.{index}" for index in range(len(before))]


def deepen(s: Script, activation: type[nn.Module], gain: float, depth: int) -> list[str]:
    width, stack = s.layer(s.head).in_features, []
    for _ in range(depth):
        stack += [linear := nn.Linear(width, width), activation()]
        nn.init.orthogonal_(linear.weight, gain)
        nn.init.zeros_(linear.bias)
    return wrap_head(s, *stack)


def own_rate(s: Script, chosen: list[nn.Parameter], schedule: Callable[[int], float]) -> None:
    rest = [p for p in s.parameters() if all(p is not other for other in chosen)]
    s.groups = lambda: [{"params": rest}, {"params": chosen, "schedule": schedule}]


def with_activations(s: Script, paths: Iterable[str]) -> list[str]:
    """Adds the activation module that runs right after each, with any norm between the two."""
    order: list[tuple[str, nn.Module]] = []
    handles = [
        module.register_forward_pre_hook(lambda m, _, path=path: order.append((path, m)))
        for path, module in s.model.named_modules()
        if not list(module.children())
    ]
    s.true_validation_loss()
    for handle in handles:
        handle.remove()
    found = set(paths)
    for index in [index for index, (path, _) in enumerate(order) if path in found]:
        after = order[index + 1 : index + 3]
        if not (after and isinstance(after[0][1], NORMS)):
            after = after[:1]
        if after and isinstance(after[-1][1], ACTIVATIONS):
            found.update(path for path, _ in after)
    return sorted(found)
