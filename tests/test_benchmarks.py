"""The benchmarks run, at sizes that measure nothing."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from benchmarks.__main__ import WORKLOADS
from benchmarks.results import estimate
from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--smoke", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_every_workload_runs_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine").touch()
    result = benchmark("--results", tmp_path, "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    workloads = json.loads((tmp_path / "results.json").read_text())["workloads"]
    assert list(workloads) == list(WORKLOADS)
    # gluon runs only in other environments, which a smoke run leaves out.
    assert [name for name, found in workloads.items() if not found["figures"]] == ["gluon"]
    training = workloads["training"]["figures"][0]
    assert training["contenders"]["tevent: statistics"]["margin"] is None  # of one round
    assert "tevent: statistics" in training["beside"]["CPU time, %"]
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_saving_can_be_measured_on_a_url(tmp_path):
    result = benchmark("--results", tmp_path, "--out", "memory://bucket")
    assert "share of fsspec's upload" in result.stdout, result.stderr


def test_a_misspelt_workload_is_named():
    assert "did you mean 'kernel'" in benchmark("kernal").stderr


@pytest.mark.parametrize("count", [2, 3, 5, 9, 14, 17, 200])
def test_an_interval_is_that_of_the_trimmed_mean(count):
    values = np.random.default_rng(count).standard_t(3, count)
    value, margin = estimate(values.tolist())
    assert value == pytest.approx(stats.trim_mean(values, 0.2))
    # Yuen's test against a sample that does not vary is the test of one sample.
    interval = stats.ttest_ind(values, [0] * 5, equal_var=False, trim=0.2).confidence_interval()
    assert margin == pytest.approx(interval.high - value, rel=1e-3)
    assert estimate([1.5]) == (1.5, math.inf)


TAKING_TURNS = """
import contextlib, mmap, threading, time
from benchmarks import paired
from benchmarks.results import verify

beats = mmap.mmap(-1, 8)

def beat():
    while True:
        beats[:] = time.monotonic_ns().to_bytes(8, "big")

@contextlib.contextmanager
def noisy():
    threading.Thread(target=beat, daemon=True).start()
    yield paired.Job(lambda: time.sleep(0.001), lambda: print("finished", flush=True))

@contextlib.contextmanager
def wrong():
    before = beats[:]
    time.sleep(0.05)
    print("heard" if beats[:] != before else "undisturbed", flush=True)
    yield paired.Job(lambda: time.sleep(0.001))
    verify(False, "all was stored")

paired.compare(noisy, {"wrong": wrong}, 0)
"""


def test_a_waiting_side_is_silent_and_a_wrong_one_fails_the_comparison():
    command = [sys.executable, "-c", TAKING_TURNS]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == ["undisturbed", "finished"]
    assert "it is not so that all was stored" in result.stderr
    assert "the process of 'wrong' failed" in result.stderr
