"""In a large job a rank reads what is its own, and a reader what is new."""

import dataclasses
import os
import threading

import pytest

import tevent
from tests.durability.crowds import Crowd, put
from tests.durability.jobs import advance, as_rank, edit_head, kill, plain_rows, worker
from tests.runs import eventually, every_step, record_steps
from tevent._store import places
from tevent._store.files import listings
from tevent._store.files.folder import RunFolder
from tevent._store.format import EVENTS, EventFile, head_path
from tevent._store.liveness import start_ticks, this_process
from tevent._store.read.catalog import Catalog
from tevent._store.read.reader import RunReader
from tevent._store.write import continuations, merger, recent
from tevent.exceptions import SMDebugRuntimeError
from tevent.rules import ExplodingTensor
from tevent.trials import _polling

SIZE = 40


@pytest.fixture(scope="module")
def crowd():
    return Crowd(SIZE, 12)


@pytest.fixture
def touched(monkeypatch):
    """The paths that are read, or that a listing of rows returns."""
    paths, read, list_folder = [], RunFolder.read, RunFolder.list

    def listing(folder, name, part=None):
        found = list_folder(folder, name, part)
        paths.extend(f"{name}/{file}" for file in found if not name.startswith("meta"))
        return found

    monkeypatch.setattr(RunFolder, "list", listing)
    monkeypatch.setattr(RunFolder, "read", lambda f, path: paths.append(path) or read(f, path))
    return paths


def ranks_in(paths, attempts=1):
    text = " ".join(paths)
    return {r for r in range(SIZE) for a in range(attempts) if Crowd.id(r, a) in text}


def edit_heads(out_dir, ranks, **changes):
    for rank in ranks:
        edit_head(out_dir / head_path(Crowd.id(rank)), **changes)


def test_a_rank_joins_its_job_after_reading_a_few_peers(out_dir, crowd, touched):
    put(out_dir, crowd.files(range(SIZE - 1), range(3)))
    with advance(worker(out_dir, SIZE - 1, SIZE), 2) as hook:
        assert hook.session.attempt.continuation.attempt == 0
    assert ranks_in(touched) == {0, 1}
    assert tevent.create_trial(out_dir).steps() == [0, 1]


def test_peers_from_before_the_process_began_are_all_read(out_dir, crowd, monkeypatch):
    put(out_dir, crowd.files(range(SIZE - 1), range(3)))
    edit_heads(out_dir, [20], status="failed")
    monkeypatch.setattr("tevent._store.write.attempts.start_time", lambda _: 1e10)
    monkeypatch.setattr(continuations, "TURN_SECONDS", 0.0)
    with worker(out_dir, SIZE - 1, SIZE) as hook:
        assert hook.session.attempt.continuation.attempt == 1


def test_a_finished_run_and_a_rank_that_is_taken_are_refused(out_dir, crowd):
    put(out_dir, crowd.files(range(SIZE), range(1)))
    parent = {"pid": os.getppid(), "start_ticks": start_ticks(os.getppid())}
    edit_heads(out_dir, [30], process=this_process() | parent)
    with as_rank(30, SIZE), pytest.raises(SMDebugRuntimeError, match="still being written"):
        every_step(out_dir, include_workers="all")
    edit_heads(out_dir, range(SIZE), status="finished")
    with as_rank(30, SIZE), pytest.raises(SMDebugRuntimeError, match="finished run"):
        every_step(out_dir, include_workers="all")


def test_one_rank_works_out_a_restart_and_each_settles_its_own(out_dir, crowd, touched):
    for attempt in range(2):
        put(out_dir, crowd.files(range(SIZE), range(10), attempt, is_alive=False))
    ahead = crowd.files([20], range(10, 12), attempt=1)  # rows that its head does not mention
    put(out_dir, {path: ahead[path] for path in ahead if path.startswith("live")})
    with worker(out_dir, 0, SIZE) as first:
        eventually(lambda: not first.session.attempt.writer._publisher.merger.is_busy)
        assert ranks_in(touched) == {0}
        assert EventFile("live", crowd.id(5, 1), 0, 0).path not in touched
        touched.clear()
        with worker(out_dir, 30, SIZE) as other:
            assert first.step == other.step == 12
        assert ranks_in(touched, 2) == {0, 30}
        assert ranks_in([path for path in touched if not path.startswith("meta")], 2) == {30}
    assert ranks_in([file.name for file in out_dir.glob("live/*")], 2) == {*range(1, SIZE)} - {30}


def test_a_rank_waits_for_the_note_and_trusts_no_outdated_one(out_dir, crowd, monkeypatch):
    put(out_dir, crowd.files(range(SIZE), range(3), is_alive=False))
    monkeypatch.setattr(continuations, "TURN_SECONDS", 60.0)
    folder, calls, real = RunFolder(out_dir), [], continuations.worked_out
    monkeypatch.setattr(continuations, "worked_out", lambda *a: calls.append(1) or real(*a))

    def ask(rank):
        found.append(continuations.shared(folder, 1, rank, places.Places(folder), set()).last_step)

    found, waiting = [], threading.Thread(target=ask, args=[7])
    waiting.start()
    ask(0)
    waiting.join()
    assert (found, calls) == ([1, 1], [1])
    for path, content in crowd.files(range(SIZE), range(3, 4), is_alive=False).items():
        (out_dir / path.replace(".json", "-1.json")).write_bytes(content)
    ask(0)
    assert found[-1] == 2


@pytest.mark.parametrize("size_after", [3, 2])
def test_a_restart_by_places_leaves_events_whole(out_dir, monkeypatch, size_after):
    monkeypatch.setattr(places, "FEW", 1)
    hooks = [advance(worker(out_dir, rank, 3), 4) for rank in range(3)]
    for hook in hooks:
        kill(out_dir, hook)
    hooks = []
    for rank in range(size_after):
        with as_rank(rank, size_after):
            hooks.append(hook := every_step(out_dir, include_workers="all"))
            hook.load_state_dict({"step": 1, "mode_steps": {}})
            hook.begin_step()
    for hook in hooks:
        advance(hook, 2).close()
    assert tevent.verify(out_dir).ok and tevent.create_trial(out_dir).status == "finished"
    assert sorted(plain_rows(out_dir)["step"].to_pylist()) == [0] * 3 + [1] * 3 + [2] * size_after


def test_in_training_no_writer_reads_the_head_of_another(out_dir, tmp_path, touched, monkeypatch):
    monkeypatch.setattr(recent, "MOST_BYTES", 0)
    options = {"tensorboard_dir": str(tmp_path / "board"), "rules": [ExplodingTensor]}
    with worker(out_dir, 0, 2) as other, worker(out_dir, 1, 2, **options) as hook:
        touched.clear()
        for _ in range(4):
            for each in (other, hook):
                record_steps(each, 1).flush()
        reader = recent.RecentReader(hook.session.attempt.writer)
        reader._stored.refresh()
        assert list(reader._stored.visible.values()) == [3]
        assert not [path for path in touched if other.session.attempt.writer.id in path]


def test_a_refresh_lists_only_what_the_heads_do_not_name(out_dir, crowd, touched):
    put(out_dir, crowd.files(range(SIZE), range(2)))
    (reader := RunReader(RunFolder(out_dir))).refresh()
    touched.clear()
    put(out_dir, crowd.files([3], range(2, 4)) | crowd.files([4], range(2, 12)))
    reader.refresh()
    assert ranks_in([path for path in touched if path.startswith("live")]) == {4}
    assert [reader.visible[crowd.id(rank)] for rank in (2, 3, 4)] == [1, 3, 11]
    assert reader.table(["step"]).num_rows == 2 * SIZE + 2 + 10 and not reader.losses


def test_a_restart_makes_a_follower_look_for_a_file_that_no_head_names(out_dir, crowd):
    put(out_dir, crowd.files([0], range(2)))
    (reader := RunReader(RunFolder(out_dir))).refresh()
    last = crowd.files([0], range(2, 4))
    put(out_dir, {path: last[path] for path in last if path.startswith("live")})
    put(out_dir, crowd.files([0], range(2, 3)) | crowd.files([0], range(1), attempt=1))
    reader.refresh()
    assert reader.visible[crowd.id(0)] == 3


def test_a_follower_keeps_up_with_merges_without_listing_old_files(out_dir, touched, monkeypatch):
    monkeypatch.setattr(merger, "MERGE_FILES", 2)
    with every_step(out_dir, flush_seconds=3600) as hook:
        reader = RunReader(RunFolder(out_dir))
        for step in range(12):
            record_steps(hook, 1).flush()
            eventually(lambda odd=step % 2: len(list(out_dir.glob("live/*"))) == 1 - odd)
            touched.clear()
            reader.refresh()
            assert sorted(reader.table(["step"])["step"].to_pylist()) == list(range(step + 1))
            assert len({path for path in touched if path.startswith("events")}) <= 2
        (fresh := Catalog(reader.folder)).relist()
        assert (reader._catalog.files, reader._catalog.sizes) == (fresh.files, fresh.sizes)


def test_a_thorough_listing_shows_a_file_that_replaces_old_ones(out_dir):
    id = Crowd.id(0)
    old = [EventFile(EVENTS, id, seq, seq) for seq in range(3)]
    put(out_dir, {file.path: b"" for file in old})
    (catalog := Catalog(RunFolder(out_dir))).relist()
    new = dataclasses.replace(old[0], last_seq=1, revision=1)
    put(out_dir, {new.path: b"new"})
    for file in old[:2]:
        (out_dir / file.path).unlink()
    catalog.relist()
    assert (catalog.files, catalog.sizes) == ({id: [new, old[2]]}, {new: 3, old[2]: 0})


def test_a_listing_of_a_disk_follows_links_and_passes_over_broken_ones(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    (tmp_path / "folder").mkdir()
    for name, target in {"link": "file", "broken": "nothing", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)
    found = listings.on_disk(str(tmp_path), None)
    assert {name: entry.size for name, entry in found.items()} == {"file": 3, "link": 3}


def test_a_remote_store_is_asked_no_more_often_than_a_writer_flushes(monkeypatch):
    pauses = []
    monkeypatch.setattr(_polling, "time", type("Clock", (), {}))
    _polling.time.monotonic, _polling.time.sleep = lambda: sum(pauses), pauses.append
    patience = _polling.Patience(60, is_remote=True)
    while patience.pause():
        pass
    assert (pauses[0], max(pauses), sum(pauses)) == (2, 5, 60)
