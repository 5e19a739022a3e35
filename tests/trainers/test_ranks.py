"""Each trainer on two ranks of gloo."""

import json

import numpy as np
import pytest

import tevent
from tests.trainers.ways import steps

pytestmark = pytest.mark.slow


def check_started_processes(folder):
    """Under a strategy of Lightning that starts them. The script's own process evaluates too."""
    (run,) = (folder / "tevent-runs").iterdir()
    trial = tevent.create_trial(run)
    assert steps(run) == "E0 " * (folder.name == "ddp_fork") + "E0 E0 T0 T1 E2 E2 E2 E2"
    assert (trial.status, trial.config["edited"]) == ("finished", 1)
    rows = trial.events().sort_by("seq").to_pylist()
    for rank in 0, 1:
        own = [row for row in rows if (row["worker"], row["mode"]) == (f"worker_{rank}", "TRAIN")]
        seen = json.loads((folder / f"{rank}.json").read_text())
        for name in "loss_output_0", "scalar/own":
            assert [row["mean"] for row in own if row["name"] == name] == seen["TRAIN"]
        squares = [row["l2"] ** 2 for row in own if row["kind"] == "gradient"]
        assert sum(squares) == pytest.approx(sum(norm**2 for norm in seen["norms"]))


def test_each_rank_has_its_losses_and_the_whole_gradients_and_all_stop(run_python, tmp_path):
    script = "import runpy; runpy.run_module('tests.trainers.two_ranks', run_name='__main__')"
    run_python(script, env={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})
    for strategy in "ddp_fork", "ddp_spawn":
        check_started_processes(tmp_path / strategy)
    for name in "lightning", "hugging_face", "accelerate", "ignite":
        seen = [json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for rank in (0, 1)]
        assert seen[0][3:] == seen[1][3:] and all(stop < 20 for stop in seen[0][3:])
        for way in "before", "callback":
            rows = tevent.create_trial(tmp_path / f"{name}-{way}").events().sort_by("seq")
            rows, losses = [row for row in rows.to_pylist() if row["mode"] == "TRAIN"], []
            for rank, (_, norms, updates, *_) in enumerate(seen):
                own = [row for row in rows if row["worker"] == f"worker_{rank}"]
                assert {row["mode_step"] for row in own} == set(range(updates))
                losses.append([row["mean"] for row in own if row["kind"] == "loss"])
                squares = [row["l2"] ** 2 for row in own if row["kind"] == "gradient"]
                found = np.reshape(squares, (updates, -1)).sum(axis=1) ** 0.5
                assert found == pytest.approx(norms, rel=1e-5), name
            assert losses[0] != losses[1]
            if name == "hugging_face":  # it logs the mean
                means = np.reshape(losses, (2, -1, 2)).mean(axis=(0, 2))
                assert means == pytest.approx(seen[0][0], rel=1e-5)
            else:
                assert losses == [each[0] for each in seen], name
