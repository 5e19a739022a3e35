"""Many writers in one run."""

import collections
import shutil

import pytest

import tevent
from tests.durability.jobs import advance, as_rank, edit_head, head_file, kill, worker
from tests.runs import every_step, record_steps
from tevent._store.files.folder import RunFolder
from tevent.exceptions import SMDebugValueError, TeventWarning


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [
        "RANK=2 WORLD_SIZE=5",
        "RANK_ID=2 RANK_SIZE=5",
        "RANK_ID=2 MS_WORKER_NUM=5",
        "HOROVOD_RANK=2 HOROVOD_SIZE=5",
        "DMLC_WORKER_ID=2 DMLC_NUM_WORKER=5",
        "DMLC_RANK=2 DMLC_NUM_WORKER=5",
        "DMLC_TASK_ID=2 DMLC_NUM_WORKER=5",
        "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=5",
        "PMI_RANK=2 PMI_SIZE=5",
        "MV2_COMM_WORLD_RANK=2 MV2_COMM_WORLD_SIZE=5",
        "SLURM_PROCID=2 SLURM_NTASKS=5",
        "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=5 SLURM_NTASKS=9",
        "RANK=2 WORLD_SIZE=5 SLURM_PROCID=0 SLURM_NTASKS=1",
        "RANK=-1 SLURM_PROCID=2 SLURM_NTASKS=5",
    ],
)
def test_the_rank_comes_from_the_launcher(out_dir, monkeypatch, variables):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    record_steps(every_step(out_dir, include_workers="all"), 1).close()
    trial = tevent.create_trial(out_dir)
    assert (trial.workers(), trial.num_workers) == (["worker_2"], 5)


def test_a_rank_that_is_no_number_is_named(out_dir):
    with as_rank("first", 2), pytest.raises(SMDebugValueError, match="RANK='first'"):
        every_step(out_dir)


def test_by_default_only_rank_0_writes(out_dir):
    advance(worker(out_dir, 1, 2, include_workers="one"), 2).close()
    assert not out_dir.exists()
    advance(worker(out_dir, 0, 2, include_workers="one"), 2).close()
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.workers(), trial.steps()) == ("finished", ["worker_0"], [0, 1, 2])


def test_d7_steps_and_the_run_end_when_all_workers_have_ended_them(out_dir):
    advance(worker(out_dir, 0, 2), 3).close()
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("running", [])
    advance(late := worker(out_dir, 1, 2), 2).flush()
    assert (trial.status, trial.steps()) == ("running", [0, 1])
    assert not tevent.has_training_ended(out_dir)
    advance(late, 5).close()
    assert (trial.status, trial.steps()) == ("finished", list(range(6)))


def test_d7_one_failed_worker_fails_the_run(out_dir):
    advance(worker(out_dir, 0, 2), 3).close()
    with pytest.raises(KeyError), advance(worker(out_dir, 1, 2), 1):
        raise KeyError
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("failed", [0, 1])


def test_two_writers_of_one_rank_are_both_kept_and_flagged(tmp_path):
    for name in "ab":
        record_steps(every_step(tmp_path / name), 2, name=name).close()
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    with pytest.warns(TeventWarning, match="several processes wrote as worker_0"):
        assert tevent.create_trial(tmp_path / "a").tensor_names() == ["a", "b"]


@pytest.mark.slow
def test_256_writers_cost_a_few_listings_and_one_read_of_each_file(tmp_path, out_dir, monkeypatch):
    heads = []
    for rank in range(256):
        hook = advance(worker(own := tmp_path / str(rank), rank, 256), 3, offset=rank)
        kill(own, hook)
        shutil.copytree(own, out_dir, dirs_exist_ok=True)
        heads.append(head_file(out_dir, hook))
    monkeypatch.setattr("tevent._store.liveness.STALL_SECONDS", float("inf"))
    monkeypatch.setattr("tevent._store.files.folder._COARSEST_MTIME_SECONDS", -1.0)
    calls = collections.Counter()

    def counted(name, method):
        return lambda *arguments: calls.update([name]) or method(*arguments)

    for name in ("list", "read", "open"):
        monkeypatch.setattr(RunFolder, name, counted(name, getattr(RunFolder, name)))

    def cost():
        spent = dict(calls)
        calls.clear()
        return spent

    trial = tevent.create_trial(out_dir)
    assert cost() == {"list": 5, "read": 2 * 256}  # heads, starts, and three folders of rows
    assert trial.status == "running"
    assert cost() == {"list": 1}
    edit_head(heads[7], heartbeat=12345.0)
    assert trial.num_workers == 256
    assert cost() == {"list": 1, "read": 1}
    assert trial.tensor("scalar/x").series(worker="worker_200")[1].tolist() == [200, 201, 202, 203]
    assert cost() == {"list": 2, "read": 256}
    assert trial.steps() == [0, 1, 2]
    assert cost() == {"list": 1}
