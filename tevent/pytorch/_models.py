"""Keeps the registered models, and reports their calls to the clock."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn.parallel import DistributedDataParallel

from tevent.adapter import Listener, Plan, Request, Session, leaves_of_type
from tevent.pytorch._compiling import FromGraph, guard_module_hooks, stop_guarding_module_hooks
from tevent.pytorch._names import Root, checked_module, class_name, unwrapped
from tevent.pytorch._taps import Taps, in_backward_pass, remove_strays
from tevent.pytorch._tensors import is_plain
from tevent.pytorch._threads import gomp_parallel

UNSEEN_CALLS = (
    "Hooks miss a direct call of forward(), and a graph that was compiled before the model was "
    "registered: call torch.compiler.reset() after registering"
)


_HAS_EXCHANGE_API = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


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
        self._plain_at: tuple[list[int], list[int]] | None = None
        for root in roots:
            for name, parameter in root.parameters.items():
                self.names.setdefault(id(parameter), name)
                if request := plan.request(name, "parameter"):
                    self.requests.append(request)
                    self.parameters.append(parameter)
                if request := plan.request(f"gradient/{name}", "gradient"):
                    self.gradients.setdefault(id(parameter), []).append(request)
                    self.differentiated.append(parameter)

    def can_be_read_directly(self) -> bool:
        """Whether the core may take the parameters as they are. Checking each costs more than
        reducing a small one, so that is repeated only when one of them has moved in memory,
        or its storage has been resized."""
        if self._plain_at is None or self._places() != self._plain_at:
            plain = _HAS_EXCHANGE_API and all(map(is_plain, self.parameters))
            self._plain_at = self._places() if plain else None
        return self._plain_at is not None

    def _places(self) -> tuple[list[int], list[int]] | None:
        try:
            storages = map(torch.Tensor.untyped_storage, self.parameters)
            sizes = list(map(torch.UntypedStorage.nbytes, storages))
            return list(map(torch.Tensor.data_ptr, self.parameters)), sizes
        except RuntimeError:
            return None


class Models(Listener):
    """The other listeners read `roots` and `losses`, so this one is attached first."""

    def __init__(self, session: Session) -> None:
        self._session, self._clock = session, session.clock
        self.roots: list[Root] = []
        self.losses: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """By id. A loss may hold the model."""
        self.taps: dict[Root, Taps] = {}
        self.replicated: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self.version = object()
        """Replaced whenever a parameter may have been added, removed or replaced."""
        self.on_forget: list[Callable[[], None]] = []
        """Called when a model has died, to let go of its parameters."""
        self.before_forget: Callable[[Root], None] | None = None
        self._loss_taps: dict[int, Taps] = {}
        self._part_taps: dict[Root, list[Taps]] = {}
        """For the models that are not called themselves, or have not been trained so far."""
        self._keeps_parts = False
        self._running: Hashable = None
        """The key of the model, or the part, that has been called and has not returned."""
        self._announced: dict[Root, tuple[int, int]] = {}
        """The step and the pass in which each model's parts were last called."""
        self._may_teach: set[Root] = set()
        """The untrained models that have run once since the last pass or validation loss."""
        self._losses_without_call: set[str] | None = None
        """The losses that have run since a backward pass, until a model is called."""
        self._labels: set[str] = set()
        self._layer_names: set[str] = set()
        self._finalizers: list[weakref.finalize[Any, Any]] = []

    def add(self, module: nn.Module) -> tuple[Root, nn.Module]:
        """Returns the model, and the module to tap for its calls."""
        inner = unwrapped(module)
        root = Root(inner, self._labels, self._layer_names)
        self.roots = [*self.roots, root]
        self._session.models.append(inner)
        self._clock.is_training, self._clock.sees_updates = self._is_training, True
        forget = weakref.finalize(inner, self._forget, root, threading.get_ident())
        forget.atexit = False
        self._finalizers.append(forget)
        # Other wrappers are tapped themselves: DataParallel calls its module once for each device,
        # and a compiled wrapper traces it.
        if isinstance(module, DistributedDataParallel):
            self.replicated.add(module)
            return root, module.module  # which scripts call directly to evaluate
        return root, module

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

    def tap(self, root: Root, called: nn.Module) -> None:
        before = functools.partial(self._called, root)
        taps = self.taps[root] = Taps(self._session, called, before, self._returned, first=True)
        taps.compile_as("call", "nothing")
        if taps.attached:
            self._tap_parts_of(root)
        else:
            self._session.warn_once(
                "unseen calls",
                f"{root.label!r} is TorchScript, so its calls are not seen, and a backward pass "
                "begins each step unless begin_step() is used",
            )

    def tap_parts(self) -> None:
        """From now on the calls of the models' parts count too, since the script makes such."""
        if not self._keeps_parts:
            self._keeps_parts = True
            for root in self.roots:
                self._tap_parts_of(root)

    def _tap_parts_of(self, root: Root) -> None:
        self._untap_parts(root)
        self._part_taps[root] = []
        for part in root.parts():
            called = functools.partial(self._part_called, root, id(part))
            returned = functools.partial(self._part_returned, id(part))
            self._part_taps[root].append(taps := Taps(self._session, part, called, returned, True))
            taps.compile_as("nothing", "nothing")

    def _untap_parts(self, root: Root) -> None:
        for taps in self._part_taps.pop(root, ()):
            taps.remove()

    def tap_own_loss(self, model: nn.Module) -> None:
        if (known := self._loss_taps.get(id(model))) is None or known.module() is not model:
            taps = Taps(self._session, model, lambda *_: None, self._loss_returned)
            taps.compile_as("nothing", "tensors")
            self._loss_taps[id(model)] = taps

    # What the models consist of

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
            if root in self._part_taps:
                self._tap_parts_of(root)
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

    @property
    def has_several_parts(self) -> bool:
        """Whether more than one module's calls may share a step."""
        return len(self.roots) > 1 or self._clock.calls_parts

    def named_layers(self) -> list[tuple[str, nn.Module]]:
        layers = [entry for root in self.roots for entry in root.layers.items()]
        return layers + [(class_name(loss), loss) for loss in self.losses.values()]

    def layer_names(self, layer: Any) -> list[str]:
        layer = unwrapped(checked_module(layer))
        return [name for name, module in self.named_layers() if module is layer]

    def replanned(self) -> None:
        if self.roots:
            guard_module_hooks(self)

    def step_began(self, plan: Plan) -> None:
        self.resurvey(self.roots)
        if recorder := self._session.sink.recorder:
            recorder.use_threads(gomp_parallel(), torch.get_num_threads())

    # Training or evaluation

    def note_trained(self, parameters: list[torch.Tensor]) -> None:
        """A backward pass has reached these."""
        self._losses_without_call = set()
        while self._may_teach:
            self._may_teach.pop().teaches = True
        for root in self.roots:
            if not root.parameter_ids.isdisjoint(map(id, parameters)):
                root.is_trained, root.trains_in_eval = True, not root.module.training

    def _is_training(self) -> bool:
        """Whether the trained models are as in training. Before any is known, whether any is."""
        if trained := [root for root in self.roots if root.is_trained]:
            return all(root.module.training or root.trains_in_eval for root in trained)
        return any(root.module.training for root in self.roots)

    def _evaluates(self, root: Root, called: nn.Module | None) -> bool:
        if torch.is_grad_enabled() or (root.module if called is None else called).training:
            return False
        if called is not None:  # a frozen part stays in eval() while the rest is trained
            return not any(part.training for part in root.parts())
        if root.is_trained or not self._is_training():
            return True
        # One that no training step has called is an average of the weights, being validated.
        evaluates = not root.teaches and any(other.is_trained for other in self.roots)
        if evaluates and self._clock.step_mode == "EVAL":
            self._may_teach.discard(root)
        else:
            self._may_teach.add(root)
        return evaluates

    def loss_without_gradients(self, name: str, arguments: Any) -> None:
        """If no registered model has computed its arguments, some other model is being validated,
        such as an average of the weights. Each batch of that is a step."""
        self._may_teach.clear()
        clock, seen = self._clock, self._losses_without_call
        if seen is None or clock.named_mode is not None or clock.awaits_pass:
            return
        if any(tensor.requires_grad for tensor in leaves_of_type(arguments, torch.Tensor)):
            return
        if clock.step_mode == "TRAIN" or (name in seen and not clock.explicit):
            seen.clear()
            clock.model_called(False, None, evaluates=True)
        seen.add(name)

    # Calls

    def _called(self, root: Root, args: Any, kwargs: Any) -> None:
        if in_backward_pass():
            return
        self._running, self._losses_without_call = root, None
        # A compiled graph would be compiled again without those hooks.
        keeps_parts = self._keeps_parts or self._clock.calls_parts or type(args) is FromGraph
        if root in self._part_taps and torch.is_grad_enabled() and not keeps_parts:
            self._untap_parts(root)
        self._clock.model_called(torch.is_grad_enabled(), root, self._evaluates(root, None))
        self._announce(root)

    def _announce(self, root: Root) -> None:
        session = self._session
        if session.plan and (wrapper := DistributedDataParallel._get_active_ddp_module()):  # type: ignore[no-untyped-call]
            self.replicated.add(wrapper)  # the script may have registered the bare model
        session.tell("model_called", root.module)

    def _returned(self, args: Any, output: Any) -> None:
        self._running = None
        if self._session.plan:
            self._session.tell("model_returned")

    def _part_called(self, root: Root, key: int, args: Any, kwargs: Any) -> None:
        if self._running not in (None, key) or in_backward_pass() or is_fx_symbolic_tracing():
            return
        self._running, self._losses_without_call, clock = key, None, self._clock
        part = next(m for taps in self._part_taps[root] if id(m := taps.module()) == key)
        clock.calls_parts = True
        clock.model_called(torch.is_grad_enabled(), key, self._evaluates(root, part))
        if self._announced.get(root) != (now := (clock.step, clock.passes)):
            self._announced[root] = now
            self._announce(root)

    def _part_returned(self, key: int, args: Any, output: Any) -> None:
        if self._running == key:
            self._returned(args, output)

    def layer_runs_in_training_step(self) -> None:
        """For a layer or a loss without gradients: sees to an evaluation that calls no model."""
        clock = self._clock
        is_inferred = clock.named_mode is None and not (clock.is_aside or clock.awaits_pass)
        if is_inferred and self._running is None and not self._is_training():
            self.tap_parts()
            clock.model_called(False, None, evaluates=True)

    def _loss_returned(self, args: Any, output: Any) -> None:
        session = self._session
        if session.clock.in_step and not in_backward_pass():
            first = leaves_of_type(output, torch.Tensor)[:1]
            if first and first[0].ndim == 0:
                session.record_result("loss", first[0])

    def detach(self) -> None:
        for root in list(self._part_taps):
            self._untap_parts(root)
        for taps in (*self.taps.values(), *self._loss_taps.values()):
            taps.remove()
        for root in self.roots:
            for layer in root.module.modules():
                remove_strays(layer)
        for forget in self._finalizers:
            forget.detach()
        stop_guarding_module_hooks(self)
        for root in self.roots:
            root.drop()
        for held in self.roots, self.losses, self.taps, self.replicated, self._loss_taps:
            held.clear()
