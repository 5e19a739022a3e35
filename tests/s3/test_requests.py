"""What reading costs, counted at the proxy."""

import collections
import dataclasses
import json

import numpy as np
import pytest

import tevent
from tests.runs import every_step, record_steps
from tevent._store.format import EVENTS, EventFile, tensor_file_path
from tevent._store.write import publisher, writer

pytestmark = pytest.mark.slow


@pytest.fixture
def no_heartbeat(monkeypatch):
    for module in (publisher, writer):
        monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 3600.0)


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
    [start], [head] = out_dir.glob("meta/starts/*"), out_dir.glob("meta/heads/*-*")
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


def edited(path, **changes):
    return json.dumps({**json.loads(path.read_text()), **changes}).encode()
