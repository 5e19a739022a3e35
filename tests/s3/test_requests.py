"""What reading costs, counted at the proxy."""

import collections
import dataclasses
import json

import numpy as np
import pytest

import tevent
from benchmarks.harness import folder_bytes
from benchmarks.long_runs import make_run, name_of
from tests.durability.crowds import Crowd
from tests.durability.jobs import worker
from tests.runs import every_step, record_steps
from tests.s3.proxy import REFUSED
from tevent._store.files.folder import RunFolder
from tevent._store.format import EVENTS, EventFile, tensor_file_path
from tevent._store.write import publisher, writer

pytestmark = pytest.mark.slow


@pytest.fixture
def no_heartbeat(monkeypatch):
    monkeypatch.setattr(publisher, "REMOTE_HEARTBEAT_SECONDS", 3600.0)
    monkeypatch.setattr(writer, "LOOK_SECONDS", 3600.0)


def reads(proxy):
    """By method and the run's top folder."""
    requests = proxy.take_requests()
    return collections.Counter((r.method, r.key.split("/")[2]) for r in requests)


def test_one_tensor_is_fetched_by_ranges(url, proxy, rng):
    values = {f"t{n}": rng.standard_normal(50_000) for n in range(20)}
    with every_step(url) as hook:
        hook.save_tensors(values)
    tensor = tevent.create_trial(url).tensor("t7")
    proxy.take_requests()
    assert np.array_equal(tensor.value(0), values["t7"])
    fetched = [r for r in proxy.requests if "/tensors/" in r.key and r.method == "GET"]
    assert len(fetched) <= 3 and all("Range" in request.headers for request in fetched)
    assert sum(request.reply_size for request in fetched) < 1.25 * values["t7"].nbytes


@pytest.mark.parametrize("files", [100, 5000])
def test_an_idle_refresh_is_one_listing(url, proxy, server, no_heartbeat, files):
    hook = record_steps(every_step(url, flush_seconds=3600), 2)
    hook.flush()
    [head] = server.fs.find(f"{url}/meta/heads")
    other = "0" * 16
    paths = [tensor_file_path(other, n) for n in range(files // 2)]
    paths += [EventFile(EVENTS, other, n, n).path for n in range(files // 2)]
    server.fs.pipe({f"{url}/{path}": b"" for path in paths}, batch_size=16)
    trial = tevent.create_trial(url)
    assert trial.steps() == [0]

    proxy.take_requests()
    assert trial.steps() == [0]
    assert reads(proxy) == {("LIST", "meta"): 1}

    record = json.loads(server.fs.cat_file(head))
    server.fs.pipe_file(head, json.dumps({**record, "heartbeat": record["heartbeat"] + 1}).encode())
    assert trial.steps() == [0]
    assert reads(proxy) == {("LIST", "meta"): 1, ("GET", "meta"): 1}

    record_steps(hook, 1).flush()
    proxy.take_requests()
    assert trial.steps() == [0, 1]
    assert ("LIST", "events") not in reads(proxy)

    hook.close()
    assert trial.status == "finished"
    proxy.take_requests()
    assert (trial.status, reads(proxy)) == ("finished", {})


def test_256_writers_cost_a_few_requests_each(url, proxy, server, out_dir, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "256")
    monkeypatch.setenv("RANK", "0")
    record_steps(every_step(out_dir, include_workers="all"), 2).close()
    [start], [head] = out_dir.glob("meta/starts/*.json"), out_dir.glob("meta/heads/*-*")
    [rows] = out_dir.glob("events/*")
    files = {}
    for rank in range(256):
        id = f"{rank:016x}"
        changes = {"writer": id, "rank": rank, "worker": f"worker_{rank}"}
        files[f"meta/starts/{id}.json"] = edited(start, **changes)
        files[f"meta/heads/{id}.json"] = edited(head, writer=id, collections_revision=0)
        file = dataclasses.replace(EventFile.parse(EVENTS, rows.name), writer=id)
        files[file.path] = rows.read_bytes()
    server.fs.pipe({f"{url}/{path}": content for path, content in files.items()}, batch_size=16)

    at_once = []
    proxy.latency = 0.005
    proxy.fault = lambda request: at_once.append(len(proxy.in_flight))
    trial = tevent.create_trial(url)
    assert len(trial.workers()) == 256
    assert len(proxy.take_requests()) <= 2 * 256 + 10
    assert max(at_once) > 2
    assert trial.steps() == [0, 1]
    assert len(proxy.requests) <= 256 + 10


def test_a_writer_in_training_lists_nothing(url, proxy, no_heartbeat):
    with record_steps(every_step(url, flush_seconds=3600), 2) as hook:
        hook.flush()
        proxy.take_requests()
        hook.flush()
        assert reads(proxy) == {("GET", "meta"): 1}  # the look for a request to stop
        for _ in range(3):
            record_steps(hook, 1, size=1).flush()
        assert {method for method, _ in reads(proxy)} == {"PUT", "HEAD", "GET"}
    removals = [r.method for r in proxy.requests if r.method in ("DELETE", "POST")]
    assert removals == ["POST"] and not RunFolder(url).list("live")


def test_files_are_removed_one_by_one_if_the_server_refuses_a_batch(url, proxy):
    proxy.fault = lambda request: REFUSED if request.method == "POST" else None
    with every_step(url) as hook:
        for _ in range(3):
            record_steps(hook, 1).flush()
    assert not RunFolder(url).list("live") and tevent.verify(url).ok


@pytest.mark.parametrize(("each", "requests"), [(3, 1), (50, 3)])
def test_a_part_of_a_folder_is_listed_whole_or_by_writer(url, proxy, server, each, requests):
    ids = [digit * 16 for digit in "abcd"]
    names = [f"{id}-{number:02d}.x" for id in ids for number in range(each)]
    server.fs.pipe({f"{url}/live/{name}": b"12" for name in names}, batch_size=16)
    part = {ids[0]: "", ids[1]: f"{ids[1]}-02", ids[3]: f"{ids[3]}-01"}
    found = RunFolder(url).list("live", part)
    assert sorted(found) == names[:each] + names[each + 2 : 2 * each] + names[3 * each + 1 :]
    assert {entry.size for entry in found.values()} == {2}
    assert reads(proxy) == {("LIST", "live"): requests}


def test_a_large_job_is_followed_without_listing_rows_and_restarted_by_one_rank(url, proxy, server):
    def store(files):
        server.fs.pipe({f"{url}/{path}": files[path] for path in files}, batch_size=16)

    crowd = Crowd(18, 2)
    store(crowd.files(range(18), range(1)))
    trial = tevent.create_trial(url)
    store(crowd.files(range(18), range(1, 2)))
    proxy.take_requests()
    assert trial.status == "running"
    assert reads(proxy) == {("LIST", "meta"): 1, ("GET", "meta"): 18}

    store(crowd.files(range(18), range(1, 2), is_alive=False))
    with worker(url, 0, 18) as first:
        proxy.take_requests()
        with worker(url, 17, 18) as last:
            assert first.step == last.step == 2
    assert not [r.key for r in proxy.requests if crowd.id(9) in r.key]


def edited(path, **changes):
    return json.dumps({**json.loads(path.read_text()), **changes}).encode()


def test_a_series_costs_one_request_for_each_row_group(proxy, server, url, out_dir):
    make_run(str(out_dir), names=1000, files=8, steps_per_file=40)
    server.fs.put(str(out_dir), url.removeprefix("s3://"), recursive=True)
    tensor = tevent.create_trial(url).tensor(name_of(7))
    proxy.requests.clear()
    found = tensor.series("max")
    expected = tevent.create_trial(out_dir).events(regex=f"^{name_of(7)}$")["max"]
    assert found[1].tolist() == expected.to_pylist()
    reads = [request for request in proxy.requests if "/events/" in request.key]
    assert 8 < len(reads) <= 8 * 2  # a footer and one group
    assert sum(read.reply_size for read in reads) < folder_bytes(out_dir) / 3
