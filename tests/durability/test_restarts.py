"""The same job, started again."""

import json
import os
import threading
import time

import pytest

import tevent
from tests.durability.jobs import advance, as_rank, edit_head, head_file, kill, snapshot, worker
from tests.runs import every_step, record_steps
from tevent.exceptions import SMDebugRuntimeError, TeventWarning


def series(out_dir, rank=0):
    tensor = tevent.create_trial(out_dir).tensor("scalar/x")
    return tensor.series(worker=f"worker_{rank}")[1].tolist()


def test_abandoned_steps_stay_hidden_and_no_file_is_changed(out_dir):
    hook = record_steps(every_step(out_dir), 100)
    checkpoint = hook.state_dict()
    kill(out_dir, record_steps(hook, 51, size=2000))
    first = snapshot(out_dir)
    hook = every_step(out_dir)
    hook.load_state_dict(checkpoint)
    kill(out_dir, record_steps(hook, 22, offset=1000))
    second = snapshot(out_dir)
    assert tevent.create_trial(out_dir).steps() == list(range(121))
    record_steps(every_step(out_dir), 2, offset=2000).close()
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("finished", list(range(123)))
    assert trial.events()["mean"].to_pylist() == [*range(100), *range(1100, 1121), 2121, 2122]
    assert first.items() <= second.items() <= snapshot(out_dir).items()


def test_a_kill_between_a_file_and_its_head_loses_no_step(out_dir):
    kill(out_dir, hook := record_steps(every_step(out_dir), 5))
    edit_head(head_file(out_dir, hook), last_seq=-1, last_ended_step=-1, mode_steps={})
    assert every_step(out_dir).step == 3


def test_a_worker_on_another_machine_is_refused_only_while_its_heartbeat_moves(out_dir):
    kill(out_dir, hook := record_steps(every_step(out_dir), 3))
    file, stop = head_file(out_dir, hook), threading.Event()

    def beat():
        while not stop.wait(0.02):
            edit_head(file, heartbeat=time.time())

    edit_head(file, heartbeat=time.time(), heartbeat_seconds=5)
    (thread := threading.Thread(target=beat)).start()
    try:
        with pytest.raises(SMDebugRuntimeError, match="still being written"):
            every_step(out_dir)
    finally:
        stop.set()
        thread.join()
    edit_head(file, heartbeat=time.time(), heartbeat_seconds=0.05)
    assert every_step(out_dir).step == 1


@pytest.mark.slow
def test_a_worker_of_another_process_on_this_machine_is_refused(run_python, out_dir):
    record_steps(every_step(out_dir), 1)
    result = run_python("import sys, tevent; tevent.Hook(sys.argv[1])", out_dir, check=False)
    assert f"still being written, by process {os.getpid()}" in result.stderr


@pytest.mark.parametrize("ranks", [[0], [0, 1], [1, 0], [0, 1, 2], [2, 1, 0]])
def test_all_ranks_of_any_world_go_on_after_the_last_step_that_all_ended(out_dir, ranks):
    for hook in [advance(worker(out_dir, rank, 2), last) for rank, last in enumerate([6, 3])]:
        kill(out_dir, hook)
    for rank in ranks:
        advance(hook := worker(out_dir, rank, len(ranks)), 4, offset=100).flush()
        assert tevent.create_trial(out_dir).steps()[:3] == [0, 1, 2]
        hook.close()
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("finished", [0, 1, 2, 3, 4])
    assert series(out_dir) == [0, 1, 2, 103, 104]
    assert trial.tensor("scalar/x").workers(3) == [f"worker_{rank}" for rank in sorted(ranks)]


@pytest.mark.parametrize("ranks", [[0, 1], [1, 0]])
def test_ranks_agree_on_the_step_after_one_of_them_never_began(out_dir, ranks):
    kill(out_dir, advance(worker(out_dir, 0, 2), 5))
    for first_step in (0, 2, 4):
        hooks = [worker(out_dir, rank, 2) for rank in ranks]
        assert [hook.step for hook in hooks] == [first_step] * 2
        for hook in hooks:
            kill(out_dir, advance(hook, first_step + 2))


def test_a_finished_run_is_refused_by_every_writing_rank(out_dir):
    for rank in (0, 1):
        advance(worker(out_dir, rank, 2), 1).close()
    for rank in (0, 1):
        with pytest.raises(SMDebugRuntimeError, match="finished run"):
            worker(out_dir, rank, 2)


@pytest.fixture
def checkpoints(tmp_path, monkeypatch):
    (folder := tmp_path / "checkpoints").mkdir()
    (config := tmp_path / "config.json").write_text(json.dumps({"LocalPath": str(folder)}))
    monkeypatch.setenv("CHECKPOINT_CONFIG_FILE_PATH", str(config))
    return folder


def test_d17_sagemakers_checkpoints_are_followed(out_dir, checkpoints):
    hook = every_step(out_dir, include_collections="default")
    hook.set_mode(tevent.modes.TRAIN)
    for version in (1, 2):
        record_steps(hook, 3)
        (checkpoints / "model").write_text(str(version))
        os.utime(checkpoints / "model", (version, version))
    record_steps(hook, 1)
    (checkpoints / "model.sagemaker-uploaded").touch()
    kill(out_dir, record_steps(hook, 3))
    assert json.loads((checkpoints / "metadata.json").read_text()) == [
        {
            "training-run": 0,
            "latest-global-step-saved": step,
            "latest-global-step-seen": step,
            "latest-mode-step": {"GLOBAL": step, "TRAIN": step},
        }
        for step in (2, 5)
    ]
    with every_step(out_dir) as hook:
        hook.set_mode(tevent.modes.EVAL)
        record_steps(hook, 2)
        (checkpoints / "later").touch()
    trial = tevent.create_trial(out_dir)
    assert (trial.steps(), trial.steps(tevent.modes.EVAL)) == (list(range(8)), [0, 1])
    assert json.loads((checkpoints / "metadata.json").read_text())[-1]["training-run"] == 1


def test_smdebugs_own_metadata_starts_a_new_folder_and_yields_to_a_state_dict(out_dir, checkpoints):
    (checkpoints / "metadata.json").write_text(
        '[{"training-run": 0, "latest-global-step-saved": 2, "latest-global-step-seen": 2, '
        '"latest-mode-step": {"GLOBAL": 2, "TRAIN": 2}}]'
    )
    assert record_steps(every_step(out_dir / "a"), 1).step == 3
    hook = every_step(out_dir / "b")
    hook.load_state_dict({"step": 9, "mode_steps": {}})
    assert record_steps(hook, 1).step == 10


def test_a_foreign_metadata_file_is_left_alone(out_dir, checkpoints):
    (checkpoints / "metadata.json").write_text('{"epoch": 3}')
    with pytest.warns(TeventWarning, match="metadata.json"):
        hook = record_steps(every_step(out_dir), 1)
    (checkpoints / "model").touch()
    hook.close()
    assert (checkpoints / "metadata.json").read_text() == '{"epoch": 3}'


def test_only_rank_0_notes_checkpoints(out_dir, checkpoints):
    with as_rank(1, 2), every_step(out_dir, include_workers="all") as hook:
        record_steps(hook, 1)
        (checkpoints / "model").touch()
    assert not (checkpoints / "metadata.json").exists()
