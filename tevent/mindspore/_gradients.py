"""Records the gradients that each update applied, as they were before clipping."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from mindspore import Tensor, bool_, nn
from mindspore.ops.function.clip_func import _ClipByGlobalNorm

from tevent.adapter import ModelCalls, Plan, Session, leaves_of_type
from tevent.exceptions import SMDebugValueError
from tevent.mindspore._backward_pass import BackwardPass
from tevent.mindspore._cells import Cells
from tevent.mindspore._names import OPTIMIZERS
from tevent.mindspore._networks import Networks
from tevent.mindspore._optimizers import Optimizers
from tevent.mindspore._scaling import Scaling
from tevent.mindspore._sink import array_of
from tevent.mindspore._sums import Arrays, Sum, applied, change_between, divided
from tevent.mindspore._taps import Tapped, is_differentiating, is_graph_mode

_PASSES_BEFORE_AN_UPDATE = 256  # after so many, the script is taken to update by itself


class Gradients(Tapped):
    """The gradients of a due step without an update stay due until the step that has it."""

    def __init__(
        self,
        session: Session,
        networks: Networks,
        calls: ModelCalls,
        cells: Cells,
        optimizers: Optimizers,
    ) -> None:
        super().__init__(session, networks)
        self._calls, self._cells = calls, cells
        self._optimizers, self.scaling = optimizers, Scaling(session)
        self.have_been_seen = False
        self._sums: dict[str, Sum] = {}
        self._last_pass: list[str] = []
        """The weights of the last pass, until it has had its update."""
        self._recorded: set[str] = set()
        """The weights for which this step has its gradient, or has given up on it."""
        self._given: set[str] = set()
        """Those of them for which the script has handed it over."""
        self._unclipped: dict[int, Any] = {}
        """What has gone into clipping since the last pass. Only a due step holds the tensors."""
        self._owed: Plan | None = None
        """That of a due step which ended before its backward pass."""
        self._updating: Any = None
        self._are_wanted = False
        self._sums_span_steps: bool | None = None
        """Whether the steps that are not due must be summed too. None before the first update."""

    @property
    def have_optimizer(self) -> bool:
        return self._optimizers.will_be_called

    def replanned(self) -> None:
        super().replanned()
        holding = self.session.planner.selection.holding
        self._are_wanted = any(holding(f"gradient/{name}") for name in self._networks.parameters)

    def backward_ended(self, backward: BackwardPass) -> None:
        session, cells = self.session, self._cells
        weights = leaves_of_type(backward.weights, Tensor)
        names = list(filter(None, map(self._networks.name_of, weights)))
        # A pass within a forward pass gives a term of the loss, such as a gradient penalty.
        is_final = bool(names) and not is_differentiating()
        if is_final:
            self.counting()
            self._report_pass(weights)
        if not (is_final or (session.plan and cells.has_inputs)):
            return
        if not is_differentiating():
            self.scaling.pass_ended(cells.training_cell if backward.operation.sens_param else None)
        try:
            if is_final:
                self._add(names, backward)
            if session.plan:
                backward.of_weights()  # which complains if it cannot tell them
                for position, argument, gradient in backward.of_inputs():
                    name = cells.input_name(argument) or f"input_{position}"
                    self._record(session.plan, name, array_of(gradient), self.scaling.scale)
        except SMDebugValueError as error:
            session.sink.skip("gradient/*", error)

    def _report_pass(self, weights: list[Any]) -> None:
        cells = self._cells
        if cells.running is None and not cells.awaits_backward:
            # A compiled graph hid the call, and the weights are still those that it used.
            self._optimizers.register_found()
            for label in self._networks.models_of(weights):
                self._calls.called(label, "", with_gradients=True, is_training=True)
        elif (layer := cells.running is not None and self._networks.layer_of(cells.running)) and (
            layer.root
        ):
            layer.root.trains_itself = True
        cells.awaits_backward, self.have_been_seen = False, True
        self._calls.backward_ended()
        self._optimizers.expect_updates(sees_calls=True)

    def _add(self, names: list[str], backward: BackwardPass) -> None:
        if self._unclipped:
            for name in self._last_pass:
                self._sums[name].was_clipped = True
        self._last_pass, self._unclipped = names, {}
        first, spans = self._sums.get(names[0]) or Sum(0), self._sums_span_steps
        if spans is None:
            spans = first.passes < _PASSES_BEFORE_AN_UPDATE
        if first.plan and first.passes == _PASSES_BEFORE_AN_UPDATE and not self._sums_span_steps:
            self._give_up(first.plan, names, "no optimizer has been seen to take them")
        owed, self._owed = self._owed, None
        is_read = self._are_wanted and (self.session.plan or first.plan or owed or spans)
        gradients = self.named(backward.of_weights()) if is_read else {}
        for name in names:
            if (each := self._sums.get(name)) is None:
                each = self._sums[name] = Sum(self.session.clock.step)
            each.scale, each.plan = self.scaling.scale, each.plan or self._if_due(owed, name)
            each.add(gradients.get(name))

    def named(self, pairs: Iterable[tuple[Any, Any]]) -> Arrays:
        """Replaces each weight by its name, and leaves out those of no registered network."""
        name_of = self._networks.name_of
        return {name: array_of(value) for weight, value in pairs if (name := name_of(weight))}

    # Between the pass and the update

    def scale_used(self, scale: Any) -> None:
        if is_differentiating() or not self._last_pass:
            self.scaling.used = scale
        elif not self.scaling.is_on:  # it unscales, and a compiled graph has hidden the scaling
            self.scaling.follow(scale)
            for name in self._last_pass:
                self._sums[name].scale = self.scaling.scale

    def finiteness_checked(self, is_finite: Any) -> None:
        self.scaling.has_overflowed |= bool(self._last_pass) and not is_finite

    def clipping(self, tensors: Any) -> None:
        if self._last_pass and self._updating is None and not is_differentiating():
            is_due = self.session.plan or self._sums[self._last_pass[0]].plan
            for tensor in leaves_of_type(tensors, Tensor):
                self._unclipped[id(tensor)] = tensor if is_due else None

    def cell_called(self, cell: Any, args: Any, kwargs: Any) -> None:
        if isinstance(cell, _ClipByGlobalNorm | nn.ClipByNorm):
            self.clipping(args[:1])
        elif cell is self._cells.training_cell and self._optimizers.updates and is_graph_mode():
            self.scaling.pass_ended(cell if cell is self._cells.running else None)  # it is hidden
        elif isinstance(cell, OPTIMIZERS) and self._updating is None:
            self._updating = cell  # those that it calls are parts of it
            if names := self._optimizers.names_in(cell):
                self._optimizers.called(cell, names)
                if sums := self._take(names, is_skipped=False):
                    self._record_update(cell, sums, leaves_of_type((args, kwargs), Tensor))

    def cell_returned(self, cell: Any, output: Any) -> None:
        if cell is self._updating:
            self._optimizers.returned()
        elif isinstance(cell, nn.TrainOneStepWithLossScaleCell):
            flags = leaves_of_type(output, Tensor)[1:2]  # it gives the loss, then the overflow
            if flags and flags[0].dtype == bool_ and flags[0].any():
                if self._last_pass:
                    self.scaling.has_overflowed = True
                elif is_graph_mode() and (names := self._optimizers.names_in(cell.optimizer)):
                    self._optimizers.updated(names, cell.optimizer)

    def cell_left(self, cell: Any) -> None:
        if cell is self._updating:
            self._updating, self._unclipped = None, {}

    # The update

    def _take(self, names: list[str], is_skipped: bool) -> dict[str, Sum]:
        """Ends the sums of these weights, and gives those that this step wants."""
        session = self.session
        sums = {name: self._sums.pop(name) for name in names if name in self._sums}
        if sums:
            spans = any(each.first_step != session.clock.step for each in sums.values())
            self._sums_span_steps = spans or bool(self._sums_span_steps)
        if self._last_pass and self.scaling.is_on:
            session.save_scalar("step_skipped", float(is_skipped))
        self._last_pass, self.scaling.has_overflowed = [], False
        for each in sums.values():
            each.plan = each.plan or session.plan
        return {name: each for name, each in sums.items() if each.plan and self._are_wanted}

    def _record_update(self, optimizer: Any, sums: dict[str, Sum], given: list[Any]) -> None:
        def by_name(tensors: list[Any]) -> Arrays | None:
            weights = optimizer.parameters
            if [t.shape for t in tensors[: len(weights)]] != [w.shape for w in weights]:
                return None
            named = self.named(zip(weights, tensors, strict=False))
            return {name: named[name] for name in sums}

        if self._given.issuperset(sums):
            return
        self._recorded.update(sums)
        handed, gradients = by_name(given), None
        if handed and all(each.last is not None for each in sums.values()):
            unclipped = by_name([t for t in self._unclipped.values() if t is not None])
            if any(each.was_clipped for each in sums.values()) or not (
                unclipped and change_between(unclipped, handed).is_shrunk
            ):
                unclipped = None
            own_scale = float(getattr(optimizer, "loss_scale", 1))
            has_peers = self.session.attempt.rank.world_size > 1
            gradients = applied(sums, unclipped or handed, bool(unclipped), own_scale, has_peers)
        for name, each in sums.items():
            if gradients:
                self._record(each.plan, name, gradients[name])
            else:
                cause = "what the optimizer was given is neither their sum nor their mean"
                self._give_up(each.plan, [name], cause)

    def counting(self) -> None:
        if self._last_pass and self.scaling.has_skipped():
            self._optimizers.updated(self._last_pass)
            for name, each in self._take(self._last_pass, is_skipped=True).items():
                self._recorded.add(name)
                total = each.last if each.total is None else each.total
                self._record(each.plan, name, total, each.scale)

    def step_ending(self, plan: Plan) -> None:
        session = self.session
        clock = session.clock
        waits = self.have_optimizer and not session.is_failing
        waits = waits and (
            clock.explicit or bool(clock.optimizers) or not session.next_step_is_due_too
        )
        if waits and clock.awaits_pass and not clock.passes and clock.step_mode != "EVAL":
            is_due = [name for name in self._networks.parameters if self._if_due(plan, name)]
            self._owed = plan if is_due else self._owed
        for name, each in self._sums.items():
            if name in self._recorded or not each.passes_in_step:
                continue
            if waits:
                each.plan = self._if_due(plan, name) or each.plan
                if not (self.scaling.is_on or each.last is None or np.isfinite(each.last).all()):
                    self._record(plan, name, each.last)  # the script may leave out the update
            elif each.passes_in_step == 1:
                self._record(plan, name, each.last, each.scale)
            else:
                self._give_up(plan, [name], "no optimizer has been seen to take them")

    @staticmethod
    def _if_due(plan: Plan | None, name: str) -> Plan | None:
        return plan if plan and plan.request(f"gradient/{name}", "gradient") else None

    def attempt_ending(self, failed: bool) -> None:
        # Under `watch` they are the micro-batches that were left over, as their step shows.
        are_left_over = any(turn.has_ever_updated for turn in self.session.clock.optimizers)
        if not (failed or are_left_over) and any(each.plan for each in self._sums.values()):
            self.session.report_gap(
                "no update",
                "the last gradients that were due are not recorded, since no optimizer was seen "
                "to apply them; record_gradients() takes those that the script applies itself",
            )

    def any_step_ending(self) -> None:
        self._recorded.clear()
        self._given.clear()
        self._unclipped = dict.fromkeys(self._unclipped)
        for each in self._sums.values():
            each.passes_in_step = 0

    def went_back(self) -> None:
        self._sums, self._last_pass, self._owed = {}, [], None

    def record_as_given(self, plan: Plan, gradients: Arrays) -> None:
        self.have_been_seen = True
        self._recorded.update(gradients)
        self._given.update(gradients)
        for name, gradient in gradients.items():
            self._record(plan, name, gradient)

    def _record(self, plan: Plan | None, name: str, gradient: Any, scale: float = 1) -> None:
        request = plan and plan.request(f"gradient/{name}", "gradient")
        if request and gradient is not None:
            self.session.sink.record(request, divided(gradient, scale))

    def _give_up(self, plan: Plan | None, names: Iterable[str], cause: str) -> None:
        if plan and [name for name in names if plan.request(f"gradient/{name}", "gradient")]:
            self.session.report_gap(
                "unknown sum",
                f"step {self.session.clock.step} has no gradients, nor will any like it: the "
                f"script made several backward passes, and {cause}. record_gradients() takes "
                "the gradients that it applies",
            )
