"""The benchmarks run, at sizes that measure nothing."""

import json
import subprocess
import sys

import pytest

from benchmarks.__main__ import WORKLOADS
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
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_saving_can_be_measured_on_a_url(tmp_path):
    result = benchmark("--results", tmp_path, "--out", "memory://bucket")
    assert "share of fsspec's upload" in result.stdout, result.stderr


def test_a_misspelt_workload_is_named():
    assert "did you mean 'kernel'" in benchmark("kernal").stderr
