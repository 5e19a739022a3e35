"""Remembers how each model was last called, in case that step turns out to be non-finite."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tevent.adapter import Listener, NonfiniteCapture, Session, leaves_of_type
from tevent.pytorch import _batches
from tevent.pytorch._generators import GeneratorStates
from tevent.pytorch._memory import copy_of
from tevent.pytorch._names import Root
from tevent.pytorch._passes import fingerprint
from tevent.pytorch._taps import Taps, in_backward_pass
from tevent.pytorch._tensors import is_capturing, is_plain

# A device's rows come late. Each step that waits for them holds a copy of the parameters.
MOST_STEPS_HELD = 3
# Batch norm updates its buffers without a trace, so small ones are copied at every call.
_ALWAYS_COPIED = 1 << 16

_version = operator.attrgetter("_version")
_training = operator.attrgetter("training")


def reports_late(device: torch.device) -> bool:
    return device.type != "cpu"


def device_of(module: nn.Module) -> torch.device:
    return next((parameter.device for parameter in module.parameters()), torch.device("cpu"))


def is_compiled(module: nn.Module) -> bool:
    return any("_orig_mod" in m._modules or m._compiled_call_impl for m in module.modules())


def _versions(tensors: Any) -> list[int] | None:
    try:
        return list(map(_version, tensors))
    except RuntimeError:  # made in inference mode
        return None


def _sample(parameter: torch.Tensor | None) -> object:
    return None if parameter is None else fingerprint(parameter)


class _Model:
    """The layout of one registered model, surveyed again only when that has changed."""

    def __init__(self, root: Root, called: nn.Module) -> None:
        self.root, self.called = root, weakref.ref(called)
        self._surveyed: object = None
        self._copies: dict[str, tuple[torch.Tensor, object, torch.Tensor]] = {}

    def survey(self) -> None:
        if self._surveyed is not self.root.parameters:
            self._surveyed = self.root.parameters
            modules, self.parameters = named_parts(self.root.module)
            self.modules = weakref.WeakValueDictionary(modules)
            trained = (p for p in self.parameters.values() if p.requires_grad and not is_lazy(p))
            self.smallest = min(filter(is_plain, trained), key=torch.numel, default=None)

    def copy_buffers(self) -> dict[str, torch.Tensor]:
        for path, buffer in named_buffers(self.modules).items():
            version = buffer.numel() > _ALWAYS_COPIED and _versions([buffer])
            known = self._copies.get(path)
            if not (version and known and known[0] is buffer and known[1] == version):
                self._copies[path] = buffer, version, copy_of(buffer)
        return {path: copy for path, (_, _, copy) in self._copies.items()}


def _plain(path: str) -> str:
    return path.replace("_orig_mod.", "")


def named_parts(module: nn.Module) -> tuple[dict[str, nn.Module], dict[str, torch.Tensor]]:
    """Its modules and its parameters, by paths on which compiling leaves no mark."""
    modules = {_plain(f"{path}.").lstrip("."): layer for path, layer in module.named_modules()}
    return modules, {_plain(path): parameter for path, parameter in module.named_parameters()}


def named_buffers(modules: Mapping[str, nn.Module]) -> dict[str, torch.Tensor]:
    return {
        prefix + name: buffer
        for prefix, module in modules.items()
        for name, buffer in module._buffers.items()
        if buffer is not None and not is_lazy(buffer)
    }


class _Call:
    """All that decides the result of one forward pass, as it begins."""

    def __init__(self, model: _Model, args: Any, kwargs: Any) -> None:
        model.survey()
        device = device_of(model.root.module)
        self.modules, self.parameters = model.modules, model.parameters
        self.called, self.smallest = model.called, model.smallest
        if reports_late(device):
            self.smallest = None
            self.parameters = {path: copy_of(p) for path, p in self.parameters.items()}
        self.versions = _versions(self.parameters.values())
        self.sample = _sample(self.smallest)
        self.training = list(map(_training, self.modules.values()))
        self.buffers = model.copy_buffers()
        self.inputs: list[Any] = []
        self.arguments = _batches.encode([args, kwargs], self.inputs)
        self.generators = GeneratorStates(device)
        self.grad = torch.is_grad_enabled()
        autocasts = device.type != "meta" and torch.is_autocast_enabled(device.type)
        self.autocast = torch.get_autocast_dtype(device.type) if autocasts else None

    def keep(self, capture: NonfiniteCapture, label: str) -> None:
        groups = {
            "input": dict(enumerate(self.inputs)),
            "parameter": {path: p for path, p in self.parameters.items() if not is_lazy(p)},
            "buffer": self.buffers,
            "generator": self.generators.arrays(),
        }
        for group, tensors in groups.items():
            for name, tensor in tensors.items():  # type: ignore[attr-defined]
                capture.keep(f"{label}/{group}/{name}", tensor)
        description = {
            "arguments": self.arguments,
            "parameters": list(self.parameters),
            "buffers": list(self.buffers),
            "generators": list(groups["generator"]),  # type: ignore[call-overload]
            "training": dict(zip(self.modules, self.training, strict=True)),
            "grad": self.grad,
            "compiled": (called := self.called()) is not None and is_compiled(called),
            "autocast": self.autocast and str(self.autocast).removeprefix("torch."),
            "updated_since": _versions(self.parameters.values()) != self.versions
            or _sample(self.smallest) != self.sample,
        }
        capture.keep(f"{label}/call", description)


class _Targets:
    """The arguments of a loss that no model computed."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        tensors = enumerate(leaves_of_type((args, kwargs), torch.Tensor))
        self._targets = {k: copy_of(tensor) for k, tensor in tensors if not tensor.requires_grad}

    def keep(self, capture: NonfiniteCapture, label: str) -> None:
        for index, tensor in self._targets.items():
            capture.keep(f"{label}/input/{index}", tensor)


class Snapshots(Listener):
    def __init__(self, session: Session, capture: NonfiniteCapture) -> None:
        self._session, self._capture = session, capture
        capture.keep_step = self._keep_step
        self._taps: list[Taps] = []
        self._calls: dict[int, dict[str, _Call | _Targets]] = {}
        self._kept: set[str] = set()

    def watch(self, root: Root, called: nn.Module) -> None:
        remember = functools.partial(_Call, _Model(root, called))
        self._tap(called, root.label, remember, functools.partial(self._returned, root.label))

    def watch_loss(self, name: str, loss: nn.Module) -> None:
        """The hook examines a loss's result anyway."""
        self._tap(loss, name, _Targets, lambda args, output: None)

    def _tap(self, module: nn.Module, label: str, remember: Any, returned: Any) -> None:
        called = functools.partial(self._called, label, remember)
        self._taps.append(Taps(self._session, module, called, returned, first=True))

    def forget_calls(self) -> None:
        """A model has died."""
        self._calls, self._taps = {}, [taps for taps in self._taps if taps.module() is not None]

    def detach(self) -> None:
        while self._taps:
            self._taps.pop().remove()
        self._calls.clear()

    def _open_step(self) -> int | None:
        """None where there is nothing to do, as in a checkpoint's recomputation."""
        capture = self._capture
        if capture.captured_step in (None, capture.step):
            return None if in_backward_pass() or is_capturing() else capture.step
        return None

    def _called(self, label: str, remember: Any, args: Any, kwargs: Any) -> None:
        if (step := self._open_step()) is None:
            return
        capture = self._capture
        if capture.captured_step is None:
            self._kept.clear()
        elif label in self._kept:
            return
        oldest = max(capture.settled_step, step - MOST_STEPS_HELD) + 1
        self._calls = {held: calls for held, calls in self._calls.items() if oldest <= held <= step}
        with capture.failures_reported(label):
            call = self._calls.setdefault(step, {})[label] = remember(args, kwargs)
            capture.scales_loss |= getattr(call, "autocast", None) is torch.float16
            if capture.captured_step is not None:  # the fault was seen earlier in this step
                self._keep_step(step)

    def _returned(self, label: str, args: Any, output: Any) -> None:
        """Results are looked at even at a step that saves nothing, and before any update."""
        if self._open_step() is None or self._capture.captured_step is not None:
            return
        for index, tensor in enumerate(leaves_of_type(output, torch.Tensor)):
            if tensor.is_floating_point() and (is_plain(tensor) or reports_late(tensor.device)):
                self._capture.examine(f"{label}_output_{index}", tensor)

    def _keep_step(self, step: int) -> None:
        for label, call in self._calls.get(step, {}).items():
            self._kept.add(label)
            call.keep(self._capture, label)
        self._calls.clear()
