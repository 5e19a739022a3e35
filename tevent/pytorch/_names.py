"""A registered model, and the names of its parameters and layers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tevent.adapter import unused_label
from tevent.exceptions import SMDebugTypeError
from tevent.pytorch._shards import sharded_originals

# The attributes under which torch.compile and checkpoint_wrapper hold the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def checked_module(module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise SMDebugTypeError(
            f"expected a torch.nn.Module, not {module!r}; "
            "record_tensor_value() records a functional loss"
        )
    return module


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
    """A lazy module has the name of the class that it becomes, and a sharded one its old name."""
    if hasattr(type(module), "_get_fsdp_state"):
        return type(module).__name__.removeprefix("FSDP")
    final_class = getattr(module, "cls_to_become", None)
    return str(final_class.__name__ if final_class else module._get_name())  # type: ignore[no-untyped-call]


def _plain(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPED)


class Root:
    """Where an earlier root has the same class name, this one's gets a number: `Net2`. Where one
    has a layer of the same name, this one's layers are prefixed: `Net2.fc1`."""

    label: str
    layers: dict[str, nn.Module]

    def __init__(self, module: nn.Module, earlier: Sequence[Root]) -> None:
        self.module = module
        self.label = unused_label(class_name(module), {root.label for root in earlier})
        self._layer_prefix = ""
        self.survey()
        if any(root.layers.keys() & self.layers.keys() for root in earlier):
            self._layer_prefix = f"{self.label}."
            self.survey()

    def survey(self) -> None:
        modules = dict(self.module.named_modules())
        self.layers = {
            self._layer_prefix + _plain(path) if _plain(path) else self.label: module
            for path, module in modules.items()
            if not any(name in module._modules for name in _WRAPPED)
        }
        originals = sharded_originals(modules.values())
        self.parameters = {
            f"{self.label}_{_plain(path)}": originals.get(id(parameter), parameter)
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

    def buffers(self) -> dict[str, torch.Tensor]:
        """Not part of the survey, since a module may assign a new buffer at every call."""
        return {
            f"{self.label}_{_plain(path)}": buffer
            for path, buffer in self.module.named_buffers()
            if not is_lazy(buffer)
        }

    def _current_members(self) -> list[object]:
        return list(itertools.chain.from_iterable(map(dict.values, self._registries)))

    def has_changed(self) -> bool:
        """Whether a parameter or layer was added, removed or replaced. Cheaper than a survey."""
        members = self._current_members()
        if list(map(id, members)) == self._member_ids:
            return False
        # functional_call puts plain tensors in the parameters' places, for the length of a call.
        return torch.Tensor not in map(type, members)
