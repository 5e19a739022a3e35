"""Works out `train_step`, which smdebug does not store."""

from __future__ import annotations


class TrainSteps:
    """Counts the TRAIN steps that came before each saved step of one worker."""

    def __init__(self) -> None:
        self._trained = 0
        """How many there have been at least, up to and including the last saved step."""
        self._exact_at: tuple[int, str, int] | None = None
        """That step, if the count is exact."""

    def at(self, step: int, mode: str, mode_step: int) -> int | None:
        """The count, or None if unsaved steps leave it open. Give the steps in order."""
        if mode == "TRAIN":
            self._trained, self._exact_at = mode_step + 1, (step, mode, mode_step)
            return mode_step
        # A step of mode GLOBAL may or may not have trained.
        is_exact = mode != "GLOBAL" and self._has_no_room_for_more(step, mode, mode_step)
        self._exact_at = (step, mode, mode_step) if is_exact else None
        return self._trained if is_exact else None

    def _has_no_room_for_more(self, step: int, mode: str, mode_step: int) -> bool:
        """Whether every unsaved step, since the start or the last saved one, was of this mode."""
        if step - mode_step == self._trained:
            return True
        if self._exact_at is None:
            return False
        last, last_mode, last_mode_step = self._exact_at
        return step - last == (mode_step - last_mode_step if mode == last_mode else 1)
