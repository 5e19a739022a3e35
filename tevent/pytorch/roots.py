"""A registered model, and the names of its parameters and layers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn


def unwrapped(module: nn.Module) -> nn.Module:
    """Wrappers for compiling and for data parallelism leave no mark on names."""
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif (inner := dict(module._modules.items()).get("_orig_mod")) is not None:
            module = inner
        else:
            return module


def class_name(module: nn.Module) -> str:
    """A lazy module has the name of the class that it becomes."""
    final_class = getattr(module, "cls_to_become", None)
    return str(final_class.__name__ if final_class else module._get_name())  # type: ignore[no-untyped-call]


def _plain(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


class Root:
    """Where an earlier root has the same class name, this one's gets a number: `Net2`. Where one
    has a layer of the same name, this one's layers are prefixed: `Net2.fc1`."""

    label: str
    layers: dict[str, nn.Module]

    def __init__(self, module: nn.Module, earlier: Sequence[Root]) -> None:
        self.module = module
        taken = {root.label for root in earlier}
        name = class_name(module)
        numbered = (f"{name}{number}" for number in itertools.count(2))
        self.label = next(n for n in itertools.chain([name], numbered) if n not in taken)
        self._layer_prefix = ""
        self.survey()
        if any(root.layers.keys() & self.layers.keys() for root in earlier):
            self._layer_prefix = f"{self.label}."
            self.survey()

    def survey(self) -> None:
        modules = dict(self.module.named_modules())
        self.layers = {
            self._layer_prefix + _plain(path) if path else self.label: module
            for path, module in modules.items()
            if "_orig_mod" not in module._modules
        }
        self.parameters = {
            f"{self.label}_{_plain(path)}": parameter
            for path, parameter in self.module.named_parameters()
        }
        self._registries: list[Any] = [
            registry
            for module in modules.values()
            for registry in (module._parameters, module._modules)
            if isinstance(registry, dict)
        ]
        self._members = self._current_members()  # held, so that their ids cannot be reused
        self._member_ids = list(map(id, self._members))

    def _current_members(self) -> list[object]:
        return list(itertools.chain.from_iterable(map(dict.values, self._registries)))

    def has_changed(self) -> bool:
        """Whether a parameter or layer was added, removed or replaced. Cheaper than a survey."""
        return list(map(id, self._current_members())) != self._member_ids
