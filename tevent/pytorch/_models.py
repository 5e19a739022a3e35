"""Keeps the registered models, and follows their changes."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tevent.adapter import Listener, Plan, Request, Session
from tevent.pytorch._compiling import guard_module_hooks, stop_guarding_module_hooks
from tevent.pytorch._names import Root, checked_module, class_name, unwrapped
from tevent.pytorch._taps import remove_strays
from tevent.pytorch._threads import gomp_parallel


class DueParameters:
    """What one plan wants of the registered models' parameters."""

    def __init__(self, plan: Plan, roots: list[Root]) -> None:
        self.requests: list[Request] = []
        self.parameters: list[torch.Tensor] = []
        self.gradients: dict[int, list[Request]] = {}
        """By the id of the parameter."""
        self.differentiated: list[torch.Tensor] = []
        self.names: dict[int, str] = {}
        """Of all parameters, by id."""
        for root in roots:
            for name, parameter in root.parameters.items():
                self.names.setdefault(id(parameter), name)
                if request := plan.request(name, "parameter"):
                    self.requests.append(request)
                    self.parameters.append(parameter)
                if request := plan.request(f"gradient/{name}", "gradient"):
                    self.gradients.setdefault(id(parameter), []).append(request)
                    self.differentiated.append(parameter)
        names = self.names
        self.update_of: Callable[[int], Request | None] = functools.cache(
            lambda key: plan.request(f"update/{names[key]}", "update") if key in names else None
        )
        """By the id of the parameter. Asking marks the collection as filled."""


class Models(Listener):
    """The other listeners read `roots` and `losses`, so this one is attached first."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.roots: list[Root] = []
        self.losses: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """By id. A loss may hold the model."""
        self.replicated: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self.version = object()
        """Replaced whenever a parameter may have been added, removed or replaced."""
        self.on_forget: list[Callable[[], None]] = []
        """Called when a model has died, to let go of its parameters."""
        self.before_forget: Callable[[Root], None] | None = None
        self._labels: set[str] = set()
        self._layer_names: set[str] = set()
        self._names_by_id: tuple[object, dict[int, list[str]]] = None, {}
        self.containers: list[nn.Module] = []
        """Models that only group others, and so may have been made just to be watched."""
        self._finalizers: list[weakref.finalize[Any, Any]] = []

    def add(self, module: nn.Module) -> tuple[Root, nn.Module]:
        """Returns the model, and the module to tap for its calls."""
        inner = unwrapped(module)
        root = Root(inner, self._labels, self._layer_names)
        self.roots = [*self.roots, root]
        self._session.models.append(inner)
        forget = weakref.finalize(inner, self._forget, root, threading.get_ident())
        forget.atexit = False
        self._finalizers.append(forget)
        # Other wrappers are tapped themselves: DataParallel calls its module once for each device,
        # and a compiled wrapper traces it.
        if isinstance(module, DistributedDataParallel):
            self.replicated.add(module)
            return root, module.module  # which scripts call directly to evaluate
        return root, module

    def remove(self, root: Root) -> None:
        """Forgets a model as if it had died, and frees its names for the next one."""
        self._session.models.remove(root.module)
        self._labels.discard(root.label)
        self._layer_names.difference_update(root.names_taken)
        self._forget(root, threading.get_ident())

    def _forget(self, root: Root, thread: int) -> None:
        """The collector may call this from any thread, amid any loop, so it replaces and does not
        edit what others may be reading."""
        if self.before_forget and thread == threading.get_ident():
            self._session.guarded(self.before_forget)(root)
        self.roots = [other for other in self.roots if other is not root]
        self.version = object()
        root.drop()
        self._session.planner.forget_plans()
        if plan := self._session.step_plan:
            plan.forget()
        for let_go in self.on_forget:
            let_go()

    def changed(self) -> None:
        self.version = object()
        layers = self._session.planner.layers
        layers.update((class_name(loss), (None, class_name(loss))) for loss in self.losses.values())
        for root in self.roots:
            layers.update(root.places())
        self._session.replan()

    def resurvey(self, roots: Iterable[Root]) -> bool:
        """Returns whether any of these models has changed."""
        changed = [root for root in roots if root.has_changed()]
        for root in changed:
            root.survey()
            for layer in root.layers.values():
                remove_strays(layer)
        if changed:
            self.changed()
        return bool(changed)

    def due(self, plan: Plan) -> DueParameters:
        return plan.derived(self.version, lambda: DueParameters(plan, self.roots))

    def parameter_ids(self) -> set[int]:
        return set().union(*(root.parameter_ids for root in self.roots))

    def keys_holding(self, parameters: Iterable[torch.Tensor]) -> frozenset[Hashable]:
        """What the clock knows the models and the parts by that hold any of these."""
        trained = {id(parameter) for parameter in parameters if parameter.requires_grad}
        keys: set[Hashable] = {root for root in self.roots if trained & root.parameter_ids}
        parts = (part for root in self.roots for part in root.parts())
        keys.update(id(p) for p in parts if not trained.isdisjoint(map(id, p.parameters())))
        return frozenset(keys)

    def named_layers(self) -> list[tuple[str, nn.Module]]:
        layers = [entry for root in self.roots for entry in root.layers.items()]
        return layers + [(class_name(loss), loss) for loss in self.losses.values()]

    def layer_names(self, layer: Any) -> list[str]:
        layer = unwrapped(checked_module(layer))
        if self._names_by_id[0] is not self.version:  # one replan may ask about thousands of layers
            self._names_by_id = self.version, {}
            for name, module in self.named_layers():
                self._names_by_id[1].setdefault(id(module), []).append(name)
        return self._names_by_id[1].get(id(layer), [])

    def replanned(self) -> None:
        self._names_by_id = None, {}
        if self.roots:
            guard_module_hooks(self)

    def step_began(self, plan: Plan) -> None:
        self.resurvey(self.roots)
        if recorder := self._session.sink.recorder:
            recorder.use_threads(gomp_parallel(), torch.get_num_threads())

    def step_widened(self, earlier: Plan, plan: Plan) -> None:
        self.step_began(plan)

    def detach(self) -> None:
        for root in self.roots:
            for layer in root.module.modules():
                remove_strays(layer)
            root.drop()
        for forget in self._finalizers:
            forget.detach()
        stop_guarding_module_hooks(self)
        for held in self.roots, self.losses, self.replicated, self.containers:
            held.clear()
