"""A released run with imported rows, shards, firings, abandoned steps and rows left in live/."""

import shutil

import numpy as np
import pytest

import tevent
from tests.conftest import ROOT
from tevent.exceptions import TeventWarning

STEPS = [0, 2, 3, 5, 6, 7, 8, 9, 10, 11]
MARKS = [106, 107, 208, 209, 310, 311]


@pytest.fixture
def run(out_dir):
    return shutil.copytree(ROOT / "tests/fixtures/format-1-restarted", out_dir)


def assert_holds_the_released_rows(trial, marks=MARKS):
    """`marks` are those of the steps from 6 on that no later restart has abandoned."""
    weight, gradient = trial.tensor("Sequential_2.bias"), trial.tensor("gradient/Sequential_2.bias")
    assert weight.value(0).tolist() == [0.18160855770111084]
    assert gradient.reduction_value(0, "l2") == 2.100616693496704
    for step, mark in enumerate(marks, 6):
        assert trial.tensor("scalar/mark").value(step, worker="worker_1") == mark + 0.5
        whole = np.arange(6).reshape(3, 2) + mark
        assert trial.tensor("sharded").value(step).tolist() == whole.tolist()
        assert trial.tensor("sharded").shape(step, worker="worker_1") == (1, 2)
        if step % 2:
            assert trial.tensor("large").value(step).tolist() == [mark] * 1100
    firings = [(f.rule, f.step, f.tensor, f.worker) for f in trial.firings()]
    assert firings == [("ExplodingTensor", 7, "probe", "worker_0")]


@pytest.mark.slow
def test_it_opens_whole(run):
    trial = tevent.create_trial(run)
    assert (trial.status, trial.workers()) == ("finished", ["worker_0", "worker_1"])
    assert (trial.steps(), trial.events().num_rows, trial.seams()) == (STEPS, 114, [])
    assert trial.steps(tevent.modes.TRAIN) == [0, 2, 4, 5, 6, 7, 8, 9, 10]
    assert trial.tensor("scalar/mark").series()[1].tolist() == MARKS
    assert trial.tensor("probe").series("nan_count")[1].tolist() == [1, 0, 0]
    assert_holds_the_released_rows(trial)
    found = tevent.verify(run)
    assert (found.problems, found.rows, found.blobs) == ([], 134, 5)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["events", "live", "tensors"])
def test_the_old_seal_is_checked(run, folder):
    """Nothing else covers the name of the program that wrote a file, in its footer."""
    for file in (run / folder).iterdir():
        content = bytearray(file.read_bytes())
        content[max(content.rfind(b"parquet-cpp"), content.rfind(b"tevent version"))] ^= 0x20
        file.write_bytes(content)
        assert any(file.name in p and "checksum" in p for p in tevent.verify(run).problems)
    if folder != "tensors":
        with pytest.warns(TeventWarning, match="checksum"):
            assert tevent.create_trial(run).events().num_rows == {"events": 10, "live": 104}[folder]
