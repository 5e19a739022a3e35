"""Runs a hook's rules as its steps end."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tevent._core.recorder import Recorder
from tevent._session.listener import Listener
from tevent._session.session import Session

if TYPE_CHECKING:
    from tevent.hook._rule_runner import RuleRunner


def checked_specs(value: object) -> list[object]:
    """One rule, or several. Their faults show now, though they are bound at the first step."""
    specs = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    if specs:
        from tevent.rules._specs import check_spec

        for spec in specs:
            check_spec(spec)
    return specs


class Rules(Listener):
    """Each attempt has a runner of its own. `stop` takes the reason for which a rule wants one."""

    def __init__(self, session: Session, specs: list[object], stop: Callable[[str], None]) -> None:
        self._sink, self._specs, self._stop = session.sink, specs, stop
        self._runner: RuleRunner | None = None

    def attempt_began(self) -> None:
        from tevent.hook._rule_runner import RuleRunner  # only a hook with rules pays for it

        recorder, writer = self._sink.recorder, self._sink.attempt.writer
        if writer and isinstance(recorder, Recorder):
            attempt, strict = self._sink.attempt, self._sink.strict
            self._runner = RuleRunner(
                self._specs, writer, recorder, self._stop, strict, lambda: not attempt.shards_only
            )

    def between_steps(self) -> None:
        if self._runner:
            self._runner.check()

    def attempt_ending(self, failed: bool) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.finish()
