"""Records what goes into and comes out of layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tevent.adapter import LayerCallback, Listener, Patch, Plan, Session
from tevent.pytorch._attention import AttentionLogits
from tevent.pytorch._calls import UNSEEN_CALLS, Calls
from tevent.pytorch._compiling import never_a_frame
from tevent.pytorch._models import Models
from tevent.pytorch._names import Root
from tevent.pytorch._output_gradients import GRADIENT_OF, OutputGradients
from tevent.pytorch._taps import InGraph, Taps, in_backward_pass
from tevent.pytorch._uncalled_layers import uncalled_layers

_is_grad_enabled = torch.is_grad_enabled


@never_a_frame
def _evaluate(listeners: Any, evaluate: Any, module: nn.Module) -> Any:
    for listener in () if torch.compiler.is_compiling() else listeners:
        listener()
    return evaluate(module)


_EVAL = Patch(nn.Module, "eval", _evaluate)


class Layers(Listener):
    def __init__(
        self, session: Session, models: Models, calls: Calls, gradients: OutputGradients
    ) -> None:
        self._session, self._clock = session, session.clock
        self._models, self._calls, self._gradients = models, calls, gradients
        self._taps: dict[tuple[str, int], Taps] = {}
        """By the layer's name and id."""
        self._returned: dict[tuple[str, int], LayerCallback] = {}
        self._checked: set[tuple[Root, int]] = set()
        """The models that have been checked for uncalled layers, each with the due collections."""
        self._pausable: list[Taps] = []
        """Those that a budget takes off between the steps that want them."""
        self._are_paused = False
        self._hears_eval = session.guarded(self._eval_called)
        self._fused: list[tuple[Taps, list[Taps]]] = []
        """The taps of each layer that has a fused kernel, and all those within it."""

    def replanned(self) -> None:
        self._checked.clear()
        layers = {(name, id(module)): module for name, module in self._models.named_layers()}
        for key, taps in list(self._taps.items()):
            if key not in layers or taps.module() is not layers[key]:
                self._taps.pop(key).remove()
                del self._returned[key]
        # Models are always tapped: by the time that a step finds an edit, their calls have begun.
        models = {id(taps.module()) for taps in self._calls.taps.values()}
        for key, module in layers.items():
            name = key[0]
            if key not in self._taps and (id(module) in models or self._may_want(name)):
                is_loss = id(module) in self._models.losses
                called: Any = self._callback(name, "input", self._layer_called, is_loss)
                is_inner = self._session.planner.selection.watched and id(module) not in models
                if is_inner and isinstance(module, nn.MultiheadAttention):
                    called = AttentionLogits(self._session, name, module, called)
                returned = self._returned[key] = self._callback(
                    name, "output", self._layer_returned, is_loss
                )
                self._taps[key] = Taps(self._session, module, called, returned)
                if not self._taps[key].attached and self._may_want(name):
                    self._session.report_gap(
                        "scripted layer",
                        f"{name!r} is TorchScript, so its inputs and outputs are not recorded",
                    )
        roots = set(map(id, self._session.models))
        for key, taps in self._taps.items():
            name, planner = key[0], self._session.planner
            may_yield = planner.selection.watched and planner.gives_loss(f"{name}_output")
            self._returned[key].has_more_to_do = bool(self._gradients.are_wanted or may_yield)
            outputs = f"{name}_output", f"{GRADIENT_OF}{name}_output"
            sides = outputs[: 1 + self._gradients.are_wanted]
            is_model = key[1] in roots
            inputs = [f"{name}_input"]
            taps.compile_as(self._in_graph(is_model, inputs), self._in_graph(is_model, sides))
        if self._session.planner.selection.watched:
            self._choose_pauses()

    def _choose_pauses(self) -> None:
        self._pause(False)
        planner, taps = self._session.planner, self._taps
        by_id = self._calls.layer_taps = {key[1]: each for key, each in taps.items()}
        always = {key[1] for key in taps if planner.gives_loss(f"{key[0]}_output")}
        self._pausable = [each for key, each in by_id.items() if key not in always]
        asked = {key[1] for key in taps if planner.selection.asks_for(f"{key[0]}_output")}
        self._fused = []
        for each in by_id.values():
            if isinstance(layer := each.module(), nn.TransformerEncoderLayer):
                within = [key for key in map(id, layer.modules()) if key in by_id]
                if asked.isdisjoint(within):
                    self._fused.append((each, [by_id[key] for key in within]))

    def _pause(self, pauses: bool) -> None:
        """Where the models' calls are missed, the layers' calls must go on moving the clock."""
        pauses &= not (self._calls.is_compiled or self._clock.calls_missed)
        if pauses != self._are_paused:
            self._are_paused = pauses
            _EVAL.add(self._hears_eval)
            for taps in self._pausable:
                taps.pause() if pauses else taps.resume()

    def step_began(self, plan: Plan) -> None:
        if self._session.budget:
            self._pause(not plan.wants("output"))

    def any_step_ending(self) -> None:
        session = self._session
        if session.budget and not session.next_step_is_due_too:
            self._pause(True)

    def _spare_fused_kernels(self) -> None:
        """In `eval()` such a layer without hooks runs one kernel, which rounds otherwise."""
        for own, within in () if self._are_paused or self._calls.is_compiled else self._fused:
            is_fused = not getattr(own.module(), "training", True)
            for taps in within if is_fused != own.is_paused else ():
                taps.pause() if is_fused else taps.resume()
            if is_fused and self._session.plan:
                self._session.report_gap(
                    "fused",
                    "the outputs of a TransformerEncoderLayer and its parts are not recorded under "
                    "eval(), where a hook would change its results; "
                    "watch(include_regex='_output_') records them",
                )

    def _callback(self, name: str, side: str, method: Any, *arguments: object) -> LayerCallback:
        prefix = f"{name}_{side}"
        otherwise = functools.partial(method, prefix, *arguments)
        backward_pass = torch._C._current_graph_task_id
        return LayerCallback(
            self._session, prefix, side, _is_grad_enabled, backward_pass, otherwise
        )

    def _may_want(self, name: str) -> bool:
        planner, gradient = self._session.planner, f"{GRADIENT_OF}{name}_output_0"
        return planner.may_want_layer(name) or bool(planner.selection.holding(gradient))

    def _in_graph(self, is_model: bool, prefixes: Sequence[str]) -> InGraph:
        """A compiled graph hands over only selected tensors, since it cannot fuse those away."""
        selection = self._session.planner.selection
        if any(map(selection.asks_for, prefixes)):
            return "tensors"
        return (
            "spare tensors" if is_model and any(map(selection.holding_any, prefixes)) else "nothing"
        )

    def model_called(self, model: Any) -> None:
        if plan := self._session.plan:
            self.step_began(plan)  # its mode, and so its plan, may have been settled since
        self._spare_fused_kernels()
        if self._clock.counts_updates:
            self._session.number_call(id(model))

    def _is_part_of_step(self) -> bool:
        """For a layer that runs now. If its model's call was missed, this tells the clock."""
        clock = self._clock
        if clock.is_between_steps and clock.is_between_steps():
            return False
        if in_backward_pass():
            return True
        if _is_grad_enabled():
            clock.is_aside = False
        elif clock.step_mode == "TRAIN":
            self._calls.layer_runs_in_training_step()
        if clock.calls_missed:
            clock.work_began()
        return True

    def _layer_called(self, prefix: str, is_loss: bool, args: Any, kwargs: Any) -> None:
        session = self._session
        if not self._is_part_of_step() or in_backward_pass():
            return
        if is_loss and not _is_grad_enabled():
            self._calls.validation.loss_called(prefix, args)
        if plan := session.plan:
            session.record_layer(plan, prefix, "input", (args, kwargs) if kwargs else args)

    def _layer_returned(self, prefix: str, is_loss: bool, args: Any, output: Any) -> None:
        session, clock = self._session, self._clock
        if (clock.calls_missed or clock.is_between_steps) and not self._is_part_of_step():
            return
        if session.loss_is_given and not is_loss and session.planner.gives_loss(prefix):
            return
        if (plan := session.plan) and self._gradients.are_wanted:
            self._gradients.watch(plan, prefix, output)
        if (plan or session.planner.gives_loss(prefix)) and not in_backward_pass():
            session.record_outputs(prefix, output)

    def step_ending(self, plan: Plan) -> None:
        for root in self._models.roots if plan.wants("output") else ():
            if (root, plan.due) not in self._checked:
                self._warn_of_uncalled(root, plan)

    def routine_began(self) -> None:
        for model in self._session.models:
            self._session.number_call(id(model))

    def _eval_called(self) -> None:
        """The script may go on to call only a model's parts, which only their taps would show."""
        if self._session.routine:
            self._session.routine.stop()
        self._pause(False)

    def _warn_of_uncalled(self, root: Root, plan: Plan) -> None:
        keys = ((name, id(module)) for name, module in root.layers.items())
        taps = {key[0]: self._taps[key] for key in keys if key in self._taps}
        ran = self._calls.taps[root].fired or self._clock.calls_missed
        if not (ran or any(each.fired for each in taps.values())):
            return
        self._checked.add((root, plan.due))
        if plan.selection.watched and self._calls.is_compiled:
            asked = [name for name in taps if plan.selection.asks_for(f"{name}_output")]
            own = [root.label] if self._clock.calls_missed else []
            unasked, taps = taps, {name: taps[name] for name in (*own, *asked)}
            if not all(each.fired for name, each in unasked.items() if name not in taps):
                self._session.report_gap(
                    "compiled",
                    "the outputs of compiled layers are not recorded, since that would slow the "
                    "graph by more than can be timed; watch(include_regex='_output_') records them",
                )
        taps = {name: each for name, each in taps.items() if not each.is_paused}
        if plan.selection.watched and self._clock.explicit:  # a trainer may call only its parts
            taps.pop(root.label, None)
        if names := uncalled_layers(root, taps, plan):
            listed = ", ".join(map(repr, names[:5])) + (" and more" if names[5:] else "")
            self._session.report_gap(
                "unseen calls" if self._clock.calls_missed else ("uncalled", root.label),
                f"no call of {listed} has been seen by step {self._clock.step}, so their inputs "
                f"and outputs are missing. {UNSEEN_CALLS}",
            )

    def detach(self) -> None:
        self._checked.clear()
        self._returned.clear()
        _EVAL.discard(self._hears_eval)
        self._pausable, self._fused, self._calls.layer_taps = [], [], {}
        while self._taps:
            self._taps.popitem()[1].remove()
