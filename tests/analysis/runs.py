"""Runs written row by row, for cases that a real job cannot be made to produce on cue."""

import numpy as np

import tevent
from tests.runs import every_step
from tevent._core.recorder import Request

FINE, NAN, INF = [1.0, 2.0], [1.0, np.nan], [1.0, np.inf]


def write(out_dir, steps, close=True, digest=False, **arguments):
    """`steps` holds, for each step, its (name, kind, value) or (name, kind, value, shard) rows."""
    hook = every_step(out_dir, **arguments)
    for step, rows in steps.items() if isinstance(steps, dict) else enumerate(steps):
        hook.begin_step(step)
        for name, kind, value, *shard in rows:
            options = {"shard": shard[0]} if shard else {}
            request = Request(name, kind, digest=digest, histogram=True, **options)
            hook.session.sink.record(request, np.asarray(value, np.float32))
    hook.close() if close else hook.flush()
    return tevent.create_trial(out_dir)


def thin(steps, **strides):
    """`steps` as a budget leaves them, for `write`. A kind's stride holds from step 8 on, or is a
    function of the step."""
    thinned, written = [], {}
    for step, rows in enumerate(steps):
        now = {k: s(step) if callable(s) else s if step >= 8 else 1 for k, s in strides.items()}
        news = [(f"stride/{k}", "state", s) for k, s in now.items() if written.get(k, 1) != s]
        thinned.append([row for row in rows if step % now.get(row[1], 1) == 0] + news)
        written = now
    return thinned


def write_workers(out_dir, monkeypatch, *workers, world_size=None, **arguments):
    monkeypatch.setenv("WORLD_SIZE", str(world_size or len(workers)))
    for rank, steps in enumerate(workers):
        monkeypatch.setenv("RANK", str(rank))
        trial = write(out_dir, steps, **{"include_workers": "all", **arguments})
    return trial
