"""A registered model, and the names of its parameters and layers."""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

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


def _layer_type(module: nn.Module) -> str:
    name = class_name(module)
    return name.removeprefix("Parametrized") if is_parametrized(module) else name


def _is_stand_in(member: object) -> bool:
    """Weight dropout and FSDP put a plain tensor in a parameter's place, anew for each call. One
    that can be trained is a parameter in all but its type."""
    return type(member) is torch.Tensor and not (
        member.requires_grad and member.is_leaf and not member._is_view()
    )


def in_functional_call() -> bool:
    """Whether `functional_call` has put other tensors in some model's places, for one call."""
    frame = sys._getframe().f_back
    while frame and frame.f_code.co_name != "_functional_call":
        frame = frame.f_back
    return frame is not None


class Root:
    """Where an earlier root has the same class name, this one's gets a number: `Net2`. Where one
    has a layer of the same name, this one's layers are prefixed: `Net2.fc1`.

    It holds the model's parts, but not the model, so it must be dropped when that has died.
    """

    def __init__(self, module: nn.Module, labels: set[str], layer_names: set[str]) -> None:
        """It adds its own names to those of the earlier roots."""
        self._module = weakref.ref(module)
        self.class_name = class_name(module)
        self.label = unused_label(self.class_name, labels)
        self._layer_prefix = ""
        self.parameters: dict[str, torch.Tensor] = {}
        self.survey()
        if not layer_names.isdisjoint(self.layers):
            self._layer_prefix = f"{self.label}."
            self.survey()
        labels.add(self.label)
        self.names_taken = set(self.layers)
        layer_names.update(self.names_taken)

    @property
    def module(self) -> nn.Module:
        module = self._module()
        return nn.Module() if module is None else module

    @property
    def layers(self) -> dict[str, nn.Module]:
        return {self.label: self.module, **self._inner_layers}

    def survey(self) -> None:
        modules = dict(self.module.named_modules())
        paths = {
            _plain(path): module
            for path, module in modules.items()
            if not any(name in module._modules for name in _WRAPPED)
        }
        self._inner_layers = {self._layer_prefix + p: module for p, module in paths.items() if p}
        self._types = {path: _layer_type(module) for path, module in paths.items()}
        originals = sharded_originals(modules.values())
        found = {
            f"{self.label}_{_plain(path)}": originals.get(id(parameter), parameter)
            for path, parameter in self.module.named_parameters()
        }
        self._registries: list[Any] = [
            registry
            for module in modules.values()
            for registry in (module._parameters, module._modules)
            if isinstance(registry, dict)
        ]
        self._buffer_owners = [
            (f"{self.label}_{_plain(f'{path}.').lstrip('.')}", weakref.ref(module))
            for path, module in modules.items()
        ]
        self._members = self._current_members()
        stand_ins = set(map(id, filter(_is_stand_in, self._members)))
        self.parameters = {
            name: self.parameters.get(name, tensor) if id(tensor) in stand_ins else tensor
            for name, tensor in found.items()
        }
        self.parameter_ids = set(map(id, self.parameters.values()))

    def drop(self) -> None:
        """Lets go of the model's parts."""
        self._module = weakref.ref(nn.Module())
        self.survey()

    def places(self) -> dict[str, tuple[str, str]]:
        """The layer and its type, for the name of each layer, parameter and buffer."""

        def place(path: str) -> tuple[str, str]:
            path = f".{path}.".partition(".parametrizations.")[0].strip(".")
            return (self._layer_prefix + path).rstrip("."), self._types.get(path, "Module")

        places = {self._layer_prefix + p if p else self.label: place(p) for p in self._types}
        for name in (*self.parameters, *self.buffers()):
            places[name] = place(name[len(self.label) + 1 :].rpartition(".")[0])
        return places

    def parts(self) -> Iterator[nn.Module]:
        """The outermost layers that can be called and have parameters."""
        waiting = list(self.module.children())
        while waiting:
            if not is_callable(layer := waiting.pop()):
                waiting += layer.children()
            elif next(layer.parameters(), None) is not None:
                yield layer

    def buffers(self) -> dict[str, torch.Tensor]:
        """Not part of the survey, since a module may assign a new buffer at every call."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for prefix, owner in self._buffer_owners:
            for name, buffer in getattr(owner(), "_buffers", {}).items():
                if not (buffer is None or is_lazy(buffer)):
                    found.setdefault(id(buffer), (prefix + name, buffer))
        return dict(found.values())

    def _current_members(self) -> list[object]:
        """With their keys, since pruning keeps a parameter and changes its name."""
        values = map(dict.values, self._registries)
        return [*itertools.chain(*self._registries), *itertools.chain.from_iterable(values)]

    def has_changed(self) -> bool:
        """Whether a parameter or layer was added, removed or replaced. Cheaper than a survey."""
        members = self._current_members()
        if len(members) == len(self._members) and all(map(operator.is_, members, self._members)):
            return False
        if any(map(_is_stand_in, members)):
            now, known = set(map(id, members)), set(map(id, self._members))
            has_lost = any(isinstance(m, nn.Module) for m in self._members if id(m) not in now)
            new = (
                member for member in members if not (id(member) in known or _is_stand_in(member))
            )
            if not (has_lost or any(isinstance(m, nn.Module | torch.Tensor) for m in new)):
                return False
        return not in_functional_call()


def is_callable(module: nn.Module) -> bool:
    return getattr(type(module), "forward", None) is not nn.Module.forward
