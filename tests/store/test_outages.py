"""A disk that fails for a while, or a folder that is out of sight, costs no row and no job."""

import errno
import os
import shutil
import threading
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem

import tevent
from tests.durability.jobs import ANOTHER_MACHINE, edit_head, head_file, kill, plain_rows
from tests.runs import eventually, every_step, record_steps
from tests.store.faulty import FullDisk, faulty
from tevent._store.files import folder, listings, presence, retries
from tevent._store.parquet import event_files
from tevent._store.read import row_groups
from tevent._store.write import delivery, publisher
from tevent.exceptions import (
    DamagedRunError,
    DataLossError,
    RunNotFound,
    SMDebugValueError,
    TeventWarning,
)
from tevent.trials._live_feed import follow

pytestmark = pytest.mark.slow

EVERYWHERE = ("heads", "collections", "live", "events", "tensors")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_DELAY", 0.0001)
    monkeypatch.setattr(folder, "MOMENT_SECONDS", 0.2)
    monkeypatch.setattr(delivery, "MOMENT_SECONDS", 0.2)


@pytest.fixture
def broken_spool(spool):
    """Its disk is full too, so files can only wait in memory."""
    spool.parent.mkdir(exist_ok=True)
    spool.touch()


def assert_whole(out_dir, steps):
    trial = tevent.create_trial(out_dir)
    assert [trial.tensor("x").value(step)[-1] for step in trial.steps()] == list(range(steps))
    assert sorted(plain_rows(out_dir)["step"].to_pylist()) == list(range(steps))
    assert (trial.status, tevent.verify(out_dir).problems) == ("finished", [])


@pytest.mark.parametrize("place", ["spool", "broken_spool"])
def test_rows_and_values_wait_for_a_full_disk(out_dir, request, place):
    request.getfixturevalue(place)
    hook = record_steps(every_step(**faulty(out_dir, disk := FullDisk())), 2, size=5000)
    disk.full = EVERYWHERE
    with pytest.warns(TeventWarning, match="files wait in.*No space left") as warned:
        for _ in range(3):
            record_steps(hook, 2, size=5000).flush()
    disk.full = ()
    hook.close()
    assert len(warned) == 1 and ("memory" in str(warned[0].message)) == (place != "spool")
    assert_whole(out_dir, 8)


def test_memory_is_bounded_and_what_exceeds_it_is_counted(out_dir, broken_spool):
    hook = every_step(**faulty(out_dir, disk := FullDisk()), max_buffer_bytes=1 << 20)
    record_steps(hook, 1).flush()
    disk.full = EVERYWHERE
    with pytest.warns(TeventWarning), pytest.raises(DataLossError, match="store 0 rows"):
        record_steps(hook, 10, size=25_000).flush()
    assert 0 < hook.session.attempt.writer._publisher.delivery._spool._held_bytes <= 1 << 19
    disk.full = ()


def test_what_was_only_in_memory_at_the_end_is_told_to_readers(out_dir, broken_spool, monkeypatch):
    monkeypatch.setenv("TEVENT_CLOSE_SECONDS", "0")
    hook = record_steps(every_step(**faulty(out_dir, disk := FullDisk())), 2)
    hook.flush()
    disk.full = ("live", "events")
    with pytest.warns(TeventWarning), pytest.raises(DataLossError, match="store 3 rows"):
        record_steps(hook, 3).close()
    with pytest.warns(TeventWarning, match="could not store 3 rows"):
        assert tevent.create_trial(out_dir).steps() == [0, 1]


def test_rows_overtake_values_for_which_there_is_no_room(out_dir, monkeypatch):
    monkeypatch.setattr(delivery, "OVERTAKE_SECONDS", 0)
    monkeypatch.setattr(delivery, "HEARTBEAT_SECONDS", 1e-6)
    hook = record_steps(every_step(**faulty(out_dir, disk := FullDisk())), 1, size=5000)
    hook.flush()
    disk.full = ("tensors",)
    with pytest.warns(TeventWarning, match="files wait in"):
        record_steps(hook, 2, size=5000).flush()
    tensor = tevent.create_trial(out_dir).tensor("x")
    assert tensor.series()[1].tolist()[:2] == [0, 1]
    with pytest.raises(DamagedRunError, match="missing"):
        tensor.value(1)
    disk.full = ()
    hook.close()
    assert_whole(out_dir, 3)


def test_a_restart_sends_what_the_last_attempt_had_to_leave(out_dir, spool, monkeypatch):
    monkeypatch.setenv("TEVENT_CLOSE_SECONDS", "0")
    hook = record_steps(every_step(**faulty(out_dir, disk := FullDisk())), 2, size=5000)
    disk.full = EVERYWHERE
    with pytest.warns(TeventWarning, match="wait in"):
        hook.session.end("SIGTERM")
    record_steps(every_step(out_dir), 2, size=5000).close()
    assert_whole(out_dir, 4)
    assert not any(spool.iterdir())


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("moved", ["mount", "mount/run", "mount/run/meta"])
def test_a_folder_that_comes_back_is_written_again(tmp_path, moved, steps_before):
    run = tmp_path / "mount/run"
    hook = record_steps(every_step(run, on_error="raise"), steps_before, size=5000)
    with pytest.warns(TeventWarning, match="out of sight"):
        (tmp_path / moved).rename(tmp_path / "away")
        record_steps(hook, 4 - steps_before, size=5000).flush()
    assert not (tmp_path / moved).exists()
    threading.Timer(0.5, (tmp_path / "away").rename, [tmp_path / moved]).start()
    hook.close()
    assert_whole(run, 4)


def test_going_back_a_step_does_not_make_a_deleted_run_again(out_dir, spool):
    hook = record_steps(every_step(out_dir), 1)
    state = hook.state_dict()
    record_steps(hook, 2).flush()
    with pytest.warns(TeventWarning, match="was deleted"):
        shutil.rmtree(out_dir)
        hook.load_state_dict(state)
        record_steps(hook, 2, size=5000).close()
    assert not out_dir.exists() and not list(spool.glob("*"))


def test_empty_folders_are_made_again(out_dir):
    hook = every_step(out_dir, rules="ExplodingTensor")
    for _ in range(3):
        record_steps(hook, 1, size=5000).flush()
        for path in sorted(out_dir.rglob("*"), reverse=True):
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()
    hook.close()
    assert_whole(out_dir, 3)


def failing(monkeypatch, owner, method, times, error):
    real, left = getattr(owner, method), [times]

    def call(*arguments, **options):
        left[0] -= 1
        if left[0] >= 0:
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, call)
    return left


@pytest.mark.parametrize("times", [1, 100])
@pytest.mark.parametrize("read", [(listings, "on_disk"), (LocalFileSystem, "cat_file")])
def test_no_failed_read_ends_the_job_at_its_first_step(out_dir, monkeypatch, read, times):
    hook = every_step(out_dir)
    left = failing(monkeypatch, *read, times, OSError(errno.ESTALE, "stale"))
    record_steps(hook, 2)
    assert left[0] < times
    left[0] = 0
    hook.close()
    assert_whole(out_dir, 2)


def test_a_stale_handle_in_the_middle_of_a_file_is_no_damage(out_dir, monkeypatch):
    record_steps(every_step(out_dir), 3).close()
    failing(monkeypatch, row_groups, "read_groups", 2, OSError(errno.ESTALE, "stale"))
    assert tevent.create_trial(out_dir).events()["step"].to_pylist() == [0, 1, 2]


def test_one_empty_listing_is_not_a_deleted_run(out_dir, monkeypatch):
    record_steps(every_step(out_dir), 3).flush()
    trial = tevent.create_trial(out_dir)
    failing(monkeypatch, listings, "on_disk", 3, FileNotFoundError())
    assert trial.steps() == [0, 1]


def test_a_follower_outlasts_an_outage_and_the_silence_that_it_caused(out_dir, monkeypatch):
    kill(out_dir, hook := record_steps(every_step(out_dir), 2, name="loss"), heartbeat=2e9)
    trial = tevent.create_trial(out_dir)
    trial.dynamic_refresh = False
    news = follow(trial._run, [], None, 1)
    next(news)
    edit_head(file := head_file(out_dir, hook), heartbeat=0.0, process=ANOTHER_MACHINE)
    failing(monkeypatch, listings, "on_disk", 2 * folder.READ_TRIES, ConnectionError("down"))
    threading.Timer(2.5, edit_head, [file], {"status": "finished"}).start()
    with pytest.warns(TeventWarning, match="waiting for.*down") as warned:
        assert list(news)[-1]["status"] == "finished"
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore::tevent.exceptions.TeventWarning")
def test_a_wait_outlasts_a_missing_folder_but_not_for_good(out_dir, monkeypatch):
    hook = record_steps(every_step(out_dir), 2)
    trial = tevent.create_trial(out_dir)
    record_steps(hook, 2).flush()
    out_dir.rename(away := out_dir.with_name("away"))
    threading.Timer(0.6, away.rename, [out_dir]).start()
    trial.wait_for_steps(2)
    monkeypatch.setattr(presence, "MISSING_SECONDS", 0.3)
    out_dir.rename(away)
    with pytest.raises(RunNotFound):
        trial.wait_for_steps(9)
    away.rename(out_dir)


def test_a_run_reads_whole_as_other_tools_leave_it(out_dir, tmp_path):
    with every_step(out_dir, rules="ExplodingTensor") as hook:
        record_steps(hook, 3, size=5000).save_scalar("loss", float("nan"))
    shutil.copytree(out_dir, linked := tmp_path / "linked", copy_function=os.symlink)
    for path in list(linked.rglob("*")):
        if path.is_file():
            path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
            path.with_name(f"{path.name}.crc").symlink_to("nowhere")
        elif not any(path.iterdir()):
            path.rmdir()
    trial = tevent.create_trial(linked)
    assert (trial.events(), len(trial.firings())) == (tevent.create_trial(out_dir).events(), 1)
    assert trial.tensor("x").value(2)[0] == 2
    assert vars(tevent.verify(linked)) == vars(tevent.verify(out_dir))
    assert vars(tevent.repair(linked)) == {"sent": [], "published": [], "removed": [], "left": []}


@pytest.mark.parametrize("heads", ["*-*.json", "*.json"])
def test_a_writer_whose_head_is_lost_is_not_overlooked(out_dir, heads):
    record_steps(first := every_step(out_dir), 2).close()
    record_steps(every_step(out_dir, resume=True), 2).close()
    for file in out_dir.glob(f"meta/heads/{first.session.attempt.writer.id}{heads}"):
        file.unlink()
    with pytest.warns(TeventWarning, match="lacks the last head"):
        assert tevent.create_trial(out_dir).events()["step"].to_pylist() == [0, 1, 2, 3]


@pytest.mark.parametrize("url", ["s3://bucket/run", "simplecache::s3://bucket/run", "hdfs://a/b"])
def test_a_url_that_pathlib_has_mangled_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for path in (Path(url), Path(url).resolve()):
        for build in (tevent.Hook, tevent.create_trial, lambda p: tevent.Hook("a", True, p)):
            with pytest.raises(SMDebugValueError, match="pathlib"):
                build(path)
    assert not os.listdir()


def test_a_run_that_went_to_such_a_folder_can_still_be_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record_steps(every_step("elsewhere/run"), 1).close()
    os.rename("elsewhere", "s3:")
    assert tevent.create_trial("./s3:/run").steps() == [0]


def test_a_file_that_vanishes_half_read_gives_no_row_twice(out_dir, monkeypatch):
    monkeypatch.setattr(event_files, "ROW_GROUP_ROWS", 4)
    monkeypatch.setattr(row_groups, "WHOLE_FILE_BYTES", 0)
    monkeypatch.setattr("tevent._store.read.reader._PIECE_ROWS", 1)
    hook = record_steps(every_step(out_dir), 10)
    state = hook.state_dict()
    record_steps(hook, 10).close()
    url = faulty(out_dir, lambda path: None)
    reader = tevent.create_trial(url["out_dir"], storage_options=url["storage_options"])._run.reader
    pieces = reader.scan(["step"])
    steps = next(pieces)["step"].to_pylist()
    with every_step(out_dir, resume=True) as hook:
        hook.load_state_dict(state)
        record_steps(hook, 1)
        eventually(lambda: list(out_dir.glob("abandoned/*")))
    steps += [step for piece in pieces for step in piece["step"].to_pylist()]
    assert sorted(steps) == list(range(20))


@pytest.mark.parametrize("outage", ["full disk", "missing folder"])
def test_going_back_to_a_checkpoint_outlasts_an_outage(out_dir, outage):
    hook = record_steps(every_step(**faulty(out_dir, disk := FullDisk())), 2, size=5000)
    state = hook.state_dict()
    record_steps(hook, 1, offset=100).flush()
    away = out_dir.with_name("away")
    with pytest.warns(TeventWarning, match="files wait in"):
        disk.full = EVERYWHERE if outage == "full disk" else ()
        if not disk.full:
            out_dir.rename(away)
        record_steps(hook, 1, offset=100)
        hook.load_state_dict(state)
        record_steps(hook, 3, size=5000).flush()
    if not disk.full:
        away.rename(out_dir)
    disk.full = ()
    hook.close()
    assert_whole(out_dir, 5)


def test_a_job_that_goes_back_and_then_fails_has_failed(out_dir):
    with pytest.raises(MemoryError), every_step(out_dir) as hook:
        state = record_steps(hook, 2).state_dict()
        record_steps(hook, 2).load_state_dict(state)
        raise MemoryError
    assert tevent.create_trial(out_dir).status == "failed"


def test_one_failed_read_of_the_spool_loses_nothing(out_dir, monkeypatch):
    hook = record_steps(every_step(**faulty(out_dir, disk := FullDisk())), 2)
    disk.full = EVERYWHERE
    left = failing(monkeypatch, Path, "read_bytes", 1, OSError(errno.ESTALE, "stale"))
    with pytest.warns(TeventWarning, match="files wait in"):
        record_steps(hook, 2).flush()
    disk.full = ()
    hook.close()
    assert left[0] <= 0
    assert_whole(out_dir, 4)


def test_close_waits_for_room_to_merge(out_dir):
    hook = record_steps(every_step(**faulty(out_dir, disk := FullDisk())), 3)
    disk.full = ("events",)
    threading.Timer(1, setattr, [disk, "full", ()]).start()
    hook.close()
    assert_whole(out_dir, 3)


def test_a_follower_waits_for_a_listing_that_is_out_of_date(out_dir, monkeypatch):
    hook = record_steps(every_step(out_dir), 2)
    trial = tevent.create_trial(out_dir)
    on_disk = listings.on_disk
    answers = [on_disk(f"{out_dir}/live", None)] * 5
    monkeypatch.setattr(publisher, "NAMED_FILES", 1)  # so that the follower has to list
    for _ in range(2):
        record_steps(hook, 1).flush()
    monkeypatch.setattr(
        listings,
        "on_disk",
        lambda path, part: (
            answers.pop() if answers and path.endswith("/live") else on_disk(path, part)
        ),
    )
    trial.wait_for_steps(2)
    assert not answers and trial._run.reader.losses == []


def test_a_torn_file_whose_steps_were_all_run_again_is_no_loss(out_dir):
    hook = record_steps(every_step(out_dir), 3)
    hook.flush()
    kill(out_dir, record_steps(hook, 3))
    max(out_dir.glob("live/*")).write_bytes(b"")
    with every_step(out_dir) as hook:
        hook.load_state_dict({"step": 1, "mode_steps": {}})
        record_steps(hook, 5)
    trial = tevent.create_trial(out_dir)
    assert (trial.events()["step"].to_pylist(), trial._run.reader.losses) == (list(range(7)), [])
