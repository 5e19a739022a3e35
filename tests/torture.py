"""Kills writers at random moments, and checks what is left of their runs.

python -m tests.torture --kills 200 --seed 1 --store both

The seed fixes the delays, sizes and faults; the scheduler still has its say.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

import tevent
from tests.runs import eventually, every_step
from tests.s3.proxy import OUTAGE, PASSING_FAULTS, Proxy
from tests.s3.server import BUCKET, environment_for, options_for, s3_server
from tevent.exceptions import TeventWarning
from tevent.store import merger, retries

NAMES = ("small", "large", "unchanging", "last")
FAULT_RATE = 0.05
MOST_LIVES_OF_A_RUN = 8


def content(life, step, name):
    """`life` counts the writers of a run, and is the tensor's minimum."""
    if name == "unchanging":
        step = 0
    size = {"large": 2000 if step % 8 else 300_000, "unchanging": 3000}.get(name, 8)
    values = np.random.default_rng([life, step, NAMES.index(name)]).random(size, np.float32)
    values[0] = 0
    return values + life


def write_until_killed(url, options, life, seed, pipe):
    """Sends its first step, and after each flush how many rows it has recorded."""
    rng = random.Random(seed)
    warnings.simplefilter("ignore", TeventWarning)
    merger.MERGE_FILES = rng.randint(2, 5)
    retries.FIRST_DELAY = 0.001
    hook = every_step(
        url,
        storage_options=options,
        flush_seconds=rng.choice([0.01, 0.05, 2.0]),
        max_buffer_bytes=rng.choice([1 << 20, 16 << 20]),
        compression=rng.choice([None, None, "zstd"]),
    )
    for row, name in enumerate(itertools.cycle(NAMES)):
        if name == NAMES[0]:
            hook.begin_step()
        if row == 0:
            pipe.send(hook.step)
        hook.save_tensor(name, content(life, hook.step, name))
        if rng.random() < 0.15:
            hook.flush()
            pipe.send(row + 1)
        time.sleep(0.002 * rng.random())


def checked_rows(table):
    """The (life, step, name) of each row, which must be right and come once."""
    rows = []
    for row in table.select(["min", "step", "name", "digest"]).to_pylist():
        key = int(row["min"]), row["step"], row["name"]
        assert row["digest"] % 2**64 == xxhash.xxh3_64_intdigest(content(*key)), f"wrong: {key}"
        rows.append(key)
    doubled = [key for key, count in collections.Counter(rows).items() if count > 1]
    assert not doubled, f"doubled: {doubled}"
    return rows


def check_snapshot(trial, rng):
    """Returns the rows that a reader sees now."""
    trial.dynamic_refresh = True
    steps = trial.steps()
    trial.dynamic_refresh = False
    rows = checked_rows(trial.events(columns=["min", "step", "name", "digest"]))
    lives = {(step, name): life for life, step, name in rows}
    assert len(lives) == len(rows), "two attempts show at one step"
    assert steps == list(range(len(steps))), f"steps are missing from {steps}"
    for step in steps:
        writers = {lives.get((step, name)) for name in NAMES}
        assert len(writers) == 1 and None not in writers, f"step {step} is listed but incomplete"
    for key in [*rows[-1:], *rng.sample(rows, min(len(rows), 1))]:
        assert np.array_equal(trial.tensor(key[2]).value(key[1]), content(*key)), f"wrong: {key}"
    return rows


@contextlib.contextmanager
def live_reader(url, options, seed, tally):
    stop, errors = threading.Event(), []

    def read():
        try:
            trial, rng = tevent.create_trial(url, storage_options=options), random.Random(seed)
            while not stop.wait(0.03):
                check_snapshot(trial, rng)
                tally["live reads"] += 1
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    if errors:
        raise errors[0]


def flaky(seed, tally, outage=(0, 0)):
    rng = random.Random(seed)

    def fault(request):
        if outage[0] <= time.monotonic() < outage[1]:
            return OUTAGE
        if rng.random() < FAULT_RATE:
            tally["faults"] += 1
            return rng.choice(PASSING_FAULTS)
        return None

    return fault


@dataclass
class Store:
    root: str
    longest_life: float
    """In seconds."""
    direct: dict | None = None
    for_writers: Proxy | None = None
    for_readers: Proxy | None = None


def options_through(proxy):
    return proxy and options_for(proxy.port)


class Torture:
    def __init__(self, store, seed, spool):
        self.store, self.rng, self.spool = store, random.Random(seed), spool
        self.tally = collections.Counter()

    def run(self, kills):
        if self.store.for_readers:
            self.store.for_readers.fault = flaky(self.rng.random(), self.tally)
        while (left := kills - self.tally["kills"]) > 0:
            self.tally["runs"] += 1
            lives = min(left, self.rng.randint(1, MOST_LIVES_OF_A_RUN))
            self.one_run(f"{self.store.root}/run{self.tally['runs']}", lives)
        return dict(self.tally)

    def one_run(self, url, lives):
        options, rng = options_through(self.store.for_readers), random.Random(self.rng.random())
        everything = set()
        with contextlib.ExitStack() as stack:
            for life in range(lives):
                with self.writer(url, life) as flushed:
                    if life == 0:
                        stack.enter_context(live_reader(url, options, rng.random(), self.tally))
                everything |= flushed
                trial = tevent.create_trial(url, storage_options=self.store.direct)
                assert trial.status == "stalled", f"a killed run is {trial.status}"
                rows = check_snapshot(trial, rng)
                if any(self.spool.glob("*/*+*")):
                    self.tally["kills with a spool"] += 1
                else:
                    assert not flushed - set(rows), f"lost: {sorted(flushed - set(rows))}"
            self.check_repair(url, options, everything, rng)

    @contextlib.contextmanager
    def writer(self, url, life):
        """Kills it after the block, and then fills the yielded set with its flushed rows."""
        rng, proxy, longest = self.rng, self.store.for_writers, self.store.longest_life
        seed, delay, early = rng.random(), rng.uniform(0, longest), rng.random() < 0.15
        away = ()
        if proxy and not early and rng.random() < 0.3:
            away = delay, delay + rng.uniform(0.3, 1.5)
            delay += rng.uniform(0.6, 1.6)
        if proxy:
            proxy.fault = flaky(seed, self.tally)
        context = multiprocessing.get_context("forkserver")
        pipe, other_end = context.Pipe(duplex=False)
        arguments = url, options_through(proxy), life, seed, other_end
        process = context.Process(target=write_until_killed, args=arguments)
        process.start()
        other_end.close()
        flushed, messages = set(), []
        try:
            if early and life:  # while the hook is being built
                delay *= rng.random()
            else:
                assert pipe.poll(60), "the writer never began"
                if away:
                    proxy.fault = flaky(seed, self.tally, [time.monotonic() + t for t in away])
            yield flushed
            time.sleep(delay)
        finally:
            process.kill()
            process.join()
        assert process.exitcode == -signal.SIGKILL, "the writer ended by itself"
        with pipe, contextlib.suppress(EOFError):
            while True:
                messages.append(pipe.recv())
        for row in range(messages[-1] if len(messages) > 1 else 0):
            flushed.add((life, messages[0] + row // len(NAMES), NAMES[row % len(NAMES)]))
        if proxy:
            eventually(lambda: not proxy.in_flight)
            proxy.take_requests()
        self.tally["kills"] += 1
        self.tally["flushed rows"] += len(flushed)

    def check_repair(self, url, options, flushed, rng):
        repair = tevent.repair(url, storage_options=options)
        assert not repair.left, repair.left
        self.tally["files sent by repair"] += len(repair.sent)
        verification = tevent.verify(url, storage_options=self.store.direct)
        assert verification.ok, verification.problems

        fs, root = fsspec.core.url_to_fs(url, **(self.store.direct or {}))
        assert not fs.find(f"{root}/live")
        files = [pa.BufferReader(fs.cat_file(path)) for path in fs.find(f"{root}/events")]
        rows = checked_rows(pa.concat_tables(map(pq.read_table, files))) if files else []
        assert not flushed - set(rows), f"lost: {sorted(flushed - set(rows))}"
        assert len(rows) == verification.rows
        check_snapshot(tevent.create_trial(url, storage_options=self.store.direct), rng)


@contextlib.contextmanager
def opened(kind, folder):
    if kind == "disk":
        yield Store(folder, 0.25)
        return
    with s3_server() as server, Proxy(server.port) as writers, Proxy(server.port) as readers:
        os.environ.update(environment_for(server.port))
        direct = {**options_for(server.port), "use_listings_cache": False}
        yield Store(f"s3://{BUCKET}", 0.6, direct, writers, readers)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.torture")
    parser.add_argument("--kills", type=int, default=200, help="on each store")
    parser.add_argument("--seed", type=int, help="else TEVENT_SEED, else a random one")
    parser.add_argument("--store", choices=["disk", "s3", "both"], default="both")
    arguments = parser.parse_args()
    warnings.simplefilter("error", TeventWarning)
    multiprocessing.set_forkserver_preload(["tests.runs", "tests.s3.proxy", "tevent.hook", "s3fs"])
    with (
        tevent.seeded(arguments.seed) as seed,
        tempfile.TemporaryDirectory(prefix="tevent-torture-") as folder,
    ):
        spool = Path(folder, "spool")
        os.environ.update(TEVENT_SPOOL_DIR=str(spool), AWS_EC2_METADATA_DISABLED="true")
        for kind in ["disk", "s3"] if arguments.store == "both" else [arguments.store]:
            print(f"{kind}, seed {seed}: ", end="", flush=True)
            with opened(kind, folder) as store:
                tally = Torture(store, seed, spool).run(arguments.kills)
            print("passed;", ", ".join(f"{count} {what}" for what, count in tally.items()))


if __name__ == "__main__":
    main()
