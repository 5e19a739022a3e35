"""Reports the calls of the registered models, or of their parts, to the clock."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from torch.fx import _symbolic_trace
from torch.nn.parallel import DistributedDataParallel

from tevent.adapter import Listener, Session, leaves_of_type
from tevent.pytorch._compiling import FromGraph, Traces
from tevent.pytorch._models import Models
from tevent.pytorch._names import Root
from tevent.pytorch._taps import Taps, in_backward_pass
from tevent.pytorch._validation import Validation

UNSEEN_CALLS = (
    "Hooks miss a direct call of forward(), the replay of a CUDA graph, and a graph that was "
    "compiled before the model was registered: call torch.compiler.reset() after registering"
)
# An older PyTorch has only the second, and a newer one logs a warning when it is called.
is_fx_symbolic_tracing = (
    getattr(_symbolic_trace, "is_fx_symbolic_tracing", None) or _symbolic_trace.is_fx_tracing
)


class Calls(Listener):
    def __init__(self, session: Session, models: Models) -> None:
        self._session, self._clock, self._models = session, session.clock, models
        self.validation = Validation(session.clock, models)
        self.taps: dict[Root, Taps] = {}
        self._parts_as_of: dict[Root, object] = {}
        """Stands for the survey of each model that gave its tapped parts."""
        self._loss_taps: dict[int, Taps] = {}
        self._part_taps: dict[Root, list[Taps]] = {}
        """For the models that are not called themselves, or have not been trained so far."""
        self._keeps_parts = False
        self.start_routine: Callable[[Taps], bool] | None = None
        self.on_return: Callable[[Any], None] | None = None
        """Gets the result of each call. Set it before a model is tapped."""
        self.layer_taps: dict[int, Taps] = {}
        """By the module's id. A call that begins a step may find these paused."""
        self._traces_before = Traces.count
        self.running: Hashable = None
        """The key of the model, or the part, that has been called and has not returned."""
        self._announced: dict[Root, tuple[int, int]] = {}
        """The step and the pass in which each model's parts were last called."""

    @property
    def are_several(self) -> bool:
        """Whether more than one module's calls may share a step."""
        return len(self._models.roots) > 1 or self._clock.calls_parts

    @property
    def is_compiled(self) -> bool:
        """Whether a graph may hold taps, so that moving one would have it compiled again."""
        return Traces.count != self._traces_before

    @property
    def needs_taps(self) -> bool:
        """Whether the models' taps must stay on, even at steps that record no tensor."""
        return self.is_compiled or bool(self._part_taps)

    def replanned(self) -> None:
        for root in list(self._part_taps):
            if self._parts_as_of[root] is not root.parameter_ids:
                self._tap_parts_of(root)

    def tap(self, root: Root, called: nn.Module) -> None:
        self._clock.is_training, self._clock.sees_updates = self.validation.is_training, True
        before = functools.partial(self._called, root)
        taps = self.taps[root] = Taps(self._session, called, before, self._returned, first=True)
        taps.compile_as("call", "loss" if self.on_return else "nothing")
        if taps.attached:
            self._tap_parts_of(root)
        else:
            self._session.warn_once(
                "unseen calls",
                f"{root.label!r} is TorchScript, so its calls are not seen, and a backward pass "
                "begins each step unless begin_step() is used",
            )

    def last_of_class(self, name: str) -> Root | None:
        """It may have died."""
        return next((root for root in reversed(self.taps) if root.class_name == name), None)

    def untap(self, root: Root) -> None:
        self._untap_parts(root)
        self.taps.pop(root).remove()

    def tap_parts(self) -> None:
        """From now on the calls of the models' parts count too, since the script makes such."""
        if not self._keeps_parts:
            self._keeps_parts = True
            for root in self._models.roots:
                self._tap_parts_of(root)

    def _tap_parts_of(self, root: Root) -> None:
        self._untap_parts(root)
        self._part_taps[root], self._parts_as_of[root] = [], root.parameter_ids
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

    def _called(self, root: Root, args: Any, kwargs: Any) -> None:
        if in_backward_pass():
            return
        self.running, routine, taps = root, self._session.routine, self.taps[root]
        if routine and routine.is_on:
            if torch.is_grad_enabled() and routine.called():
                self.validation.losses_without_call = None
                return
            routine.stop()
        # A compiled graph would be compiled again without those hooks.
        keeps_parts = self._keeps_parts or self._clock.calls_parts or type(args) is FromGraph
        if root in self._part_taps and torch.is_grad_enabled() and not keeps_parts:
            self._untap_parts(root)
        paused, step = self._paused_taps(taps.module()), self._clock.step
        self._count(root, self.validation.called(root))
        is_plain = self._clock.step != step and torch.is_grad_enabled() and not self.are_several
        if not (is_plain and self.start_routine and self.start_routine(taps)):
            self._announce(root)
        if paused and not paused.is_paused:
            paused.catch_up(args, kwargs)

    def _count(self, key: Hashable, evaluates: bool) -> None:
        begins_batch = (with_gradients := torch.is_grad_enabled()) and not self._clock.awaits_pass
        self._clock.model_called(with_gradients, key, evaluates)
        if begins_batch:  # only now, since the step that has just ended had its own loss
            self._session.has_new_loss = False

    def _paused_taps(self, module: object) -> Taps | None:
        taps = self.layer_taps.get(id(module))
        return taps if taps and taps.is_paused else None

    def _announce(self, root: Root) -> None:
        session = self._session
        if session.plan and (wrapper := DistributedDataParallel._get_active_ddp_module()):  # type: ignore[no-untyped-call]
            self._models.replicated.add(wrapper)  # the script may have registered the bare model
        session.tell("model_called", root.module)

    def _returned(self, args: Any, output: Any) -> None:
        self.running = None
        if self.on_return:
            self.on_return(output)
        if self._session.plan:
            self._session.tell("model_returned")

    def _part_called(self, root: Root, key: int, args: Any, kwargs: Any) -> None:
        if self.running not in (None, key) or in_backward_pass() or is_fx_symbolic_tracing():
            return
        if root not in self._models.roots:  # its parts have outlived it
            self._session.report_gap(
                "model gone",
                f"{root.label!r} no longer exists, so the calls of its parts are not recorded; "
                "keep a reference to it, or list the parts",
            )
            return
        self.running, clock = key, self._clock
        part = next(m for taps in self._part_taps[root] if id(m := taps.module()) == key)
        clock.calls_parts, paused = True, self._paused_taps(part)
        self._count(key, self.validation.called(root, part))
        if self._announced.get(root) != (now := (clock.step, clock.passes)):
            self._announced[root] = now
            self._announce(root)
        if paused and not paused.is_paused:
            paused.catch_up(args, kwargs)

    def _part_returned(self, key: int, args: Any, output: Any) -> None:
        if self.running == key:
            self._returned(args, output)

    def layer_runs_in_training_step(self) -> None:
        """For a layer or a loss without gradients: sees to an evaluation that calls no model."""
        clock = self._clock
        is_inferred = clock.named_mode is None and not (clock.is_aside or clock.awaits_pass)
        if is_inferred and self.running is None and not self.validation.is_training():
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
        for held in self.taps, self._loss_taps:
            while held:
                held.popitem()[1].remove()
