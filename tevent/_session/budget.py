"""Keeps what recording costs to a share of the training time, by leaving out steps.

Each kind of tensor has a stride, and is recorded at the steps of a mode whose number is a multiple
of it. Strides are powers of two, so ranks and runs whose strides differ still meet at the longer.
"""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tevent._core.oddities import Oddities
from tevent._core.recorder import Recorder
from tevent._session.clock import Clock
from tevent._session.listener import Listener
from tevent._session.plan import Plan
from tevent._session.planner import Planner
from tevent._session.sink import Sink
from tevent._session.stopwatch import Stopwatch
from tevent._store.format import FROZEN

BUDGET = 0.02
"""The default share."""
FULL_STEPS = 8
"""How many steps are recorded in full: a mode's first, and those after anything odd."""

# One number, the level, gives all strides. Each kind's is 2 ** (level - its lead).
_LEADS = {
    **dict.fromkeys(("input", "output", "activation_gradient", "update", "optimizer_state"), 0),
    **dict.fromkeys(("parameter", "buffer"), 1),
    "gradient": 2,
}
_HIGHEST_LEVEL = 20
_EARLY_STEPS, _CHEAP_SECONDS = 512, 0.005  # what a full step may cost, to be added among those
_AIM = 3 / 4  # of the budget; no timer sees the calls of hooks, or the caches that they empty
_LEAST_SHARE = 1 / 8  # of the budget, for tensors, even if the losses alone cost all of it
_STRETCH_SHARE = 1 / 4  # of the budget, for the steps after something odd
_REPAYMENT_SECONDS = 10.0
_SECONDS_BETWEEN_LOOKS = 0.25


@functools.cache
def strides_at(level: int) -> Mapping[str, int]:
    strides = {kind: 1 << max(0, level - lead) for kind, lead in _LEADS.items()}
    return {**strides, FROZEN: max(64, 8 * strides["parameter"])}


@functools.cache
def _thinned(level: int, divisor: int) -> frozenset[str]:
    """The kinds that a step leaves out, if this is the highest power of two in its number."""
    return frozenset(kind for kind, stride in strides_at(level).items() if stride > divisor)


class _Session(Protocol):
    clock: Clock
    sink: Sink
    planner: Planner
    stopwatch: Stopwatch
    plan: Plan | None

    def record_state(self, name: str, value: float) -> None: ...
    def widen_step(self, kinds: frozenset[str]) -> None: ...


@dataclass
class _Pace:
    """What one mode's steps take, and how they are thinned."""

    full_until: int
    level: int = 0
    thrift: int = 0
    """By how many powers of two the early strides are longer, since recording is dear."""
    seconds: float = 0.0
    steps: int = 0
    """The training time and the steps since the last look."""
    steps_between_looks: int = 0
    costs: defaultdict[int, deque[float]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=5))
    )
    """The seconds of the latest steps that recorded tensors, by the least lead of their kinds."""

    def cost_of_step(self, level: int) -> float:
        """The mean. A sort of step that has not been timed is taken to cost as the fuller one."""
        mean = cost = earlier_share = 0.0
        for lead in range(3):
            cost = statistics.median(self.costs[lead] or [cost])
            share = 2.0 ** -max(0, level - lead)
            mean, earlier_share = mean + cost * (share - earlier_share), share
        return mean


class Budget(Listener):
    """Times the steps, and chooses the strides. It stores them as states, for readers.

    Args:
        session: The hook's session.
        share: Of the training time. It covers the hook's time in the script's threads, its waits
            for the store, and the CPU time of its own threads.
    """

    def __init__(self, session: _Session, share: float) -> None:
        self._session, self._clock, self.share = session, session.clock, share
        self._has_begun = self._had_nonfinite_loss = False
        self._reset()

    def attempt_began(self) -> None:
        self._reset()
        if not self._has_begun:  # setting up is paid back, like tensors and unlike a steady cost
            self._has_begun = True
            self._spent = self._spent_on_tensors = self._session.stopwatch.seconds
        if writer := self._session.sink.attempt.writer:
            writer.keep_closing_short(self.share * (1 - _AIM))

    def _reset(self) -> None:
        self.oddities = Oddities()
        if isinstance(recorder := self._session.sink.recorder, Recorder):
            recorder.oddities = self.oddities
        self._paces: dict[str, _Pace] = {}
        self._stored: dict[str, Mapping[str, int]] = {}
        """By mode, the strides that the run shows."""
        self._widened: tuple[int, Mapping[str, int]] | None = None
        """A step that was filled in midway, with the strides that describe it."""
        self._mark = time.monotonic(), self._session.stopwatch.seconds, self._clock.step
        self._lead: int | None = None
        self._trained = self._spent = self._spent_on_tensors = self._next_stretch = 0.0
        self._given_up = 0.0
        """Savings beyond a few steps' worth, as from a pause, are not spent later."""

    def _pace(self, mode: str, mode_step: int) -> _Pace:
        if (pace := self._paces.get(mode)) is None:
            pace = self._paces[mode] = _Pace(mode_step + FULL_STEPS)
        return pace

    def _level(self, mode: str, mode_step: int) -> int:
        pace = self._pace(mode, mode_step)
        if mode_step < pace.full_until:
            return 0
        if mode != "TRAIN" or mode_step > _EARLY_STEPS:
            return pace.level
        # A short run must show its course too, so a cheap stride is at most half the steps so far.
        return min(pace.level, mode_step.bit_length() - 2 + pace.thrift)

    def thinned(self, mode: str, mode_step: int) -> frozenset[str]:
        """The kinds that are left out of a step."""
        return _thinned(self._level(mode, mode_step), mode_step & -mode_step or 1 << 62)

    @property
    def has_seen_nonfinite_loss(self) -> bool:
        return self._had_nonfinite_loss or self.oddities.has_nonfinite_loss

    def quiet_steps(self) -> int:
        """How many steps after the open one record no tensor, and need not be shown to this."""
        mode = self._clock.step_mode
        step = self._clock.counters[mode]
        strides, pace = strides_at(self._level(mode, step)), self._paces[mode]
        if self._stored.get(mode) is not strides:
            return 0
        return min(-step % strides["gradient"] - 1, pace.steps_between_looks)

    def react(self) -> None:
        """After a loss: if it is the first that is not finite, records what is left of its step."""
        clock, oddities = self._clock, self.oddities
        if oddities.has_nonfinite_loss and clock.in_step and not clock.has_updated:
            step = clock.counters[clock.step_mode]
            strides = strides_at(self._level(clock.step_mode, step))
            late = dict.fromkeys(("parameter", "gradient", "update", "optimizer_state", FROZEN), 1)
            self._widened = clock.step, {**strides, **late}
            self._session.widen_step(frozenset(late))

    def any_step_ending(self) -> None:
        session, clock = self._session, self._clock
        mode, plan = clock.step_mode, session.plan
        if not (session.sink.recorder and session.planner.selection.is_thinned):
            return
        step = clock.counters[mode]
        strides = strides_at(self._level(mode, step))
        if self._widened and self._widened[0] == clock.step:
            strides = self._widened[1]
        if self._stored.get(mode) is not strides:
            self._stored[mode] = strides
            for kind, stride in strides.items():
                session.record_state(f"stride/{kind}", stride)
        if plan:
            kept = (lead for kind, lead in _LEADS.items() if kind not in plan.thinned)
            self._lead = min(kept, default=None)

    def between_steps(self) -> None:
        clock, (then, in_hook_then, step_then) = self._clock, self._mark
        if (pace := self._paces.get(clock.step_mode)) is None:
            return
        now, in_hook, _ = self._mark = time.monotonic(), self._session.stopwatch.seconds, clock.step
        spent = in_hook - in_hook_then
        trained = now - then - spent
        self._trained, self._spent = self._trained + trained, self._spent + spent
        pace.seconds, pace.steps = pace.seconds + trained, pace.steps + clock.step - step_then
        if self._lead is not None:
            pace.costs[self._lead].append(spent)
            self._spent_on_tensors, self._lead = self._spent_on_tensors + spent, None
        following = clock.counters[clock.step_mode] + 1
        if following == pace.full_until or pace.seconds >= _SECONDS_BETWEEN_LOOKS:
            self._choose_level(pace)
        if self.oddities.is_odd:
            self._begin_stretch(pace)

    def _choose_level(self, pace: _Pace) -> None:
        """Tensors get what the rest leaves of the budget, less a part of any overspending."""
        if not (writer := self._session.sink.attempt.writer) or min(pace.steps, pace.seconds) <= 0:
            return
        share, background = self.share * _AIM, writer.background_seconds
        factor = 1 + background / self._spent if self._spent else 1  # it follows the hook's work
        seconds = max(_REPAYMENT_SECONDS, 4 * factor * pace.cost_of_step(0) / share)
        balance = share * self._trained - self._spent - background
        self._given_up = max(self._given_up, balance - share * seconds / 4)
        rest = factor * (self._spent - self._spent_on_tensors) / self._trained
        room = share - rest + (balance - self._given_up) / seconds
        room = max(room, share * _LEAST_SHARE) / factor
        step_seconds = pace.seconds / pace.steps
        dearness = max(1, pace.cost_of_step(0) / _CHEAP_SECONDS) * max(1, BUDGET / self.share)
        pace.thrift = _HIGHEST_LEVEL if writer.is_falling_behind else math.ceil(math.log2(dearness))
        # One level down at a time, since a pause makes the steps seem long.
        level = max(0, pace.level + (1 if writer.is_falling_behind else -1))
        while level < _HIGHEST_LEVEL:
            margin = 1.2 if level == pace.level else 1  # so that it does not change at every look
            if pace.cost_of_step(level) <= margin * room * step_seconds:
                break
            level += 1
        pace.level, pace.seconds, pace.steps = min(level, _HIGHEST_LEVEL), 0.0, 0
        pace.steps_between_looks = int(4 * _SECONDS_BETWEEN_LOOKS / step_seconds)

    def _begin_stretch(self, pace: _Pace) -> None:
        """Stretches are spaced to fit the budget, except that a non-finite loss always gets one."""
        oddities, counters = self.oddities, self._clock.counters
        is_urgent = oddities.has_nonfinite_loss
        self._had_nonfinite_loss |= is_urgent
        oddities.is_odd = oddities.has_nonfinite_loss = False
        step = counters[self._clock.step_mode]
        if is_urgent or (self._trained >= self._next_stretch and step >= pace.full_until):
            pace.full_until = step + 1 + FULL_STEPS
            cost = FULL_STEPS * pace.cost_of_step(0)
            self._next_stretch = self._trained + cost / (self.share * _STRETCH_SHARE)
