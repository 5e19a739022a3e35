"""Real processes: two ranks of gloo, and a DataLoader's workers."""

import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner

import tevent
from tests.conftest import ROOT
from tests.pytorch.models import same
from tevent.cli import main
from tevent.exceptions import ShardsMissing

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder in which two_ranks.py has made its runs."""
    folder = tmp_path_factory.mktemp("two_ranks")
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-m", "tests.pytorch.two_ranks"],
        env=os.environ | env,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    (folder / "output").write_text(result.stdout)
    return folder


def checked(run, healthy):
    result = CliRunner().invoke(main, ["check", str(run)])
    assert (result.exit_code == 0) == healthy, result.output
    return result.output


def recorded_as_expected(runs, case):
    """Each step of the file holds whole tensors, which the ranks gathered after closing."""
    trial, steps = tevent.create_trial(runs / case), torch.load(runs / f"{case}.pt")
    assert trial.status == "finished"
    for step, tensors in steps.items():
        assert trial.tensor_names(step=step, regex="weight|bias") == sorted(tensors)
        for name, tensor in tensors.items():
            found = trial.tensor(name)
            assert same(found.value(step), tensor), (name, step)
            assert found.shape(step) == tensor.shape
            std = pytest.approx(tensor.double().std(correction=0).item(), 1e-5, 1e-9)
            assert found.reduction_value(step, "std") == std
            assert dict(zip(*found.series("std"), strict=True))[step] == std
    return trial


@pytest.mark.parametrize(
    "case",
    ["plain", "reentrant", "no_sync", "compiled", "early", "early_one", "alone", "rank_0_late"],
)
def test_ddp_records_the_averaged_gradients_of_each_writing_rank(runs, case):
    trial = recorded_as_expected(runs, case)
    writers = 1 if case in ("early_one", "alone", "rank_0_late") else 2
    assert trial.workers() == [f"worker_{rank}" for rank in range(writers)]
    assert trial.steps() == [0, 1]
    gradient = trial.tensor("gradient/Net_a.weight")
    assert np.array_equal(gradient.value(1), gradient.value(1, worker=trial.workers()[-1]))
    assert gradient.series("numel")[1].tolist() == [9, 9]  # replicas do not add up


def test_ranks_with_folders_of_their_own_each_record(runs):
    first, second = recorded_as_expected(runs, "node_0"), tevent.create_trial(runs / "node_1")
    assert (first.workers(), second.workers()) == (["worker_0"], ["worker_1"])
    assert (second.status, second.steps()) == ("finished", [0, 1])


def test_ddp_records_gradients_that_only_another_rank_or_an_earlier_pass_wrote(runs):
    trial = recorded_as_expected(runs, "unused")
    assert trial.tensor("gradient/ModuleDict_b.bias").value(1, worker="worker_0") == 0.5
    assert not trial.has_tensor("gradient/ModuleDict_c.bias")


def test_activations_of_a_compiled_ddp_model_are_each_ranks_own(runs):
    output = tevent.create_trial(runs / "split").tensor("1_output_0")
    for rank in (0, 1):
        assert same(output.value(0, worker=f"worker_{rank}"), torch.load(runs / f"split-{rank}.pt"))


@pytest.mark.parametrize("case", ["fsdp", "fsdp_registered_first", "fsdp_bfloat16", "hybrid"])
def test_fsdp_shards_merge_into_the_whole_under_plain_names(runs, case):
    trial = recorded_as_expected(runs, case)
    assert [trial.mode(step).name for step in trial.steps()] == ["TRAIN", "EVAL", "TRAIN"]
    uneven, empty = trial.tensor("gradient/Net_a.weight"), trial.tensor("Net_b.weight")
    shapes = [t.shape(2, worker=worker) for t in (uneven, empty) for worker in trial.workers()]
    if case == "hybrid":  # whose shard dimension has one rank
        assert shapes == [(3, 3), (3, 3), (1, 3), (1, 3)]
    else:
        assert shapes == [(2, 3), (1, 3), (1, 3), (0, 3)]
        assert np.array_equal(uneven.value(2, worker="worker_1"), uneven.value(2)[2:])
    assert trial.has_tensor("a_output_0")


def test_a_hook_on_one_rank_blocks_no_other_and_says_that_it_has_one_shard(runs):
    weight = tevent.create_trial(runs / "fsdp_alone").tensor("Net_a.weight")
    assert (weight.shape(0), weight.value(0, worker="worker_0").shape) == ((3, 3), (2, 3))
    with pytest.raises(ShardsMissing):
        weight.value(0)
    trial = tevent.create_trial(runs / "fsdp_alone")
    assert (trial.status, trial.steps()) == ("finished", [0]) and "rank 1" in trial.gaps[0]
    assert "lacks the shards of some ranks" in checked(runs / "fsdp_alone", healthy=False)


@pytest.mark.parametrize("case", ["mixed", "late", "parallel"])
def test_every_rank_stores_its_shards_and_only_rank_0_the_rest(runs, case):
    trial = recorded_as_expected(runs, case)
    assert (trial.steps(), trial.gaps) == ([0, 1, 2], [])
    rows = trial.events(columns=["worker", "name", "step"]).to_pylist()
    others = [(row["name"], row["step"]) for row in rows if row["worker"] == "worker_1"]
    assert others == [("Net_a.weight", step) for step in range(case == "late", 3)]
    assert checked(runs / case, healthy=True) and tevent.verify(runs / case).ok


def test_a_sharded_job_goes_back_on_all_ranks(runs):
    assert recorded_as_expected(runs, "restarted").steps() == [0, 1]
    rows = pq.read_table(runs / "restarted/events", filters=[("name", "=", "Net_a.weight")])
    found = sorted(zip(*rows.select(["step", "attempt"]).to_pydict().values(), strict=True))
    assert found == [(0, 0), (0, 0), (1, 2), (1, 2)] and tevent.verify(runs / "restarted").ok


def test_a_dtensor_that_is_saved_by_hand(runs):
    trial, whole = tevent.create_trial(runs / "dtensors"), np.arange(15.0).reshape(3, 5)
    assert trial.tensor_names() == ["columns", "replicated", "scalar/one"]
    for name, workers in (("columns", ["worker_0", "worker_1"]), ("replicated", ["worker_0"])):
        assert np.array_equal(trial.tensor(name).value(0), whole)
        assert trial.tensor(name).workers(0) == workers
    assert trial.tensor("columns").shape(0, worker="worker_1") == (3, 2)


def test_the_fsdp_example(runs):
    assert "shape (5, 4) from [(3, 4), (2, 4)], l2 [" in (runs / "output").read_text()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_leave_the_run_alone(run_python, out_dir, method):
    script = """
        import os, sys
        import torch
        import tevent.pytorch
        from tests.runs import every_step, record_steps

        class Meddling(torch.utils.data.Dataset):
            def __init__(self, hook):
                self.hook, self.model = hook, torch.nn.Linear(1, 1)
                hook.register_module(self.model)

            def __len__(self):
                return 3

            def __getitem__(self, index):
                self.hook.save_tensor("child", torch.ones(5000))
                self.model(torch.ones(1))
                self.hook.flush()
                return index

        if __name__ == "__main__":
            out_dir, method = sys.argv[1:]
            hook = record_steps(every_step(out_dir, tevent.pytorch.Hook, flush_seconds=600), 1)
            for _ in torch.utils.data.DataLoader(
                Meddling(hook), num_workers=1, multiprocessing_context=method
            ):
                record_steps(hook, 1)
            assert not os.listdir(out_dir + "/live") and not tevent.has_training_ended(out_dir)
    """
    run_python(script, out_dir, method)
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps(), trial.tensor_names()) == ("finished", [0, 1, 2, 3], ["x"])
