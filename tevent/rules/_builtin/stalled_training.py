"""The rule on a job that has gone quiet."""

from __future__ import annotations

import math
import time

import numpy as np

from tevent.config._validators import Flag, Magnitude
from tevent.rules._builtin.base import BuiltIn, crossing
from tevent.trials._rows import Rows
from tevent.trials._run import RUNNING, STALLED
from tevent.trials.trial import run_of


class StalledTrainingRule(BuiltIn):
    """Fires once for each long silence, past or present, and as soon as a writer is found dead.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        threshold: How many seconds may pass without a new tensor.
        stop_training_on_fire: Whether to add the action "stoptraining".
        training_job_name_prefix: smdebug's; it has no effect.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(StalledTrainingRule(trial, threshold=600), end_step=1000)
    """

    _FROM_OUTSIDE = True
    _COVERS_THE_RUN = False

    threshold: Magnitude = 1800
    stop_training_on_fire: Flag = False
    training_job_name_prefix: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop_training_on_fire:
            self._actions._add("stoptraining")

    def _begin(self) -> None:
        self._since = time.time()
        self._last_step, self._last_time, self._last_attempt = -1, math.nan, -1
        self._told_of: float | None = None
        """When the silence began that last fired, so that it does not fire again as it ends."""

    def _judge(self, rows: Rows) -> None:
        if len(rows):
            self._judge_pauses(rows)
        else:  # the driver has found nothing new
            self._judge_present()

    def _judge_pauses(self, rows: Rows) -> None:
        writers, codes = run_of(self.base_trial).writers, rows["writer"]
        starts = [writers[id].start for id in rows.source.labels["writer"].texts]
        attempts = np.array([start.attempt for start in starts])[codes]
        # A scalar may carry an older timestamp of the user's.
        times = np.maximum(rows["time"], np.array([start.time for start in starts])[codes])
        times = np.fmax.accumulate(np.append(self._last_time, times))
        pauses = np.diff(times)
        fires = (pauses > self.threshold) & (np.diff(attempts, prepend=self._last_attempt) == 0)
        fires &= times[:-1] != self._told_of
        words = "came after {:.1f} s without a new tensor, over {:g} s"
        self._fire_where(rows, fires, crossing(pauses, self.threshold, words))
        self._last_step, self._last_time = int(rows["step"][-1]), float(times[-1])
        self._last_attempt = int(attempts[-1])

    def _judge_present(self) -> None:
        run = run_of(self.base_trial)
        if run.status not in (RUNNING, STALLED):
            return
        self._judged += 1
        current, dead = run.current_writers(), run.dead_writers()
        began = max((writer.start.time for writer in current), default=self._since)
        newest = float(np.fmax(self._last_time, began))
        if time.time() - newest > self.threshold or dead:  # look into the open step as well
            times = run.read(["time"], steps=(self._last_step + 1, math.inf))["time"]
            newest = max(newest, float(times.max(initial=0)))
        silence = time.time() - newest
        if newest == self._told_of or not (dead or silence > self.threshold):
            return
        self._told_of = newest
        step = max([self._last_step, 0, *(writer.start.first_step for writer in current)])
        slowest = min(dead or current, key=lambda writer: writer.last_ended_step, default=None)
        words = f"over {self.threshold:g} s" if not dead else "and the job died without closing"
        words = f"no tensor has come for {silence:.1f} s, {words}"
        worker = slowest.start.worker if slowest else None
        self._fire(step, None, worker, (silence, self.threshold, words))

    def _finish(self) -> None:
        self._judge_present()

    def _cross_seam(self, seam: int) -> None:
        """The history may stay, since no pause is measured between two attempts anyway."""

    def _lack(self) -> str | None:
        return None if self._judged else "the run has ended without a saved tensor"
