"""A run stores what recording cost it. Sleeps give lower bounds, so no test here needs speed."""

import shutil
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tevent
from tests.cli.running import json_of, lines_of
from tests.durability.jobs import advance, kill, worker
from tests.runs import every_step, record_steps
from tests.store.faulty import faulty
from tevent._store.write import meter
from tevent.exceptions import TeventWarning


class SlowToRead:
    def __array__(self, dtype=None, copy=None):
        time.sleep(0.05)
        return np.ones(3)


def slow_in(folder, seconds):
    return lambda path: time.sleep(seconds * (f"/{folder}/" in path))


def cost_of(out_dir, name="worker_0"):
    return SimpleNamespace(**tevent.create_trial(out_dir).costs[name])


def test_the_scripts_time_is_told_from_the_hooks_and_the_stores(out_dir):
    began = time.monotonic()
    with every_step(**faulty(out_dir, slow_in("live", 0.06))) as hook:
        hook.begin_step()
        hook.save_tensor("x", SlowToRead())
        time.sleep(0.07)
        hook.flush()
    elapsed, cost = time.monotonic() - began, cost_of(out_dir)
    assert cost.recording >= 0.05 and cost.waiting >= 0.06
    assert cost.recording + cost.waiting + 0.07 <= cost.elapsed <= elapsed


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives other threads' CPU time")
def test_each_hook_counts_the_work_of_its_own_threads(tmp_path):
    def work(path):
        began = time.thread_time()
        while "/tensors/" in path and time.thread_time() < began + 0.2:
            pass

    began = time.process_time()
    with every_step(**faulty(tmp_path / "busy", work)) as busy, every_step(tmp_path / "b") as idle:
        record_steps(idle, 1)
        record_steps(busy, 1, size=5000).flush()
        record_steps(idle, 1).flush()
    used = [cost_of(tmp_path / name).background for name in ("busy", "b")]
    assert used[0] >= 0.2 > used[1] > 0 and sum(used) < time.process_time() - began


def test_costs_outlive_a_kill_and_add_up_over_attempts_for_each_worker(out_dir):
    hooks = [advance(worker(out_dir, rank, 2), 1) for rank in (0, 1)]
    for _ in range(2):
        hooks[1].save_tensor("slow", SlowToRead())
    for hook in hooks:
        kill(out_dir, hook)
    before = cost_of(out_dir, "worker_1")
    assert before.recording >= 0.1

    for hook in [advance(worker(out_dir, rank, 2), 1) for rank in (0, 1)]:
        hook.save_tensor("slow", SlowToRead())
        hook.close()
    assert list(tevent.create_trial(out_dir).costs) == ["worker_0", "worker_1"]
    assert cost_of(out_dir, "worker_1").recording >= before.recording + 0.05


def test_going_back_counts_no_time_twice(out_dir):
    began = time.monotonic()
    with record_steps(every_step(out_dir), 1) as hook:
        state = hook.state_dict()
        for _ in range(2):
            record_steps(hook, 1).save_tensor("slow", SlowToRead())
            hook.load_state_dict(state)
    cost = cost_of(out_dir)
    assert 0.1 <= cost.recording < cost.elapsed <= time.monotonic() - began


def test_ls_shows_the_costs(out_dir):
    record_steps(every_step(out_dir), 2).close()
    cost = cost_of(out_dir)
    assert json_of("ls", out_dir)["costs"] == {"worker_0": vars(cost)}
    share = (cost.recording + cost.waiting) / cost.elapsed
    start = f"cost     {share:.1%} of {cost.elapsed:.2f} s: {cost.recording:.2f} s recording, "
    assert lines_of("ls", out_dir)[5].startswith(f"{start}{cost.waiting:.2f} s waiting")


def test_an_older_run_has_costs_only_from_when_it_is_continued(out_dir):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1-stopped", out_dir)
    assert tevent.create_trial(out_dir).costs == json_of("ls", out_dir)["costs"] == {}
    assert not [line for line in lines_of("ls", out_dir) if line.startswith("cost")]
    began = time.monotonic()
    record_steps(every_step(out_dir, resume=True), 1).close()
    assert 0 < cost_of(out_dir).elapsed < time.monotonic() - began


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "work", "advice"),
    [
        ("tensors", lambda hook: record_steps(hook, 1, size=20_000), "ReductionConfig"),
        ("live", lambda hook: [hook.save_scalar("x", 1.0) for _ in range(99)], "fewer tensors"),
        ("live", lambda hook: record_steps(hook, 1).flush(), "less often"),
    ],
    ids=["values", "rows", "flushes"],
)
def test_a_store_that_holds_training_up_is_told_of_once(out_dir, monkeypatch, folder, work, advice):
    monkeypatch.setattr(meter, "WARNING_SECONDS", 0.05)
    hook = every_step(**faulty(out_dir, slow_in(folder, 0.02)), max_buffer_bytes=1)
    with pytest.warns(TeventWarning, match=f"training has waited for .*{advice}") as caught, hook:
        for _ in range(10):
            hook.begin_step()
            work(hook)
    assert len(caught) == 1 and cost_of(out_dir).waiting >= 0.05


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([(0.1, 0.3)] * 12, "2.4 of the last 3.2 s"),
        ([(1, 0.001)] * 5000 + [(0.1, 1.1)] * 4, "3.3 of the last 3.6 s"),
        (([(1, 0)] * 50 + [(1, 60)]) * 3, "120.0 of the last 222.0 s"),
        ([(1, 0.9)] * 100, None),
        ([(0.1, 0.001)] * 9 + [(0.1, 60)] + [(0.1, 0.001)] * 999, None),
    ],
    ids=["always", "late", "at each save", "under half", "one stall"],
)
def test_only_waits_that_go_on_and_dominate_are_warned_of(monkeypatch, steps, words):
    now, staging = 1000.0, SimpleNamespace(waited_seconds=0.0)
    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=lambda: now))
    judge = meter.Meter("the store", staging).judge
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for trained, waited in steps:
            now, staging.waited_seconds = now + trained + waited, staging.waited_seconds + waited
            judge()
    assert [words in str(warning.message) for warning in caught] == [True] * bool(words)
