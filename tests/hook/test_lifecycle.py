"""Building, stepping, closing and restarting a hook."""

import random
import shutil
import threading

import numpy as np
import pytest

import tevent
from tests.runs import eventually, every_step, record_steps
from tests.store.faulty import faulty
from tevent.exceptions import (
    SMDebugRuntimeError,
    SMDebugTypeError,
    SMDebugValueError,
    TeventWarning,
)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"on_error": "rase"}, SMDebugValueError, "'rase'; did you mean 'raise'"),
        ({"include_workers": "al"}, SMDebugValueError, "'al'; did you mean 'all'"),
        ({"compression": "zst"}, SMDebugValueError, "'zst'; did you mean 'zstd'"),
        ({"flush_seconds": 0}, SMDebugValueError, "flush_seconds must be above zero"),
        ({"flush_seconds": float("nan")}, SMDebugValueError, "flush_seconds"),
        ({"max_buffer_bytes": "1G"}, SMDebugTypeError, "max_buffer_bytes must be a number"),
        ({"include_regex": "a("}, SMDebugValueError, r"'a\('"),
        ({"include_collections": [3]}, SMDebugTypeError, "name must be a string, not 3"),
        ({"reduction_config": ["max"]}, SMDebugTypeError, "must be a ReductionConfig"),
        ({"save_config": 5}, SMDebugTypeError, "SaveConfig"),
    ],
)
def test_a_bad_argument_raises_before_anything_is_written(out_dir, arguments, error, message):
    with pytest.raises(error, match=message):
        tevent.Hook(out_dir, **arguments)
    assert not out_dir.exists()


def test_d19_out_dir_is_required():
    with pytest.raises(RuntimeError, match="needs out_dir"):
        tevent.Hook()


def test_an_out_dir_that_cannot_be_made_fails_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        tevent.Hook(tmp_path / "file" / "run")


def test_out_dir_expands_home_and_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    hooks = [every_step("~/a"), every_step("b [1]*")]
    monkeypatch.chdir("/")
    for hook, name in zip(hooks, ["a", "b [1]*"], strict=True):
        record_steps(hook, 2, size=5000).close()
        assert tevent.create_trial(tmp_path / name).tensor("x").value(1)[0] == 1


def test_set_mode_takes_only_modes(out_dir):
    with pytest.raises(SMDebugValueError, match="'train'; did you mean 'TRAIN'"):
        tevent.Hook(out_dir).set_mode("train")


def test_explicit_step_numbers_must_increase(out_dir):
    with every_step(out_dir) as hook:
        for step in (10, np.int64(20), None):
            hook.begin_step(step)
            hook.save_scalar("x", 1.0)
        with pytest.raises(SMDebugValueError, match="step 21 does not come after step 21"):
            hook.begin_step(21)
        with pytest.raises(SMDebugTypeError, match="2.5"):
            hook.begin_step(2.5)
    assert tevent.create_trial(out_dir).steps() == [10, 20, 21]


def test_close_ends_the_run_and_later_saves_warn_once(out_dir):
    hook = record_steps(every_step(out_dir), 2)
    assert not tevent.has_training_ended(out_dir)
    hook.close()
    hook.close()
    hook.flush()
    assert tevent.has_training_ended(out_dir)
    with pytest.warns(TeventWarning, match="closed") as caught:
        record_steps(hook, 2).save_scalar("late", 1.0)
    assert len(caught) == 1
    assert tevent.create_trial(out_dir).events().num_rows == 2


def test_closing_stops_every_thread(out_dir):
    before = set(threading.enumerate())
    record_steps(every_step(out_dir), 2, size=5000).close()
    eventually(lambda: set(threading.enumerate()) <= before)


def test_recording_draws_no_random_numbers_of_the_program(out_dir):
    python_state, numpy_state = random.getstate(), np.random.get_state()[1].copy()
    record_steps(every_step(out_dir), 2, size=5000).close()
    assert random.getstate() == python_state
    assert np.array_equal(np.random.get_state()[1], numpy_state)


def test_an_exception_through_the_block_fails_the_run_and_keeps_its_rows(out_dir):
    with pytest.raises(KeyError), every_step(out_dir) as hook:
        record_steps(hook, 3)
        raise KeyError
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("failed", [0, 1, 2])


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("pass", "finished"), ("1 / 0", "failed")])
def test_exit_without_close_keeps_everything(run_python, out_dir, ending, status):
    script = f"""
        import sys
        from tests.runs import every_step, record_steps
        record_steps(every_step(sys.argv[1]), 10, size=100_000)
        {ending}
    """
    result = run_python(script, out_dir, check=False)
    assert "tevent" not in result.stderr
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == (status, list(range(10)))
    assert trial.tensor("x").value(9)[-1] == 9


def test_a_deleted_run_warns_once_and_stays_deleted(out_dir):
    hook = record_steps(every_step(out_dir), 1)
    hook.flush()
    shutil.rmtree(out_dir)
    with pytest.warns(TeventWarning, match="was deleted") as caught:
        record_steps(hook, 2, size=100_000).flush()
        record_steps(hook, 2, size=100_000).close()
    assert len(caught) == 1
    assert not out_dir.exists()


def test_a_hook_stays_out_of_a_new_run_at_its_old_path(out_dir):
    old = record_steps(every_step(out_dir), 1, name="old")
    old.flush()
    shutil.rmtree(out_dir)
    new = record_steps(every_step(out_dir), 2, name="new")
    with pytest.warns(TeventWarning, match="was deleted"):
        record_steps(old, 2, size=5000, name="old").close()
    new.close()
    assert tevent.create_trial(out_dir).tensor_names() == ["new"]
    assert not list(out_dir.glob("tensors/*"))


def test_d19_a_finished_run_is_refused_unless_resumed(out_dir):
    record_steps(every_step(out_dir), 2).close()
    with pytest.raises(SMDebugRuntimeError, match="finished run.*resume=True"):
        every_step(out_dir)
    record_steps(every_step(out_dir, resume=True), 2).close()
    events = tevent.create_trial(out_dir).events()
    assert events["step"].to_pylist() == [0, 1, 2, 3]
    assert events["attempt"].to_pylist() == [0, 0, 1, 1]


def test_a_worker_that_is_being_written_is_refused(out_dir):
    record_steps(every_step(out_dir), 1)
    with pytest.raises(SMDebugRuntimeError, match="worker_0 .* is still being written"):
        every_step(out_dir)


@pytest.mark.slow
@pytest.mark.parametrize("same_hook", [True, False])
def test_going_back_to_a_checkpoint_hides_the_abandoned_steps(out_dir, same_hook):
    hook = every_step(out_dir)
    hook.set_mode(tevent.modes.TRAIN)
    checkpoint = record_steps(hook, 3).state_dict()
    record_steps(hook, 5, name="abandoned")
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("abandoned").steps() == [3, 4, 5, 6]
    if not same_hook:
        hook.close()
        hook = every_step(out_dir, resume=True)
        hook.set_mode(tevent.modes.TRAIN)
    hook.load_state_dict(checkpoint)
    record_steps(hook, 2, offset=100).close()
    assert trial.steps() == trial.steps(tevent.modes.TRAIN) == [0, 1, 2, 3, 4]
    assert trial.tensor_names() == ["x"]
    assert trial.tensor("x").series()[1].tolist() == [0, 1, 2, 103, 104]


def test_load_state_dict_refuses_anything_else(out_dir):
    with pytest.raises(SMDebugValueError, match="state_dict"):
        tevent.Hook(out_dir).load_state_dict({"epoch": 3})


@pytest.mark.slow
def test_many_threads_may_save_at_once(out_dir):
    hook = every_step(out_dir, max_buffer_bytes=1 << 20, flush_seconds=0.01)
    hook.begin_step()

    def save(thread):
        for index in range(40):
            hook.save_tensor(f"{thread}/{index}", np.full(30_000, 100 * thread + index))

    threads = [threading.Thread(target=save, args=[thread]) for thread in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    hook.close()
    trial = tevent.create_trial(out_dir)
    assert trial.events()["seq"].to_pylist() == list(range(160))
    for name in trial.tensor_names():
        thread, index = map(int, name.split("/"))
        assert (trial.tensor(name).value(0) == 100 * thread + index).all()


@pytest.mark.slow
def test_going_back_never_makes_the_run_look_finished(out_dir):
    ended = []
    hook = every_step(**faulty(out_dir, lambda _: ended.append(tevent.has_training_ended(out_dir))))
    checkpoint = record_steps(hook, 1).state_dict()
    record_steps(hook, 2).load_state_dict(checkpoint)
    record_steps(hook, 1).flush()
    assert ended and not any(ended)


def test_going_back_by_step_number_warns_of_what_it_cannot_keep_right(out_dir):
    with every_step(out_dir) as hook:
        for mode in [tevent.modes.TRAIN, tevent.modes.EVAL] * 3:
            hook.set_mode(mode)
            record_steps(hook, 1)
    hook = every_step(out_dir, resume=True)
    hook.save_scalar("early", 1.0)
    with pytest.warns(TeventWarning) as caught:
        hook.begin_step(2)
    early, counters = (str(warning.message) for warning in caught)
    assert "filed under step 6" in early and "load_state_dict() restores them" in counters
