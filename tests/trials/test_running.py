"""Trial and Tensor on a job that is still running."""

import shutil
import threading

import pytest

import tevent
from tests.runs import eventually, every_step, record_steps
from tevent._store.write import merger
from tevent.analysis.utils import no_refresh, refresh
from tevent.exceptions import RunNotFound, StepNotYetAvailable, TeventWarning, WaitTimeout
from tevent.trials import StepState


def test_d4_a_run_opens_before_its_first_step_and_serves_its_open_step(out_dir):
    hook = every_step(out_dir, flush_seconds=3600)
    trial = tevent.create_trial(out_dir, timeout=0)
    assert (trial.status, trial.steps(), trial.tensor_names()) == ("running", [], [])

    record_steps(hook, 3)
    trial = tevent.create_trial(out_dir)
    tensor = trial.tensor("x")
    assert trial.steps() == tensor.steps() == list(tensor.values()) == [0, 1]
    assert trial.steps(show_incomplete_steps=True) == tensor.series()[0].tolist() == [0, 1, 2]
    assert tensor.value(2)[0] == 2
    assert trial.has_passed_step(2) is StepState.NOT_YET_AVAILABLE
    with pytest.raises(StepNotYetAvailable):
        tensor.value(3)

    hook.close()
    assert (tensor.steps(), trial.status) == ([0, 1, 2], "finished")


def test_a_finished_run_may_be_empty(out_dir):
    tevent.Hook(out_dir).close()
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps(), trial.events().num_rows) == ("finished", [], 0)
    assert "losses" in trial.collections()


def test_create_trial_waits_for_a_job_that_is_starting(out_dir):
    starter = threading.Timer(0.1, lambda: record_steps(every_step(out_dir), 1).close())
    starter.start()
    tevent.create_trial(out_dir, timeout=30).wait_for_steps([0], timeout=30)
    starter.join()
    assert tevent.has_training_ended(out_dir)


def test_rows_arrive_on_the_timer_while_training_hangs(out_dir):
    hook = every_step(out_dir, flush_seconds=0.05)
    trial = tevent.create_trial(out_dir)
    record_steps(hook, 1, size=5000)
    eventually(lambda: trial.has_tensor("x"))
    assert (trial.tensor("x").value(0).shape, trial.steps()) == ((5000,), [])


def test_d12_waiting_and_errors_leave_the_refresh_setting_as_it_was(out_dir):
    hook = record_steps(every_step(out_dir), 2)
    trial = tevent.create_trial(out_dir)
    trial.wait_for_steps([0])
    with pytest.raises(WaitTimeout, match="step 5"):
        trial.wait_for_steps([5], timeout=0.05)
    with pytest.raises(KeyError), no_refresh([trial]):
        raise KeyError
    record_steps(hook, 1).flush()
    assert trial.steps() == [0, 1]

    with no_refresh(trial) as same:
        with no_refresh(trial):
            record_steps(hook, 1).flush()
        assert same.steps() == [0, 1]
        with refresh(trial):
            assert trial.steps() == [0, 1, 2]
        assert not trial.dynamic_refresh


def test_a_trial_held_still_survives_the_merge_of_its_files(out_dir):
    hook = record_steps(every_step(out_dir), 2)
    trial = tevent.create_trial(out_dir)
    with no_refresh(trial):
        record_steps(hook, 2).close()
        assert not list(out_dir.glob("live/*"))
        assert trial.events()["step"].to_pylist() == [0, 1]
    assert trial.events()["step"].to_pylist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_reader_sees_each_row_once_while_files_are_merged_under_it(out_dir, monkeypatch):
    monkeypatch.setattr(merger, "MERGE_FILES", 3)
    hook = every_step(out_dir)
    trial = tevent.create_trial(out_dir)

    def train():
        for _ in range(60):
            record_steps(hook, 2).flush()
        hook.close()

    trainer = threading.Thread(target=train)
    trainer.start()
    while trainer.is_alive():
        for reader in (trial, tevent.create_trial(out_dir)):
            steps = reader.events(columns=["step"])["step"].to_pylist()
            assert steps == list(range(len(steps)))
    assert trial.tensor("x").steps() == list(range(120))
    assert len(list(out_dir.glob("events/*"))) > 10


@pytest.mark.slow
def test_a_trial_says_when_its_run_is_deleted(out_dir):
    hook = record_steps(every_step(out_dir), 1)
    trial = tevent.create_trial(out_dir)
    with pytest.warns(TeventWarning, match="deleted"):
        shutil.rmtree(out_dir)
        hook.close()
    with pytest.raises(RunNotFound, match="deleted"):
        trial.steps()


@pytest.mark.slow
def test_another_process_follows_the_job(run_python, out_dir):
    hook = every_step(out_dir, flush_seconds=0.02)
    script = """
        import pathlib, sys, tevent
        trial = tevent.create_trial(sys.argv[1])
        for step in range(3):
            pathlib.Path(f"asked-{step}").touch()
            trial.wait_for_steps([2 * step], timeout=60)
            print(trial.status, trial.tensor("x").value(2 * step)[0])
    """

    def train():
        for step in range(3):
            eventually((out_dir.parent / f"asked-{step}").exists)
            record_steps(hook, 2, size=5000)

    trainer = threading.Thread(target=train)
    trainer.start()
    assert run_python(script, out_dir).stdout == "running 0.0\nrunning 2.0\nrunning 4.0\n"
    trainer.join()


@pytest.mark.slow
def test_a_trial_that_follows_two_workers_answers_like_a_new_one(out_dir, monkeypatch, rng):
    monkeypatch.setenv("WORLD_SIZE", "2")
    hooks, modes = [], [tevent.modes.TRAIN, tevent.modes.EVAL]
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        hooks.append(record_steps(every_step(out_dir, include_workers="all"), 1))

    def answers(trial):
        tensor = trial.tensor("x")
        return [
            (trial.steps(mode, True), {s: v[0] for s, v in tensor.values(mode, worker).items()})
            for mode in (tevent.modes.GLOBAL, *modes)
            for worker in (None, "worker_1")
        ]

    follower = tevent.create_trial(out_dir)
    for number in range(12):
        hook = hooks[rng.integers(2)]
        if rng.random() < 0.7:  # else the name repeats within its step
            hook.set_mode(modes[hook.step % 2])
            hook.begin_step()
        hook.save_tensor("x", number)
        fresh = answers(tevent.create_trial(out_dir))
        assert answers(follower) == fresh
