"""Runs a hook's rules as its steps end. Only a hook that has rules imports this."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence

from tevent._core.recorder import Recorder
from tevent._store.liveness import HEARTBEAT_SECONDS
from tevent._store.write.writer import RunWriter
from tevent._warnings import warn_safely
from tevent.exceptions import InsufficientInformationForRuleInvocation, StopTraining
from tevent.rules import Rule
from tevent.rules._builtin.base import BuiltIn, chunks
from tevent.rules._driver import Driver
from tevent.rules._specs import rule_from
from tevent.trials._own_trial import OwnTrial
from tevent.trials.trial import run_of

STEPS_BEFORE_DOUBT = 1000


class RuleRunner:
    """The rules of one attempt. With `strict`, a rule's own error reaches the training loop.

    Most rules run on the training thread, and read the newest steps from memory. Those that need
    every worker's rows, or must run while training hangs, follow the stored run on a thread of
    rank 0.
    """

    def __init__(
        self,
        specs: Sequence[object],
        writer: RunWriter,
        recorder: Recorder,
        stop: Callable[[str], None],
        strict: bool,
        sees_all: Callable[[], bool],
    ) -> None:
        self._writer, self._recorder, self._stop, self._strict = writer, recorder, stop, strict
        self._sees_all = sees_all  # a rank that stores only shards lacks data for a good reason
        self._trial = trial = OwnTrial(writer, stop)
        rules = [rule_from(spec, trial) for spec in specs]
        inside = [rule for rule in rules if not rule._FROM_OUTSIDE]
        outside = [rule for rule in rules if rule._FROM_OUTSIDE and writer.leads]
        self._inside = Driver(trial, inside, on_error=self._on_error)
        self._outside = Driver(trial, outside, writer.start.first_step, on_error=self._on_error)
        self._boundaries = 0
        self._must_recall = writer.start.first_step > 0 and not writer.start.seam
        if inside:
            recorder.start_mirror()

        self._closing = threading.Event()
        self._follower = threading.Thread(target=self._follow, name="tevent-rules", daemon=True)
        if outside:
            self._follower.start()

    def check(self) -> None:
        """Judges the steps that have ended since the last call."""
        if not (recent := self._trial.recent):
            return
        ended = self._writer.ended
        if self._inside.rules and (steps := recent.advance(self._recorder.take_mirror(), ended)):
            if self._must_recall:
                self._recall()
            self._inside.feed(steps)
        self._boundaries += 1
        for rule in self._inside.rules if self._boundaries == STEPS_BEFORE_DOUBT else ():
            if self._sees_all() and (lack := rule._lack()):
                rule._ledger.lack = lack
                warn_safely(f"rule {rule.rule_name} has checked nothing so far: {lack}")

    def finish(self) -> None:
        """Call this once, before the writer closes, so that the last firings are stored. It never
        raises."""
        self._strict = False
        self.check()
        self._closing.set()
        if self._outside.rules:
            self._follower.join(HEARTBEAT_SECONDS)
            if self._follower.is_alive():
                names = " and ".join(rule.rule_name for rule in self._outside.rules)
                warn_safely(
                    f"the last steps of {self._writer.folder.url} are unchecked by {names}, which "
                    "had yet to judge earlier ones; `tevent check` judges them all"
                )
            else:
                self._writer.flush(HEARTBEAT_SECONDS)
                self._check_stored()
        if self._boundaries > 1:
            self._inside.finish()
            if not self._follower.is_alive():  # or it may still be judging
                self._outside.finish()
        self._trial.release()

    def _recall(self) -> None:
        """Shows the rules the last steps before a restart, as a baseline for the first after it."""
        self._must_recall = False
        if not (rules := [r for r in self._inside.rules if isinstance(r, BuiltIn) and r._RECALLS]):
            return
        try:
            earlier = chunks(run_of(self._trial), 0, self._writer.start.first_step)
            for steps in deque(earlier, maxlen=2):
                for rule in rules:
                    rule._verdicts(steps)
        except Exception as error:
            cause = self._writer.folder.describe(error)
            warn_safely(f"the rules go on without the steps before the restart: {cause}")

    def _on_error(self, rule: Rule, error: Exception) -> None:
        """Warns once that a rule lacks data, and once that it has failed."""
        if isinstance(error, StopTraining):
            self._stop(error.reason)
        elif self._strict and not rule._FROM_OUTSIDE:
            raise error
        elif isinstance(error, InsufficientInformationForRuleInvocation):
            if self._sees_all() and not rule._ledger.lack:
                warn_safely(str(error))
            rule._ledger.lack = error.message
        elif not rule._ledger.error:
            rule._ledger.error = cause = self._writer.folder.describe(error)
            warn_safely(f"rule {rule.rule_name} failed, so some steps go unchecked: {cause}")

    def _follow(self) -> None:
        while not self._closing.wait(min(self._writer.flush_seconds, HEARTBEAT_SECONDS)):
            self._check_stored()

    def _check_stored(self) -> None:
        driver = self._outside
        try:
            if driver.trial is self._trial:  # the stored run has not been opened yet
                driver.trial = self._trial.open_stored()
                driver.trial.dynamic_refresh = False
                for rule in driver.rules:
                    rule._bind_trial(driver.trial)
            driver.poll()
        except Exception as error:
            for rule in driver.rules:
                self._on_error(rule, error)
