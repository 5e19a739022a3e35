"""Runs a hook's rules as its steps end. Only a hook that has rules imports this."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence

from tevent._core.recorder import Recorder
from tevent._logging import get_logger
from tevent._store.liveness import HEARTBEAT_SECONDS
from tevent._store.write.writer import RunWriter
from tevent._warnings import warn_safely
from tevent.exceptions import InsufficientInformationForRuleInvocation, StopTraining
from tevent.rules import Rule
from tevent.rules._builtin.base import BuiltIn
from tevent.rules._driver import Cursor
from tevent.rules._specs import rule_from
from tevent.trials._own_trial import OwnTrial

STEPS_BEFORE_DOUBT = 1000


class RuleRunner:
    """For one attempt. With `strict`, a rule's own error reaches the training loop."""

    def __init__(
        self,
        specs: Sequence[object],
        writer: RunWriter,
        recorder: Recorder,
        stop: Callable[[str], None],
        strict: bool,
    ) -> None:
        self._writer, self._recorder, self._stop, self._strict = writer, recorder, stop, strict
        self._trial = OwnTrial(writer, stop)
        rules = [rule_from(spec, self._trial) for spec in specs]
        self._inside = [rule for rule in rules if not rule._FROM_OUTSIDE]
        self._outside = [rule for rule in rules if rule._FROM_OUTSIDE and not writer.start.rank]
        self._failed: set[int] = set()
        self._doubted: set[int] = set()
        self._boundaries = 0
        self._yet_to_recall = [r for r in self._inside if isinstance(r, BuiltIn) and r._RECALLS]
        recorder.start_mirror()

        self._closing, self._follower = threading.Event(), None
        if self._outside:
            self._cursor: Cursor | None = None
            self._follower = threading.Thread(target=self._follow, name="tevent-rules", daemon=True)
            self._follower.start()

    def check(self, may_raise: bool = True) -> None:
        """Evaluates the steps that have ended since the last call."""
        if not (recent := self._trial.recent):
            return
        ended = self._writer.ended
        if steps := recent.advance(self._recorder.take_mirror(), ended):
            self._recall()
            self._run(self._inside, steps, may_raise and self._strict)
        self._boundaries += 1
        if self._boundaries == STEPS_BEFORE_DOUBT:
            for rule in self._inside:
                if lack := rule._lack():
                    self._doubted.add(id(rule))
                    warn_safely(f"rule {rule.rule_name} has checked nothing so far: {lack}")

    def _recall(self) -> None:
        """The last steps before a restart are what the first ones after it are held against,
        unless a seam parts them."""
        rules, self._yet_to_recall = self._yet_to_recall, []
        first_step = self._writer.start.first_step
        if not (rules and first_step) or self._writer.start.seam:
            return
        try:
            for steps in deque(Cursor(self._trial, 0, first_step).arrived(), maxlen=2):
                for rule in rules:
                    rule._verdicts(steps)
        except Exception as error:
            cause = self._writer.folder.describe(error)
            warn_safely(f"the rules go on without the steps before the restart: {cause}")

    def _run(self, rules: list[Rule], steps: list[int], strict: bool = False) -> None:
        for rule in rules:
            try:
                rule._check_steps(steps)
            except StopTraining as stop:
                self._stop(stop.reason)
            except Exception as error:
                if strict:
                    raise
                self._report(rule, error)

    def _report(self, rule: Rule, error: Exception) -> None:
        if id(rule) not in self._failed:
            self._failed.add(id(rule))
            cause = self._writer.folder.describe(error)
            warn_safely(f"rule {rule.rule_name} failed, so some steps go unchecked: {cause}")

    def _follow(self) -> None:
        while not self._closing.wait(min(self._writer.flush_seconds, HEARTBEAT_SECONDS)):
            self._check_stored()

    def _check_stored(self) -> None:
        """For the rules that need every worker's rows, or must run while training hangs."""
        try:
            if self._cursor is None:
                trial = self._trial.open_stored()
                trial.dynamic_refresh = False
                for rule in self._outside:
                    rule_from(rule, trial)
                self._cursor = Cursor(trial, self._writer.start.first_step)
            for steps in self._cursor.poll():
                self._run(self._outside, steps)
        except Exception as error:
            for rule in self._outside:
                self._report(rule, error)

    def finish(self) -> None:
        """Before the writer closes, so that it stores the last firings. Never raises."""
        if not self._trial.recent:
            return
        self.check(may_raise=False)
        self._closing.set()
        if self._follower:
            self._follower.join(HEARTBEAT_SECONDS)
            if not self._follower.is_alive():
                self._writer.flush(HEARTBEAT_SECONDS)
                self._check_stored()
        for rule in (*self._inside, *self._outside) if self._boundaries > 1 else ():
            try:
                rule._conclude()
                if caveat := rule._note():
                    get_logger().warning("rule %s: %s", rule.rule_name, caveat)
            except InsufficientInformationForRuleInvocation as error:
                if id(rule) not in self._doubted:
                    warn_safely(str(error))
            except Exception as error:
                self._report(rule, error)
        self._trial.release()
