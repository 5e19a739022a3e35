"""Passing faults are retried, and outages are sat out in the spool."""

import collections
import random
import re
import threading

import numpy as np
import pytest

import tevent
from tests.runs import eventually, every_step, record_steps
from tests.s3.proxy import CUT_BODY, OUTAGE, PASSING_FAULTS, REFUSED, SERVER_ERROR
from tevent.exceptions import DataLossError, StoreUnavailable, TeventWarning

pytestmark = pytest.mark.slow


def at_first(fault, times, methods):
    """Fails each key that often."""
    seen = collections.Counter()

    def decide(request):
        seen[key := (request.method, request.key, request.headers.get("Range"))] += 1
        return fault if request.method in methods and seen[key] <= times else None

    return decide


def assert_whole(url, steps):
    trial = tevent.create_trial(url)
    assert trial.events(columns="step")["step"].to_pylist() == list(range(steps))
    assert [trial.tensor("x").value(step)[-1] for step in range(steps)] == list(range(steps))
    assert tevent.verify(url).problems == []


def spooled_bytes(spool):
    return sum(file.stat().st_size for file in spool.glob("*/*"))


@pytest.mark.parametrize("fault", [fault for fault in PASSING_FAULTS if fault != CUT_BODY])
def test_a_write_is_retried_under_its_key_without_the_global_generator(url, proxy, server, fault):
    generators = random.getstate(), np.random.get_state()[1].tolist()
    proxy.fault = at_first(fault, 2, ["PUT", "DELETE"])
    with every_step(url) as hook:
        record_steps(hook, 2, size=2000).flush()
        record_steps(hook, 1, size=2000)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == generators
    puts = collections.Counter(r.key for r in proxy.requests if r.method == "PUT")
    assert {count for key, count in puts.items() if key.endswith(".parquet")} == {3}
    assert server.fs.find(f"{url}/live") == []
    assert_whole(url, 3)


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_a_read_is_retried(url, proxy, fault):
    record_steps(every_step(url), 2, size=2000).close()
    proxy.fault = at_first(fault, 1, ["GET", "HEAD", "LIST"])
    assert_whole(url, 2)


def test_a_reader_outlasts_an_outage_and_does_not_call_it_damage(url, proxy):
    record_steps(every_step(url), 2, size=2000).close()
    trial = tevent.create_trial(url)
    for folder in ("/events/", "/tensors/"):
        proxy.fault = lambda request, f=folder: SERVER_ERROR if f in request.key else None
        with pytest.raises(StoreUnavailable, match=url):
            trial.tensor("x").value(1)
    proxy.heal()
    assert trial.tensor("x").value(1)[0] == 1


def test_uploads_run_in_parallel_within_the_cap(url, proxy):
    cap, flowing = 32 << 20, threading.Event()
    hook = record_steps(every_step(url, max_buffer_bytes=cap), 1)

    def hold_values(request):
        if "/tensors/" in request.key:
            flowing.wait()

    proxy.fault = hold_values
    trainer = threading.Thread(target=record_steps, args=(hook, 48, 1 << 18))
    trainer.start()
    try:
        eventually(lambda: sum("/tensors/" in request.key for request in proxy.in_flight) > 2)
        trainer.join(0.5)
        held_at, sent = hook.step, sum(request.size for request in proxy.in_flight)
    finally:
        flowing.set()
        trainer.join()
    hook.close()
    assert (held_at - 1 << 20) + sent <= cap
    assert tevent.create_trial(url).tensor("x").value(48)[-1] == 48


@pytest.mark.parametrize("fault", [OUTAGE, REFUSED])
def test_the_spool_is_sent_when_the_store_is_back(url, proxy, spool, fault):
    hook = record_steps(every_step(url), 1, size=2000)
    trial = tevent.create_trial(url)
    proxy.fail_all(fault)
    with pytest.warns(TeventWarning, match="files wait in") as warned:
        for _ in range(2):
            record_steps(hook, 2, size=2000).flush()
    assert len(warned) == 1
    assert spooled_bytes(spool) > 4 * 8000
    proxy.heal()
    eventually(lambda: trial.steps() == [0, 1, 2, 3] and not any(spool.iterdir()))
    hook.close()
    assert_whole(url, 5)


def test_close_waits_for_the_store(url, proxy, server, spool):
    hook = record_steps(every_step(url), 2, size=2000)
    back = threading.Event()

    def until_rows_are_spooled(request):
        if any(spool.glob("*/*+live+*")):
            back.set()
        return None if back.is_set() else SERVER_ERROR

    proxy.fault = until_rows_are_spooled
    with pytest.warns(TeventWarning, match="files wait in"):
        hook.close()
    assert server.fs.find(f"{url}/live") == []
    assert_whole(url, 2)


def test_a_full_spool_drops_values_before_rows_and_counts_them(url, proxy, spool, monkeypatch):
    monkeypatch.setenv("TEVENT_SPOOL_BYTES", "1000000")
    hook = record_steps(every_step(url), 1)
    hook.flush()
    proxy.fail_all(SERVER_ERROR)
    with pytest.warns(TeventWarning) as warned:
        for _ in range(2):
            record_steps(hook, 1, size=100_000).flush()
        for lost in (1, 2):
            with pytest.raises(DataLossError, match=f"0 rows, and the values of {lost} more"):
                record_steps(hook, 1, size=100_000).flush()
    assert "is full" in str(warned[-1].message)
    assert 800_000 < spooled_bytes(spool) <= 1_000_000
    proxy.heal()
    with pytest.raises(DataLossError):
        hook.close()
    with pytest.warns(TeventWarning, match="values of 2 more"):
        tensor = tevent.create_trial(url).tensor("x")
    assert tensor.series()[1].tolist() == [0, 1, 2, 3, 4]
    assert tensor.value(2)[-1] == 2


def test_repair_sends_what_close_had_to_leave(url, proxy, server, spool, run_python):
    script = """
        import sys
        from tests.runs import every_step, record_steps
        record_steps(every_step(sys.argv[1], flush_seconds=3600), 3, size=2000).close()
    """

    def from_the_first_values_on(request):
        if "/tensors/" in request.key:
            proxy.fail_all(SERVER_ERROR)
            return SERVER_ERROR
        return None

    proxy.fault = from_the_first_values_on
    result = run_python(script, url, check=False, env={"TEVENT_CLOSE_SECONDS": "0"})
    assert re.search("DataLossError: .*`tevent repair` sends them", result.stderr)
    proxy.heal()
    repair = tevent.repair(url)
    assert repair.sent and repair.published and not repair.left
    assert (list(spool.iterdir()), server.fs.find(f"{url}/live")) == ([], [])
    assert tevent.create_trial(url).status == "finished"
    assert_whole(url, 3)


def test_repair_works_in_the_process_whose_close_gave_up(url, proxy, monkeypatch):
    monkeypatch.setenv("TEVENT_CLOSE_SECONDS", "0")
    hook = record_steps(every_step(url), 3, size=2000)
    proxy.fail_all(SERVER_ERROR)
    with pytest.warns(TeventWarning), pytest.raises(DataLossError, match="tevent repair"):
        hook.close()
    proxy.heal()
    assert tevent.repair(url).sent
    assert_whole(url, 3)
