"""What `tevent.watch` prints: where the run goes, and at the end its cost and its findings."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tevent._store.files.folder import RunFolder
from tevent._warnings import say

if TYPE_CHECKING:
    from tevent.trials import Trial

_LONGEST_SECONDS = 10.0
_SHORT_STEPS, _SHORT_SECONDS = 1000, 30.0
_MOST_FINDINGS = 5
# The rules may take this share of the run's time, within these bounds. The rest estimates theirs.
_RULES_SHARE, _RULES_SECONDS = 0.0025, (0.2, 3.0)
_SECONDS_PER_STEP, _SECONDS_PER_ROW = 30e-6, 1e-6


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


def _cost(trial: Trial, budget: float | None) -> Iterator[str]:
    from tevent.trials._descriptions import cost_lines
    from tevent.trials.trial import run_of

    if not (costs := trial.costs):
        return
    yield f"recording cost {cost_lines(costs)['cost']}"
    worst = max(costs.values(), key=_share)
    if budget is not None and round(_share(worst), 3) > budget:
        line = f"that is {_share(worst):.1%} in all, over the budget of {budget * 100:g}%"
        is_short = (
            run_of(trial).last_step() < _SHORT_STEPS and (worst["elapsed"] or 0) < _SHORT_SECONDS
        )
        yield line + ": the run was short, and its first steps are recorded in full" * is_short


def _findings(trial: Trial, look: str) -> Iterator[str]:
    from tevent.trials._descriptions import firing
    from tevent.trials.trial import run_of

    run = run_of(trial)
    rows = sum(writer.head.last_seq for writer in run.writers.values())
    elapsed = max((cost["elapsed"] or 0 for cost in run.costs().values()), default=0)
    allowed = min(max(_RULES_SHARE * elapsed, _RULES_SECONDS[0]), _RULES_SECONDS[1])
    if is_small := run.last_step() * _SECONDS_PER_STEP + rows * _SECONDS_PER_ROW <= allowed:
        from tevent.rules._run_check import explain

        judgement = explain(trial)
        examination, firings = judgement.examination, [each[0] for each in judgement.by_rule()]
    else:
        from tevent.analysis._nonfinite import examine

        examination, firings = examine(trial), run.firings()[:1]
    found = [examination.first.headline] if examination.first else []
    found += [*examination.unrecorded, *(firing(vars(each)) for each in firings)]
    yield from found[:_MOST_FINDINGS]
    if not is_small:
        yield f"to save time, only NaN and Inf were looked for; for all rules: {look}"
    elif found:
        yield f"for more: {look}"


def summarise(folder: RunFolder, budget: float | None) -> None:
    """It reads in another thread, so that a store which hangs cannot hold up the job."""
    from tevent.trials.trial import create_trial, run_of

    look, deadline = command("explain", folder), time.monotonic() + _LONGEST_SECONDS
    lines: list[str] = []
    is_done = False

    def read() -> None:
        nonlocal is_done
        with contextlib.suppress(Exception):
            trial = create_trial(folder.address[0], storage_options=folder.address[1], timeout=0)
            trial.dynamic_refresh = False
            # A thread that is still in pyarrow when Python exits can abort the process.
            run_of(trial).reader.folder.deadline = deadline
            lines.extend(_cost(trial, budget))
            lines.extend(_findings(trial, look))
            is_done = time.monotonic() < deadline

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
    for line in [*lines, *[f"the run could not be checked here: {look}"] * (not is_done)]:
        say(line)
