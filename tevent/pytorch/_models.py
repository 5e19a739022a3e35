"""Keeps the registered models, and reports their calls to the clock."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tevent.adapter import Listener, Plan, Request, Session, leaves_of_type
from tevent.pytorch._compiling import guard_module_hooks, stop_guarding_module_hooks
from tevent.pytorch._names import Root, checked_module, class_name, unwrapped
from tevent.pytorch._taps import Taps, in_backward_pass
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
        self._session = session
        self.roots: list[Root] = []
        self.losses: list[nn.Module] = []
        self.taps: dict[Root, Taps] = {}
        self.replicated: set[DistributedDataParallel] = set()
        self.version = object()
        """Replaced whenever a parameter may have been added, removed or replaced."""
        self.resurveys = 0
        """How often a model has been found to have changed."""
        self._loss_taps: dict[int, Taps] = {}

    def add(self, module: nn.Module) -> tuple[Root, nn.Module]:
        """Returns the model, and the module to tap for its calls."""
        root = Root(unwrapped(module), self.roots)
        self.roots.append(root)
        self._session.models.append(root.module)
        # Other wrappers are tapped themselves: DataParallel calls its module once for each device,
        # and a compiled wrapper traces it.
        if isinstance(module, DistributedDataParallel):
            self.replicated.add(module)
            return root, module.module  # which scripts call directly to evaluate
        return root, module

    def tap(self, root: Root, called: nn.Module) -> None:
        taps = Taps(called, functools.partial(self._called, root), self._returned, first=True)
        taps.compile_as("call", "nothing")
        self.taps[root] = taps
        if not taps.attached:
            self._session.warn_once(
                "unseen calls",
                f"{root.label!r} is TorchScript, so its calls are not seen, and a backward pass "
                "begins each step unless begin_step() is used",
            )

    def tap_own_loss(self, model: nn.Module) -> None:
        if id(model) not in self._loss_taps:
            taps = self._loss_taps[id(model)] = Taps(model, lambda *_: None, self._loss_returned)
            taps.compile_as("nothing", "tensors")

    def changed(self) -> None:
        self.version = object()
        self._session.replan()

    def due(self, plan: Plan) -> DueParameters:
        return plan.derived(self.version, lambda: DueParameters(plan, self.roots))

    def named_layers(self) -> list[tuple[str, nn.Module]]:
        layers = [entry for root in self.roots for entry in root.layers.items()]
        return layers + [(class_name(loss), loss) for loss in self.losses]

    def layer_names(self, layer: Any) -> list[str]:
        layer = unwrapped(checked_module(layer))
        return [name for name, module in self.named_layers() if module is layer]

    def replanned(self) -> None:
        if self.roots:
            guard_module_hooks(self)

    def step_began(self, plan: Plan) -> None:
        if changed := [root for root in self.roots if root.has_changed()]:
            for root in changed:
                root.survey()
            self.resurveys += 1
            self.changed()
        if recorder := self._session.sink.recorder:
            recorder.use_threads(gomp_parallel(), torch.get_num_threads())

    def _called(self, root: Root, args: Any, kwargs: Any) -> None:
        if in_backward_pass():
            return
        session = self._session
        session.clock.model_called(torch.is_grad_enabled())
        if session.plan and (wrapper := DistributedDataParallel._get_active_ddp_module()):  # type: ignore[no-untyped-call]
            self.replicated.add(wrapper)  # the script may have registered the bare model
        session.tell("model_called", root.module)

    def _returned(self, args: Any, output: Any) -> None:
        if self._session.plan:
            self._session.tell("model_returned")

    def _loss_returned(self, args: Any, output: Any) -> None:
        session = self._session
        if session.clock.in_step and not in_backward_pass():
            first = leaves_of_type(output, torch.Tensor)[:1]
            if first and first[0].ndim == 0:
                session.record_result("loss", first[0])

    def detach(self) -> None:
        for taps in (*self.taps.values(), *self._loss_taps.values()):
            taps.remove()
        stop_guarding_module_hooks(self)
        for held in self.roots, self.losses, self.taps, self.replicated, self._loss_taps:
            held.clear()
