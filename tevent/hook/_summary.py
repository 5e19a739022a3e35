"""What `tevent.watch` prints: where the run goes, and at the end its cost and its findings."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tevent._store.files.folder import RunFolder
from tevent._warnings import say

if TYPE_CHECKING:
    from tevent._session.session import Session
    from tevent.trials import Trial

_LONGEST_SECONDS, _SECONDS_FOR_RANKS = 10.0, 3.0
_TRIAL_STEPS, _SHORT_STEPS, _SHORT_SECONDS = 100, 1000, 30.0
_MOST_FINDINGS, _MOST_LACKS = 3, 2
# Reading may take this share of the run's time, within these bounds. The rest estimates its time.
_SHARE, _SECONDS, _LEAST_SECONDS_IF_SLOW = 0.005, (1.0, 4.0), 0.25
_SECONDS_TO_START, _SECONDS_PER_ROW = 0.03, 0.6e-6
_COMMONPLACE = re.compile("validation|rank|standard loss|too short|only tevent.watch")
"""In the reasons for a lack that the user need not or cannot mend."""


class _NoPandas:
    """pyarrow imports pandas if it can, which takes longer than all else here."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> None:
        if name == "pandas" and threading.current_thread().name == "summary":
            raise ImportError(name)


def command(name: str, folder: RunFolder) -> str:
    return f"tevent {name} {shlex.quote(os.path.expanduser(folder.url))}"


def _share(cost: dict[str, float | None]) -> float:
    spent = sum(cost[name] or 0 for name in ("recording", "waiting", "background"))
    return spent / (cost["elapsed"] or 1)


def _await_other_ranks(trial: Trial) -> None:
    """They close at about the same time, and until then their last steps are missing."""
    from tevent.trials.trial import run_of

    run, end = run_of(trial), time.monotonic() + _SECONDS_FOR_RANKS
    while len(run.workers()) > 1 and trial.status == "running" and time.monotonic() < end:
        time.sleep(0.5 if run.reader.folder.is_remote else 0.05)
        run.refresh(force=True)


def _cost(trial: Trial, budget: float | None) -> Iterator[str]:
    from tevent.trials._descriptions import cost_lines
    from tevent.trials.trial import run_of

    ended = {w.start.worker for w in run_of(trial).current_writers() if w.head.status != "running"}
    if not (costs := {worker: cost for worker, cost in trial.costs.items() if worker in ended}):
        return
    yield f"recording cost {cost_lines(costs)['cost']}"
    worst = max(costs.values(), key=_share)
    if budget is not None and round(_share(worst), 3) > budget:
        line = f"that is {_share(worst):.1%} in all, over the budget of {budget * 100:g}%"
        is_short = (
            run_of(trial).last_step() < _SHORT_STEPS and (worst["elapsed"] or 0) < _SHORT_SECONDS
        )
        yield line + ": the run was short, and its first steps are recorded in full" * is_short


def _findings(trial: Trial, look: str, allowed: float) -> Iterator[str]:
    from tevent.analysis._diagnosis.diagnosis import Diagnosis
    from tevent.analysis._nonfinite import examine
    from tevent.rules._findings import finding_lines, lack_sentences
    from tevent.rules._judgement import Judgement
    from tevent.trials.trial import run_of

    run = run_of(trial)
    found = Judgement(stored=run.firings())
    if fits := _SECONDS_TO_START + run.row_count() * _SECONDS_PER_ROW <= allowed:
        (diagnosis := Diagnosis(trial)).read()
        found.findings = diagnosis.findings(is_over=trial.status != "running")
        found.unchecked = _notable(diagnosis.unchecked, run.last_step())
    else:
        found.examination = examine(trial)
    yield from finding_lines(found.findings[:_MOST_FINDINGS], sys.stderr)
    yield from (faults := found.other_faults())[:_MOST_FINDINGS]
    if lacks := lack_sentences(found):
        more = ["and more"] * (len(lacks) > _MOST_LACKS)
        yield f"not checked: {'; '.join(lacks[:_MOST_LACKS] + more)}"
    if trial.status == "running":
        yield f"other ranks had yet to close; for the whole run: {look}"
    elif not fits:
        yield f"to save time, only NaN and Inf were looked for; for the diagnosis: {look}"
    elif found.findings or faults:
        yield f"for more: {look}"


def _notable(unchecked: dict[str, str], last_step: int) -> dict[str, str]:
    """Leaves out what most runs lack, and all that a mere trial of the script does."""
    if last_step < _TRIAL_STEPS:
        return {}
    return {kind: lack for kind, lack in unchecked.items() if not _COMMONPLACE.search(lack)}


def summarise(session: Session, budget: float | None) -> None:
    """It reads in another thread, so that a store which hangs cannot hold up the job."""
    from tevent.trials.trial import create_trial, run_of

    folder, writer = session.attempt.folder, session.attempt.writer
    look, deadline = command("explain", folder), time.monotonic() + _LONGEST_SECONDS
    is_spoilt = bool(session.budget and session.budget.has_seen_nonfinite_loss)
    lines: list[str] = []
    is_done = False

    def read() -> None:
        nonlocal is_done
        with contextlib.suppress(Exception):
            trial = create_trial(folder.address[0], storage_options=folder.address[1], timeout=0)
            trial.dynamic_refresh = False
            # A thread that is still in pyarrow when Python exits can abort the process.
            (stored := run_of(trial).reader.folder).deadline = deadline
            _await_other_ranks(trial)
            lines.extend(_cost(trial, budget))
            elapsed = max((cost["elapsed"] or 0 for cost in trial.costs.values()), default=0)
            brief = max(_SHARE * elapsed, _LEAST_SECONDS_IF_SLOW)
            allowed = min(max(brief, _SECONDS[0]), _SECONDS[1])
            # A store that was slow to take the run is slow to give it back, at the budget's cost.
            if budget and writer and writer.store_seconds > 2 * brief and not is_spoilt:
                allowed = min(allowed, brief)
                stored.deadline = min(deadline, time.monotonic() + allowed)
            lines.extend(_findings(trial, look, allowed))
            is_done = time.monotonic() < stored.deadline

    if not threading.main_thread().is_alive():  # only at exit, since pyarrow remembers a refusal
        sys.meta_path.insert(0, _NoPandas)
    thread = threading.Thread(target=read, name="summary", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # some versions of Python start none at exit
        read()
    else:
        thread.join(1.2 * _LONGEST_SECONDS)
    if _NoPandas in sys.meta_path:
        sys.meta_path.remove(_NoPandas)
    unread = f"{'a loss was NaN or Inf, but ' * is_spoilt}the run could not be checked here: {look}"
    for line in [*lines, *[unread] * (not is_done)]:
        say(line)
