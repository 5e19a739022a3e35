"""Records parameters, buffers and gradients, and what an optimizer makes of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from tevent._core.recorder import Request
from tevent._session.plan import Plan
from tevent.config._collection import CollectionKeys
from tevent.config._naming import FINAL
from tevent.exceptions import SMDebugTypeError
from tevent.pytorch._backward_watch import GradientWatch
from tevent.pytorch._memory import require_memory
from tevent.pytorch._names import Root
from tevent.pytorch._optimizers import UNKNOWN_SCALE, OptimizerWatch
from tevent.pytorch._parameters import DueParameters
from tevent.pytorch._shards import local_part
from tevent.pytorch._sink import (
    TEMPORARY_BYTES,
    Compute,
    Offer,
    copies,
    in_batches,
    size_in_bytes,
    unscaled,
)
from tevent.pytorch._stepping import Stepping
from tevent.pytorch._tensors import is_capturing
from tevent.pytorch._threads import gomp_parallel

# Taking a parameter's hook off and on again costs about as much as this many calls of it.
_PATIENCE = 4


@functools.cache
def _scalar_request(name: str) -> Request:
    return Request(f"scalar/{name}", "scalar", keep=True)


def _holds_nan(parameter: torch.Tensor) -> bool:
    """It waits for the device. A parameter that cannot be read is passed over in silence."""
    try:
        require_memory(part := local_part(parameter))
        return bool(part.isnan().any())
    except Exception:
        return False


class State(Stepping):
    def _attach_nothing(self) -> None:
        super()._attach_nothing()
        self._survey = object()  # replaced whenever the parameters are
        self._lazy: list[Offer] = []
        self._gradients = GradientWatch(self._backward_ended)
        self._idle_passes = 0
        """Since the last one whose gradients were due."""
        self._evaluated: set[Root] = set()
        """The models whose last call in this step was an evaluation."""
        self._replicated: set[DistributedDataParallel] = set()
        self._is_accumulating: Callable[[], bool] | None = None
        """From a loop that knows whether more backward passes will come before it updates."""
        self._passed_over: dict[int, torch.Tensor] = {}
        """The parameters of passes that only accumulate, which the last pass may not reach."""
        self._held: dict[str, Offer] = {}
        """Copies of gradients that a later pass will probably replace."""
        self._before_update: dict[int, list[Offer]] = {}
        """Copies of each optimizer's parameters, by its number."""

    def _detach(self) -> None:
        self._gradients.unwatch_all()
        super()._detach()

    def _models_changed(self) -> None:
        self._survey = object()
        if not self._closed:
            self._replan()

    def _due(self, plan: Plan) -> DueParameters:
        return plan.derived(self._survey, lambda: DueParameters(plan, self._roots))

    def _step_began(self, plan: Plan) -> None:
        if changed := [root for root in self._roots if root.has_changed()]:
            for root in changed:
                root.survey()
            self._gradients.unwatch_all()
            self._models_changed()
        if self._recorder:
            self._recorder.use_threads(gomp_parallel(), torch.get_num_threads())
        self._lazy = []
        self._evaluated.clear()
        self._gradients.forget_unfinished()
        self._record_models(plan, self._due(plan), self._roots)
        self._watch_gradients()

    def _step_ending(self, plan: Plan) -> None:
        self._record_held()
        super()._step_ending(plan)

    def _flush_within(self, seconds: float) -> None:
        self._record_held()
        super()._flush_within(seconds)

    def _begin_round(self) -> None:
        super()._begin_round()
        self._before_update.clear()
        self._passed_over.clear()

    # Parameters and buffers

    def _record_models(self, plan: Plan, due: DueParameters, roots: list[Root]) -> None:
        if self._recorder and due.can_be_read_directly():
            self._recorder.record_each(
                due.requests,
                due.parameters,
                lambda index, error: self._skip(due.requests[index].name, error),
            )
        else:
            self._record_parameters(zip(due.requests, due.parameters, strict=True))
        if CollectionKeys.BUFFERS in self._planner.selection.opted_in:
            self._record_all(
                (request, buffer)
                for root in roots
                for name, buffer in root.buffers().items()
                if (request := plan.request(f"buffer/{name}", "buffer"))
            )

    def _record_parameters(self, offers: Iterable[Offer]) -> None:
        ready: list[Offer] = []
        for offer in offers:
            (self._lazy if is_lazy(offer[1]) else ready).append(offer)
        self._record_all(ready)

    def _look_last(self) -> None:
        """With no loss to show a NaN since the last saved step, the parameters must."""
        for root in self._roots if self._recorder and not is_capturing() else ():
            for name, parameter in root.parameters.items():
                if parameter.requires_grad and _holds_nan(parameter):
                    self._record(Request(FINAL + name, "parameter"), parameter)
                    return

    def _due_model_called(self, plan: Plan, root: Root) -> None:
        if wrapper := DistributedDataParallel._get_active_ddp_module():  # type: ignore[no-untyped-call]
            self._replicated.add(wrapper)  # the script may have registered the bare model
        if not torch.is_grad_enabled():
            if not (root.module.training or self._explicit_steps):
                self._evaluated.add(root)
        elif root in self._evaluated and not self._optimizers.have_updated():
            # A validation began the step, perhaps with averaged weights swapped in.
            self._evaluated.remove(root)
            self._record_models(plan, DueParameters(plan, [root]), [root])

    def _model_returned(self) -> None:
        """The call may have initialised lazy parameters, or unfrozen others."""
        if self._plan:
            lazy, self._lazy = self._lazy, []
            self._record_parameters(lazy)
            self._watch_gradients()

    # Gradients

    def _watch_gradients(self) -> None:
        if not (self._calls_seen or self._explicit_steps):  # passes may have to count the steps
            for root in self._roots:
                self._gradients.watch(root.parameters.values())
        elif plan := self._plan:
            self._gradients.watch(self._due(plan).differentiated)

    def _way_of_counting_changed(self) -> None:
        self._gradients.unwatch_all()
        self._watch_gradients()

    def _backward_ended(self, parameters: list[torch.Tensor]) -> None:
        self._count_backward_pass()
        due = self._due(self._plan) if self._plan else None
        if not (due and due.gradients):
            self._idle_passes += 1
            if self._idle_passes >= _PATIENCE and (self._calls_seen or self._explicit_steps):
                self._gradients.unwatch(parameters[1:-1])  # the two ends go on counting passes
            return
        self._idle_passes = 0
        if self._more_passes_follow():
            self._passed_over.update((id(parameter), parameter) for parameter in parameters)
            return
        if self._passed_over or self._replicated:
            parameters += self._written_elsewhere(parameters)
        # A generator's loss reaches the discriminator, whose own gradient has been applied.
        applied = self._optimizers.updated_parameters()
        parameters = [p for p in parameters if id(p) in due.gradients and id(p) not in applied]
        if len(scales := self._optimizers.scales()) == 1:
            self._record_gradients(due, parameters, scales[0])
            return
        for watch in self._optimizers:
            own = set(map(id, watch.parameters()))
            self._record_gradients(due, [p for p in parameters if id(p) in own], watch.scale)
            parameters = [p for p in parameters if id(p) not in own]
        for parameter in parameters:
            self._skip(due.gradients[id(parameter)][0].name, SMDebugTypeError(UNKNOWN_SCALE))

    def _written_elsewhere(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """Those that this pass has not reached, but one that was passed over or another rank's."""
        others, self._passed_over = self._passed_over, {}
        for model in self._replicated:
            if model.find_unused_parameters or model.static_graph:
                own = {id(parameter): parameter for parameter in model.parameters()}
                if not own.keys().isdisjoint(map(id, parameters)):
                    others |= own
        for parameter in parameters if others else ():
            others.pop(id(parameter), None)
        return [p for p in others.values() if p.requires_grad and p.grad is not None]

    def _more_passes_follow(self) -> bool:
        if self._is_accumulating:
            return self._is_accumulating()
        unsynchronised = any(not model.require_backward_grad_sync for model in self._replicated)
        return unsynchronised and self._more_passes_are_likely()

    def _more_passes_are_likely(self) -> bool:
        return bool(self._optimizers) and self._passes < self._passes_before

    def _record_gradients(
        self, due: DueParameters, parameters: list[torch.Tensor], scale: torch.Tensor | None
    ) -> None:
        offers = self._localised(self._gradient_offers(due, parameters))
        for request, _ in offers if self._held else ():
            self._held.pop(request.name, None)
        compute = copies if scale is None else functools.partial(unscaled, scale)
        if self._more_passes_are_likely():
            offers = self._hold(offers, compute)
        if scale is None:
            self._record_all(offers)
        else:
            for batch in in_batches(offers):
                self._record_all(self._computed(batch, compute))

    def _gradient_offers(
        self, due: DueParameters, parameters: list[torch.Tensor]
    ) -> Iterator[Offer]:
        for parameter in parameters:
            for request in due.gradients[id(parameter)]:
                if (gradient := parameter.grad) is not None:
                    yield request, gradient
                else:
                    cause = "another hook cleared it before the backward pass ended"
                    self._skip(request.name, SMDebugTypeError(cause))

    def _hold(self, offers: list[Offer], compute: Compute) -> list[Offer]:
        """Returns those to record now. Only a copy survives clipping if this pass turns out to be
        the last, and statistics alone cost no more than that copy."""
        room = TEMPORARY_BYTES - sum(size_in_bytes(tensor) for _, tensor in self._held.values())
        held, rest = [], []
        for request, tensor in offers:
            if request.keep and size_in_bytes(tensor) <= room:
                room -= size_in_bytes(tensor)
                held.append((request, tensor))
            else:
                rest.append((request, tensor))
        if held:
            self._held.update((offer[0].name, offer) for offer in self._computed(held, compute))
        return rest

    def _record_held(self) -> None:
        held, self._held = self._held, {}
        self._record_all(held.values())

    # Updates

    def _update_began(self, watch: OptimizerWatch) -> None:
        self._work_began()
        self._record_held()
        for index, group in enumerate(watch.optimizer.param_groups):
            if (rate := group.get("lr")) is not None:
                self._save_number(watch.learning_rate_name(index), rate)
        if (plan := self._plan) and CollectionKeys.UPDATES in self._planner.selection.opted_in:
            parameters = self._named_parameters(plan, watch)
            offers = self._localised(
                (request, parameter)
                for name, parameter in parameters.items()
                if (parameter.requires_grad or parameter.grad is not None)
                and (request := plan.request(f"update/{name}", "update"))
            )
            self._before_update[watch.number] = self._computed(offers, copies)

    def _update_ended(self, watch: OptimizerWatch) -> None:
        self._stop_waiting_for_idle_optimizers()
        if not (plan := self._plan):
            return
        self._record_held()  # those of a closure
        self._report_lack_of_gradients(plan, watch)
        if before := self._before_update.get(watch.number):
            parameters = self._named_parameters(plan, watch)
            after = {r: local_part(parameters[r.name.removeprefix("update/")]) for r, _ in before}
            for batch in in_batches(o for o in before if self._has_memory(o[0], after[o[0]])):
                now = [after[request] for request, _ in batch]
                self._record_all(self._computed(batch, functools.partial(torch._foreach_sub, now)))
        if CollectionKeys.OPTIMIZER_STATE in self._planner.selection.opted_in:
            state = watch.optimizer.state
            self._record_all(
                (request, value)
                for name, parameter in self._named_parameters(plan, watch).items()
                for key, value in state.get(parameter, {}).items()
                if isinstance(value, torch.Tensor)
                and (request := plan.request(f"optimizer_state/{name}/{key}", "optimizer_state"))
            )
            if watch.scale is not None and not state:  # the first updates are often skipped
                plan.excuse(CollectionKeys.OPTIMIZER_STATE)

    def _report_lack_of_gradients(self, plan: Plan, watch: OptimizerWatch) -> None:
        if self._passed_over:
            cause = "its last backward pass was announced as one that only accumulates"
        elif self._passes:
            return
        else:
            cause = "no backward() was seen to write them; save_tensor() records what is assigned"
        due = self._due(plan).gradients
        if any(id(p) in due and p.grad is not None for p in watch.parameters()):
            self._warn_once("no gradients", f"step {self.step} lacks gradients: {cause}")

    def _scaler_stepped(self, watch: OptimizerWatch) -> None:
        if (scale := watch.scale) is None or not self._recorder:
            self._save_number("loss_scale", 1.0)
            self._save_number("step_skipped", 0.0)
        elif not is_capturing():
            flags = (flag for each in self._optimizers for flag in each.found_inf)
            found = sum(
                (local_part(flag).to(scale.device) for flag in flags), torch.zeros_like(scale)
            )
            self._save_number("loss_scale", scale)
            self._save_number("step_skipped", (found != 0).float())

    def _save_number(self, name: str, value: Any) -> None:
        if self._recorder:
            number = value.reshape(1) if isinstance(value, torch.Tensor) else value
            self._record(_scalar_request(name), number)

    def _named_parameters(self, plan: Plan, watch: OptimizerWatch) -> dict[str, torch.Tensor]:
        """Those of the optimizer that belong to a registered model."""
        names = self._due(plan).names
        return {names[id(p)]: p for p in watch.parameters() if id(p) in names and not is_lazy(p)}
