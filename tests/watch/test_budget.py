"""The budget's choices, in a job whose clock is made up, so that nothing here is timed."""

import os
import types

import pytest

import tevent
from tevent._session import budget
from tevent._store.write.merger import Merger
from tevent._store.write.writer import RunWriter
from tevent.adapter import watching_hook


class Job:
    """A step takes `step` seconds. Hearing of it costs `floor`, and each kind of tensor `each`."""

    def __init__(self, out_dir, monkeypatch, step, each, floor=0.0):
        self.step, self.each, self.floor = step, each, floor
        self.trained = self.background = 0.0
        self.stopwatch = types.SimpleNamespace(seconds=0.0, catch_up=None)
        now = types.SimpleNamespace(monotonic=lambda: self.trained + self.stopwatch.seconds)
        monkeypatch.setattr(budget, "time", now)
        monkeypatch.setattr(RunWriter, "background_seconds", property(lambda _: self.background))
        self.hook = watching_hook(tevent.Hook, out_dir)
        self.hook.session.stopwatch = self.stopwatch
        self.hook.set_mode(tevent.modes.TRAIN)
        self.recorded = []

    def run(self, steps, loss=lambda step: 1.0, background=0.0):
        """Returns the share that these steps cost."""
        before = self.trained, self.stopwatch.seconds + self.background
        for _ in range(steps):
            self.hook.begin_step()
            self.hook.save_tensor("loss", loss(self.hook.step))
            plan = self.hook.session.plan
            kinds = [k for k in ("output", "parameter", "gradient") if plan and plan.wants(k)]
            self.recorded += [self.hook.step] * ("output" in kinds)
            self.trained += self.step
            self.stopwatch.seconds += self.floor + self.each * len(kinds)
            self.background += background * len(kinds)
        return (self.stopwatch.seconds + self.background - before[1]) / (self.trained - before[0])


@pytest.fixture
def job(out_dir, monkeypatch):
    return lambda *costs: Job(out_dir, monkeypatch, *costs)


@pytest.mark.parametrize("costs", [(0.1, 0.004), (0.01, 0.005), (0.01, 0.001, 1e-4), (2, 0.5)])
def test_over_half_of_the_budget_is_used_and_no_more(job, costs):
    assert 0.01 < job(*costs).run(5000) <= 0.0205


def test_no_stride_exceeds_half_of_the_training_so_far(job):
    (job := job(0.001, 0.001)).run(200)
    assert job.recorded == [*range(8), 8, 12, 16, 24, 32, 48, 64, 96, 128, 192]


def test_early_steps_that_are_dear_are_left_to_the_budget(job):
    (job := job(0.1, 0.01)).run(200)
    assert job.recorded[:8] == list(range(8)) and len(job.recorded) <= 10


def test_what_is_cheap_is_not_thinned(job):
    (job := job(0.1, 0.0005)).run(200)
    assert job.recorded == list(range(200))


def test_the_background_counts(job):
    assert job(0.1, 0.0005).run(3000, background=0.005) <= 0.0205


def test_it_follows_a_change_of_pace_both_ways(job):
    (job := job(0.1, 0.002)).run(500)
    job.step = 0.01
    assert job.run(4000) <= 0.022
    job.step = 1.0
    job.run(100)
    assert job.recorded[-50:] == list(range(4550, 4600))


def test_a_pause_is_not_spent_in_a_burst(job):
    (job := job(0.01, 0.002)).run(500)
    job.trained += 3600
    assert job.run(2000) <= 0.026


def test_some_tensors_are_recorded_even_if_the_rest_takes_the_whole_budget(job):
    job = job(0.01, 0.001, 0.0003)
    assert job.run(4000) <= 0.034
    assert len([step for step in job.recorded if step > 2000]) >= 2


def test_a_loss_that_keeps_jumping_stays_within_the_budget(job):
    job = job(0.01, 0.001)
    assert job.run(6000, lambda step: 1000.0 if step % 200 == 199 else 1.0) <= 0.0205
    assert set(job.recorded) >= set(range(200, 208))


def test_a_store_that_falls_behind_lengthens_the_strides(job, monkeypatch):
    (job := job(0.1, 0.0005)).run(20)
    monkeypatch.setattr(RunWriter, "is_falling_behind", True)
    job.run(200)
    assert not [step for step in job.recorded if step > 130]


def test_setting_up_is_paid_back(job):
    job = job(0.1, 0.004)
    job.stopwatch.seconds = 3.0
    job.run(3000)
    assert job.stopwatch.seconds / job.trained <= 0.02


def test_the_reported_cost_includes_setting_up(out_dir):
    with watching_hook(tevent.Hook, out_dir) as hook:
        hook.session.stopwatch.add(100)
        hook.begin_step()
    cost = tevent.create_trial(out_dir).costs["worker_0"]
    assert cost["elapsed"] >= cost["recording"] > 99


@pytest.mark.parametrize(("share", "is_merged_early"), [(0.02, True), (None, False)])
def test_a_slow_store_leaves_little_to_merge_at_the_end(
    out_dir, monkeypatch, share, is_merged_early
):
    add = Merger.add
    monkeypatch.setattr(Merger, "add", lambda *arguments: add(*arguments[:-1], took=1000.0))
    with watching_hook(tevent.Hook, out_dir, share) as hook:
        for step in range(3):
            hook.begin_step()
            hook.save_scalar("number", step)
            hook.flush()
    assert (len(os.listdir(f"{out_dir}/events")) > 1) == is_merged_early
    assert tevent.create_trial(out_dir).tensor("scalar/number").steps() == [0, 1, 2]
