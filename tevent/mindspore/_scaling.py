"""Finds the loss scale of a backward pass, and whether its update has been skipped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mindspore import amp, nn

from tevent.adapter import Session


class Scaling:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.registered: Any = None
        self.used: Any = None
        """The scale, as a parameter, of the scaler that has scaled since the last pass."""
        self.has_overflowed = False
        """Whether MindSpore's own check has found the last pass's gradients not finite."""
        self.scale = 1.0
        self._read: Callable[[], Any] | None = None
        self._saved_at = -1

    @property
    def is_on(self) -> bool:
        return self._read is not None

    def pass_ended(self, training_cell: Any) -> None:
        """A training cell comes first, since it changes its scale without telling its manager."""
        source, self.used = self.used, None
        if isinstance(training_cell, nn.TrainOneStepWithLossScaleCell):
            source = training_cell.scale_sense
        elif training_cell is not None and training_cell.sens != 1:
            source = training_cell.sens
        elif source is None and isinstance(self.registered, amp.LossScaleManager):
            source = self.registered.get_loss_scale
        elif source is None and self.registered is not None:
            source = self.registered.scale_value
        self.follow(source)

    def follow(self, source: Any) -> None:
        """`source` is the scale, a function that gives it, or None."""
        self._read = source if source is None or callable(source) else lambda: source
        self.scale = float(self._read()) if self._read else 1.0
        if self._read and self._saved_at != self._session.clock.step:
            self._saved_at = self._session.clock.step
            self._session.save_scalar("loss_scale", self.scale)

    def has_skipped(self) -> bool:
        """Only for a pass that no update has followed. A scaler backs off when it skips."""
        return self.has_overflowed or bool(self._read and float(self._read()) < self.scale)
