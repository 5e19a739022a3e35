"""Reports the tensors that were due, and that a compiled graph or a second call has hidden."""

from __future__ import annotations

from tevent.adapter import Plan, Session
from tevent.config import CollectionKeys
from tevent.mindspore._cells import Cells
from tevent.mindspore._gradients import Gradients
from tevent.mindspore._networks import Networks
from tevent.mindspore._taps import Tapped, is_differentiating, is_graph_mode


class HiddenTensors(Tapped):
    def __init__(
        self, session: Session, networks: Networks, cells: Cells, gradients: Gradients
    ) -> None:
        super().__init__(session, networks)
        self._cells, self._gradients = cells, gradients
        self._has_run_graph = self._began_in_gradient = False

    def graph_ran(self) -> None:
        self._has_run_graph = True

    def step_began(self, plan: Plan) -> None:
        self._began_in_gradient = is_differentiating()
        # A compiled forward pass is over by the time that its backward pass begins the step.
        self._has_run_graph &= self._cells.running is None and not self.session.clock.explicit

    def step_ending(self, plan: Plan) -> None:
        session, cells = self.session, self._cells
        is_cut_short = (
            cells.running is not None and is_differentiating() and self._began_in_gradient
        )
        is_lost = is_cut_short and not (session.clock.passes or self._gradients.have_optimizer)
        if is_lost and self._wants_gradients(plan):
            session.report_gap(
                "several calls",
                f"step {session.clock.step} has no gradients, since the next call of a network "
                "ended it before any backward pass; call begin_step() once for each batch",
            )
        is_compiled = self._has_run_graph or is_graph_mode()
        if is_compiled and not cells.has_seen_inside and (missing := self._missing(plan)):
            session.report_gap(
                "compiled",
                f"{' and '.join(missing)} are not recorded, since graph mode and jit hide them; "
                "PyNative mode shows them, and record_gradients() and record_tensor_value() take "
                "what a graph returns",
            )

    def _wants_gradients(self, plan: Plan) -> bool:
        names = self._networks.parameters
        return bool([name for name in names if plan.request(f"gradient/{name}", "gradient")])

    def _missing(self, plan: Plan) -> list[str]:
        """Asks for every name, so that the collections do not also warn of matching nothing."""
        session, layers, missing = self.session, self._networks.layers.values(), []
        inner = (layer.name for layer in layers if layer.path)
        sides = "input", "output"
        if [n for n in inner for side in sides if plan.request(f"{n}_{side}_0", side)]:
            missing.append("the inputs and outputs of inner cells")
        is_evaluating = session.clock.step_mode in ("EVAL", "PREDICT")
        if not (self._gradients.have_been_seen or is_evaluating) and self._wants_gradients(plan):
            missing.append("gradients")
        losses = session.planner.selection.collections[CollectionKeys.LOSSES]
        names = (layer.name for layer in layers if layer.root is None)
        is_wanted = [name for name in names if plan.request(f"{name}_output_0", "output")]
        if not any(losses.matches(f"{prefix}_0") for prefix in session.layer_counts) and (
            is_wanted or (plan.selection.watched and not is_evaluating)
        ):
            missing.append("losses")
        return missing
