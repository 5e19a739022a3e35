"""What one rank, and one reader, pay in a job of 640 writers; and S3's requests in an hour."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tevent
from benchmarks.harness import Settings, scratch
from benchmarks.results import Report, verify
from tests.durability.crowds import Crowd, put
from tests.durability.jobs import advance, worker
from tests.runs import every_step
from tests.s3.proxy import Proxy
from tests.s3.server import BUCKET, environment_for, s3_server
from tevent.exceptions import NoMoreData
from tevent.rules import ExplodingTensor, invoke_rule
from tevent.trials.trial import run_of

DOLLARS = {"PUT": 5e-6, "POST": 5e-6, "LIST": 5e-6, "GET": 4e-7, "HEAD": 4e-7, "DELETE": 0.0}
"""The price that is assumed for each kind of request."""

Store = Callable[[str, dict[str, bytes]], object]


def _phases(parent: str, store: Store, size: int, steps: int) -> Iterator[str | None]:
    """Yields None before each thing to measure, and its name after it."""
    crowd, run, last = Crowd(size, steps + 1), f"{parent}/run", size - 1
    store(joined := f"{parent}/joined", crowd.files(range(last), range(1)))
    yield None
    hook = worker(joined, last, size)
    yield "the last rank starts"
    advance(hook, 1).close()
    yield "it closes"

    store(run, crowd.files(range(size), range(steps)))
    yield None
    stored = run_of(tevent.create_trial(run))
    yield "a reader opens the run"
    stored.refresh()
    yield "an idle refresh"
    store(run, crowd.files([0], range(steps, steps + 1)))
    yield None
    stored.refresh()
    yield "a refresh with news of one writer"
    store(run, crowd.files(range(1, size), range(steps, steps + 1)))
    yield None
    stored.refresh()
    yield "a refresh with news of all others"
    verify(set(stored.reader.visible.values()) == {steps}, "the reader has every row")

    killed = crowd.files(range(size), range(steps, steps + 1), is_alive=False)
    store(run, {path: killed[path] for path in killed if path.startswith("meta/heads")})
    hooks = {}
    for rank in (0, last):
        yield None
        hooks[rank] = hook = worker(run, rank, size)
        merger = hook.session.attempt.writer._publisher.merger
        while merger.is_busy:
            time.sleep(0.05)
        yield f"rank {rank} restarts, and settles its predecessor"
        verify(hook.step == steps + 1, "it goes on after the last stored step")
    for rank, hook in hooks.items():
        yield None
        hook.close()
        yield f"the restarted rank {rank} closes"


def _measured(phases: Iterator[str | None], meter: Callable[[], Any]) -> dict[str, list[Any]]:
    """The meter is read before and after each phase."""
    spent = {}
    before = meter()
    for name in phases:
        if name:
            spent[name] = [meter() - before]
        before = meter()
    return spent


def _follow(rule: ExplodingTensor) -> None:
    with contextlib.suppress(NoMoreData):
        invoke_rule(rule)


def _hourly(proxy: Proxy, url: str, is_busy: bool, seconds: float) -> dict[str, dict[str, float]]:
    """The requests of a writer with default settings, and of a rule that follows it."""
    with Proxy(proxy.upstream) as second, every_step(url) as hook:
        hook.begin_step()
        hook.save_tensor("w", 1.0)
        options = {"endpoint_url": f"http://127.0.0.1:{second.port}"}
        rule = ExplodingTensor(tevent.create_trial(url, storage_options=options))
        (follower := threading.Thread(target=_follow, args=[rule])).start()
        for wait in (seconds / 3, seconds):  # the first lets the follower's pauses grow
            proxy.take_requests(), second.take_requests()
            began = time.monotonic()
            while time.monotonic() < began + wait:
                if is_busy:
                    hook.begin_step()
                    hook.save_tensor("w", 1.0)
                time.sleep(0.05)
        scale = 3600 / (time.monotonic() - began)
        taken = {"writer": proxy.take_requests(), "follower": second.take_requests()}
        hook.close()
        follower.join()
    counts = {who: collections.Counter(r.method for r in taken[who]) for who in taken}
    state = "busy" if is_busy else "idle"
    return {f"{state} {who}": {k: n * scale for k, n in counts[who].items()} for who in counts}


@contextlib.contextmanager
def _bucket() -> Iterator[tuple[Proxy, Store]]:
    with s3_server() as server, Proxy(server.port) as proxy, scratch() as spool:

        def store(url: str, files: dict[str, bytes]) -> None:
            server.fs.pipe({f"{url}/{path}": files[path] for path in files}, batch_size=16)

        with mock.patch.dict(os.environ, environment_for(proxy.port), TEVENT_SPOOL_DIR=spool):
            yield proxy, store


def _month(folder: str, files: int) -> Iterator[str | None]:
    """One writer, with a file for each merge."""
    crowd = Crowd(1, 1)
    put(folder, made := crowd.files([0], range(1)))
    [live] = (Path(folder, path) for path in made if path.startswith("live"))
    os.mkdir(events := f"{folder}/events")
    for seq in range(files):
        os.link(live, f"{events}/{crowd.id(0)}-{seq:012d}-{seq:012d}.parquet")
    yield None
    stored = run_of(tevent.create_trial(folder))
    yield f"a reader opens {files:,} files of one writer"
    stored.refresh()
    yield "an idle refresh of those"


def run(settings: Settings) -> Report:
    report, size, steps = Report(), settings.size(640, 17), settings.size(149, 1)
    with scratch(settings.local_out) as folder:
        month = _month(f"{folder}/month", settings.size(8640, 10))
        phases = itertools.chain(_phases(folder, put, size, steps), month)
        title = f"{size} writers with {steps} live files each, on a disk"
        report.figure(title, "CPU seconds", _measured(phases, time.process_time))

    with _bucket() as (proxy, store):
        steps = settings.size(10, 1)
        phases = _phases(f"s3://{BUCKET}", store, size, steps)
        title = f"{size} writers with {steps} live files each, on S3"
        report.figure(title, "requests", _measured(phases, lambda: len(proxy.requests)))

        hourly: dict[str, dict[str, float]] = {}
        for is_busy in (False, True)[settings.smoke :]:
            seconds = 0.1 if settings.smoke else settings.seconds or 60
            hourly |= _hourly(proxy, f"s3://{BUCKET}/{is_busy}", is_busy, seconds)
    totals = {name: [sum(counts.values())] for name, counts in hourly.items()}
    figure = report.figure("One writer and one follower, on S3", "requests an hour", totals)
    for kind in ("PUT", "LIST", "GET", "HEAD"):
        figure.beside[kind] = {name: [counts.get(kind, 0)] for name, counts in hourly.items()}
    figure.beside["cents"] = {
        name: [100 * sum(DOLLARS[kind] * count for kind, count in counts.items())]
        for name, counts in hourly.items()
    }
    return report
