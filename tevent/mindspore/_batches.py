"""Makes each batch of a `Model` a step, and keeps what its other callbacks evaluate out of it."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor, nn

from tevent.adapter import Session, leaves_of_type
from tevent.mindspore._names import class_name, unwrapping
from tevent.mindspore._networks import Networks
from tevent.mindspore._taps import Tapped, is_differentiating


class Batches(Tapped):
    """It hears of a call before `Cells` does, so that the clock knows the call's mode."""

    def __init__(self, session: Session, networks: Networks) -> None:
        super().__init__(session, networks)
        self._runs = 0
        """How many calls of a `Model` with the callback are under way."""
        self._cell: Any = None
        """What the `Model` calls for this batch, until that has returned."""
        self._loss: Any = None
        self._mode, self._is_inside = "TRAIN", False

    def run_began(self) -> None:
        self._runs += 1

    def run_ended(self) -> None:
        self._runs, self._cell, self._loss = self._runs - 1, None, None

    def begin(self, mode: str, cell: Any, loss: Any) -> None:
        """`loss` is a loss cell or `"loss"`, or None if the cell's first output is no loss."""
        self._mode, self._cell, self._loss = mode, cell, loss
        self.session.clock.mode_named(mode)
        self.session.begin_step(None)

    def end(self, outputs: Any) -> None:
        if self._loss is not None:
            self._record_loss(self._loss, outputs)
        self._cell = self._loss = None

    def cell_called(self, cell: Any, args: Any, kwargs: Any) -> None:
        clock = self.session.clock
        if not self._runs or self._is_inside:
            return
        if cell is self._cell:
            self._is_inside = True
            if not clock.explicit:  # a callback has evaluated since the batch began
                self.begin(self._mode, cell, self._loss)
        elif not (is_differentiating() or isinstance(cell, nn.TrainOneStepCell)):
            is_foreign = self._cell is None or not cell.training
            if is_foreign and self._holds_network(cell):
                clock.mode_named("EVAL")
                clock.explicit = False  # each call is a step, until the next batch

    def cell_returned(self, cell: Any, output: Any) -> None:
        if cell is self._cell:  # another callback may evaluate before the batch's end is reported
            self._is_inside = False
            self.end(output)
        elif self._runs and isinstance(cell, nn.WithEvalCell) and self._holds_network(cell):
            self._record_loss(cell._loss_fn, output)

    def cell_left(self, cell: Any) -> None:
        self._is_inside &= cell is not self._cell

    def _holds_network(self, cell: Any) -> bool:
        layers = map(self._networks.layer_of, unwrapping(cell))
        return any(layer and layer.root for layer in layers)

    def _record_loss(self, loss: Any, outputs: Any) -> None:
        """The loss comes first among the outputs. In PyNative mode the hook has seen it already."""
        name = class_name(loss) if isinstance(loss, nn.Cell) else "loss"
        if not self.session.layer_counts.get(f"{name}_output"):
            self.session.record_result(name, leaves_of_type(outputs, Tensor)[:1])
