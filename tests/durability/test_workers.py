"""Many writers in one run."""

import collections
import shutil
import threading

import pyarrow.parquet as pq
import pytest

import tevent
from tests.durability.jobs import advance, as_rank, edit_head, head_file, kill, worker
from tests.runs import eventually, every_step, record_steps
from tevent._session.ranks import Rank
from tevent._store.files.folder import RunFolder
from tevent.exceptions import SMDebugRuntimeError, TeventWarning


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


@pytest.mark.parametrize("include_workers", ["one", "all"])
@pytest.mark.parametrize(
    "variables",
    [
        "RANK=3",
        "WORLD_SIZE=4",
        "RANK=first WORLD_SIZE=2",
        "RANK=1 WORLD_SIZE=many",
        "RANK=2 WORLD_SIZE=2",
        "RANK=1 SLURM_NTASKS=4",
        "SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=8",
        "SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8",
        "PMI_RANK=0 PMI_SIZE=4",
    ],
)
def test_a_stray_variable_is_no_job(out_dir, monkeypatch, variables, include_workers):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    record_steps(every_step(out_dir, include_workers=include_workers), 2).close()
    assert whole_run(out_dir) == (["worker_0"], [0, 1])


def whole_run(out_dir):
    """The workers and the steps of a run that must be finished and sound."""
    trial = tevent.create_trial(out_dir)
    assert trial.status == "finished" and tevent.verify(out_dir).ok
    rows = pq.read_table(out_dir / "events").to_pydict()
    assert sorted(set(rows["step"])) == trial.steps()
    assert len(rows["step"]) == trial.events().num_rows
    return trial.workers(), trial.steps()


def one_of(out_dir, rank, **arguments):
    return worker(out_dir, rank, 4, **{"include_workers": "one", **arguments})


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("tevent._session.attempt.PATIENCE_SECONDS", 0.0)


def test_by_default_only_rank_0_writes(out_dir):
    first = advance(one_of(out_dir, 0), 2)
    advance(one_of(out_dir, 1), 2).close()
    first.close()
    advance(one_of(out_dir, 2), 2).close()
    assert whole_run(out_dir) == (["worker_0"], [0, 1, 2])


def test_a_rank_waits_for_rank_0_to_build_its_hook(out_dir, monkeypatch):
    monkeypatch.setattr("tevent._session.attempt.PATIENCE_SECONDS", 60.0)
    with as_rank(1, 4):
        second = every_step(out_dir)
    ranks = {"MainThread": 0, "second": 1}
    monkeypatch.setattr(
        "tevent._session.attempt.current_rank",
        lambda: Rank(ranks[threading.current_thread().name], 4),
    )
    (thread := threading.Thread(target=record_steps, args=(second, 2), name="second")).start()
    with every_step(out_dir) as first:
        thread.join()
        second.close()
        record_steps(first, 2)
    assert whole_run(out_dir) == (["worker_0"], [0, 1])


@pytest.mark.parametrize("include_workers", ["one", "all"])
def test_a_rank_that_finds_no_rank_0_has_a_run_of_its_own(out_dir, impatient, include_workers):
    advance(hook := one_of(out_dir, 2, include_workers=include_workers), 2).flush()
    assert tevent.create_trial(out_dir).steps() == [0, 1]
    hook.close()
    assert whole_run(out_dir) == (["worker_2"], [0, 1, 2])
    with as_rank(2, 4), pytest.raises(SMDebugRuntimeError, match="finished run"):
        every_step(out_dir, include_workers=include_workers)
    with pytest.raises(SMDebugRuntimeError, match="finished run"):
        every_step(out_dir)
    advance(one_of(out_dir, 2, include_workers=include_workers, resume=True), 4).close()
    assert whole_run(out_dir) == (["worker_2"], [0, 1, 2, 3, 4])


@pytest.mark.parametrize(("before", "after"), [(2, 2), (0, 2), (2, 0), (3, 1)])
def test_a_task_is_restarted_under_any_rank(out_dir, impatient, before, after):
    state = advance(hook := one_of(out_dir, before), 1).state_dict()
    kill(out_dir, advance(hook, 4))
    with as_rank(after, 4), every_step(out_dir) as hook:
        hook.load_state_dict(state)
        hook.begin_step()
        advance(hook, 3, offset=10)
    assert whole_run(out_dir)[1] == [0, 1, 2, 3]
    assert tevent.create_trial(out_dir).tensor("scalar/x").series()[1].tolist() == [0, 1, 12, 13]


def test_a_stand_in_gives_way_to_a_late_rank_0(out_dir, impatient):
    stand_in = advance(one_of(out_dir, 1), 1)
    advance(one_of(out_dir, 2), 1).close()  # one stand-in is enough
    first = advance(one_of(out_dir, 0), 1)

    def has_given_way():
        advance(stand_in, stand_in.step + 1)
        return stand_in.session.attempt.shards_only

    eventually(has_given_way)
    last = stand_in.step
    advance(stand_in, last + 2).close()
    advance(first, last + 2).close()
    assert whole_run(out_dir) == (["worker_0", "worker_1"], list(range(last + 3)))
    assert tevent.create_trial(out_dir).tensor("scalar/x").workers(last) == ["worker_0"]


def test_rank_0_is_not_refused_for_a_stand_in_that_has_finished(out_dir, impatient):
    advance(one_of(out_dir, 1), 2, offset=10).close()
    advance(one_of(out_dir, 0), 2).close()
    assert whole_run(out_dir) == (["worker_0", "worker_1"], [0, 1, 2])
    assert tevent.create_trial(out_dir).tensor("scalar/x").series()[1].tolist() == [0, 1, 2]


def test_a_rank_that_does_not_write_counts_steps_as_rank_0_does(out_dir):
    kill(out_dir, advance(one_of(out_dir, 0), 3))
    with one_of(out_dir, 0) as first, one_of(out_dir, 1) as second:
        assert first.step == second.step == 4


def test_a_rank_0_that_nobody_has_joined_is_finished_in_the_end(out_dir):
    advance(hook := worker(out_dir, 0, 8), 1).close()
    edit_head(head_file(out_dir, hook), heartbeat=0.0)
    assert whole_run(out_dir) == (["worker_0"], [0, 1])


def test_a_rank_that_cannot_reach_the_store_trains_on(tmp_path, impatient):
    (tmp_path / "file").touch()
    with pytest.warns(TeventWarning, match="worker_1 records nothing"):
        advance(one_of(tmp_path / "file" / "run", 1), 2).close()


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
    monkeypatch.setattr("tevent._store.files.listings._COARSEST_MTIME_SECONDS", -1.0)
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
