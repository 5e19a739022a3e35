"""The same job, started again."""

import json
import os
import threading
import time

import pytest

import tevent
from tests.durability.jobs import (
    advance,
    as_rank,
    edit_head,
    head_file,
    identities,
    kill,
    plain_rows,
    worker,
)
from tests.runs import eventually, every_step, record_steps
from tevent._store.files.folder import RunFolder
from tevent.exceptions import SMDebugRuntimeError, StoreUnavailable, TeventWarning


def series(out_dir, rank=0):
    tensor = tevent.create_trial(out_dir).tensor("scalar/x")
    return tensor.series(worker=f"worker_{rank}")[1].tolist()


@pytest.mark.slow
def test_abandoned_steps_are_hidden_and_kept_apart(out_dir):
    hook = record_steps(every_step(out_dir), 100)
    checkpoint = hook.state_dict()
    kill(out_dir, record_steps(hook, 51, size=2000))
    hook = every_step(out_dir)
    hook.load_state_dict(checkpoint)
    kill(out_dir, record_steps(hook, 22, offset=1000))
    assert tevent.create_trial(out_dir).steps() == list(range(121))
    record_steps(every_step(out_dir), 2, offset=2000).close()
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("finished", [*range(121), 122, 123])
    means = [*range(100), *range(1100, 1122), 2122, 2123]
    assert trial.events()["mean"].to_pylist() == means
    assert sorted(plain_rows(out_dir)["mean"].to_pylist()) == means
    assert sorted(plain_rows(out_dir, "abandoned")["mean"].to_pylist()) == list(range(100, 151))
    assert trial.seams() == [122]
    assert vars(tevent.verify(out_dir)).items() >= {"problems": [], "notes": []}.items()


def test_a_kill_between_a_file_and_its_head_loses_no_step(out_dir):
    kill(out_dir, hook := record_steps(every_step(out_dir), 5))
    edit_head(head_file(out_dir, hook), last_seq=-1, last_ended_step=-1, mode_steps={})
    assert tevent.create_trial(out_dir).steps() == [0, 1, 2, 3]
    assert every_step(out_dir).step == 4


def test_a_follower_keeps_the_rows_that_no_head_claims_when_a_restart_moves_them(out_dir):
    kill(out_dir, hook := record_steps(every_step(out_dir), 5))
    edit_head(head_file(out_dir, hook), last_seq=-1, last_ended_step=-1, mode_steps={})
    trial, live = tevent.create_trial(out_dir), list((out_dir / "live").iterdir())
    assert trial.events()["step"].to_pylist() == [0, 1, 2, 3, 4]
    with record_steps(every_step(out_dir), 1) as restarted:
        restarted.flush()
        eventually(lambda: not any(file.exists() for file in live))
        assert trial.events()["step"].to_pylist() == [0, 1, 2, 3, 4, 5]


def test_a_refresh_that_fails_halfway_does_not_freeze_a_finished_run(out_dir, monkeypatch):
    def listing(folder, path, part=None, original=RunFolder.list):
        if path == "live":
            raise StoreUnavailable("the store is away")
        return original(folder, path, part)

    with record_steps(every_step(out_dir), 2) as hook:
        trial = tevent.create_trial(out_dir)
        record_steps(hook, 2)
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(RunFolder, "list", listing)
        trial.steps()
    assert trial.events()["step"].to_pylist() == [0, 1, 2, 3]


def test_a_restart_that_is_not_told_its_step_repeats_no_step_of_any_mode(out_dir):
    hook = every_step(out_dir)
    for mode, count in ((tevent.modes.TRAIN, 3), (tevent.modes.EVAL, 2)):
        hook.set_mode(mode)
        record_steps(hook, count)
    kill(out_dir, hook)
    with every_step(out_dir) as hook:
        hook.set_mode(tevent.modes.EVAL)
        record_steps(hook, 1)
    rows = tevent.create_trial(out_dir).events()
    assert rows["step"].to_pylist() == [0, 1, 2, 3, 4, 5]
    assert rows["mode_step"].to_pylist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("step", "seams"), [(None, [3]), (3, []), (2, []), (0, [])])
def test_only_an_untold_step_is_a_seam(out_dir, step, seams):
    record_steps(every_step(out_dir), 3).session.end("KeyboardInterrupt")
    with every_step(out_dir) as hook:
        hook.begin_step(step)
        hook.save_scalar("x", 1.0)
    assert tevent.create_trial(out_dir).seams() == seams


@pytest.mark.slow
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
    assert every_step(out_dir).step == 2


@pytest.mark.slow
def test_a_worker_of_another_process_on_this_machine_is_refused(run_python, out_dir):
    record_steps(every_step(out_dir), 1)
    result = run_python("import sys, tevent; tevent.Hook(sys.argv[1])", out_dir, check=False)
    assert f"still being written, by process {os.getpid()}" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [[0], [0, 1], [1, 0], [0, 1, 2], [2, 1, 0]])
def test_all_ranks_of_any_world_go_on_after_the_last_step_that_any_began(out_dir, ranks):
    for hook in [advance(worker(out_dir, rank, 2), last) for rank, last in enumerate([6, 3])]:
        kill(out_dir, hook)
    for rank in ranks:
        advance(hook := worker(out_dir, rank, len(ranks)), 8, offset=100).flush()
        assert tevent.create_trial(out_dir).steps()[:3] == [0, 1, 2]
        hook.close()
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("finished", [0, 1, 2, 7, 8])
    assert trial.events(steps=range(7)).num_rows == 7 + 4
    assert series(out_dir)[-2:] == [107, 108]
    assert identities(plain_rows(out_dir)) == identities(trial.events())
    assert trial.tensor("scalar/x").workers(7) == [f"worker_{rank}" for rank in sorted(ranks)]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [[0, 1], [1, 0]])
def test_ranks_agree_on_the_step_after_one_of_them_never_began(out_dir, ranks):
    kill(out_dir, advance(worker(out_dir, 0, 2), 5))
    for first_step in (6, 9, 12):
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


def test_a_checkpoint_keeps_the_iterations_that_its_steps_do_not_tell(out_dir, checkpoints):
    with every_step(out_dir / "a") as hook:
        hook.load_state_dict({"step": 9, "mode_steps": {}, "train_step": 4})
        record_steps(hook, 1)
        (checkpoints / "model").touch()
    (record,) = json.loads((checkpoints / "metadata.json").read_text())
    assert record["latest-mode-step"] == {"GLOBAL": 10}
    hook = record_steps(every_step(out_dir / "b"), 1)
    assert (hook.step, hook.train_step) == (11, 5)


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
