"""Warns of the tensors that were due, and that a compiled graph has hidden."""

from __future__ import annotations

from tevent.adapter import Listener, Plan, Session
from tevent.config import CollectionKeys
from tevent.mindspore._cells import Cells
from tevent.mindspore._gradients import Gradients


class HiddenTensors(Listener):
    def __init__(self, session: Session, cells: Cells, gradients: Gradients) -> None:
        self._session, self._cells, self._gradients = session, cells, gradients

    def step_ending(self, plan: Plan) -> None:
        cells, counts = self._cells, self._session.layer_counts
        if cells.has_seen_inside or "compiled" in self._session.sink.warned:
            return
        labels = (root.label for root in cells.roots)
        call_failed = any(f"{n}_input" in counts and f"{n}_output" not in counts for n in labels)
        if not call_failed and (missing := self._missing(plan)):
            self._session.warn_once(
                "compiled",
                f"{' and '.join(missing)} are not recorded, since graph mode and jit hide them; "
                "PyNative mode shows them, and record_gradients() and record_tensor_value() take "
                "what a graph returns",
            )

    def _missing(self, plan: Plan) -> list[str]:
        """Asks for every name, so that the collections do not also warn of matching nothing."""
        session, cells, missing = self._session, self._cells, []
        inner = (name for name, cell in cells.layers.values() if cells.is_inner(cell))
        sides = "input", "output"
        if [n for n in inner for side in sides if plan.request(f"{n}_{side}_0", side)]:
            missing.append("the inputs and outputs of inner cells")
        names = (name for name, _ in cells.parameters.values())
        is_evaluating = session.clock.step_mode in ("EVAL", "PREDICT")
        if not (self._gradients.have_been_seen or is_evaluating) and [
            name for name in names if plan.request(f"gradient/{name}", "gradient")
        ]:
            missing.append("gradients")
        losses = session.planner.selection.collections[CollectionKeys.LOSSES]
        names = (type(loss).__name__ for loss in cells.losses)
        if not any(losses.matches(f"{prefix}_0") for prefix in session.layer_counts) and [
            name for name in names if plan.request(f"{name}_output_0", "output")
        ]:
            missing.append("losses")
        return missing
