"""The processes that get killed: a job that records, a repair and a compaction.

They are forked from a server that has imported this module, so that one starts in milliseconds.
"""

import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import random
import re
import signal
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import botocore.session
import pandas  # noqa: F401 (pyarrow would import it in each process)
import s3fs

import tevent
import tevent.hook
from tests.runs import every_step
from tests.s3.server import KEY, SECRET
from tests.torture import power
from tests.torture.journal import Journal
from tests.torture.rows import NAMES, content, nth_row
from tevent._retention import compaction
from tevent._retention import plan as planning
from tevent._store import liveness
from tevent._store.files import retries
from tevent._store.read import summaries
from tevent._store.write import merger
from tevent.exceptions import (
    DamagedRunError,
    SMDebugRuntimeError,
    StoreUnavailable,
    TeventWarning,
)

COMPACTION_CHANGES = {
    "storing a record": "add meta/compactions/",
    "removing a record": "remove meta/compactions/",
    "storing a replacement": r"add live/.*-r\d",
    "removing what was replaced": "remove events/",
    "placing a replacement": r"add events/.*-r\d",
    "removing a placed replacement": r"remove live/.*-r\d",
    "removing values": "remove tensors/",
    "summarising": r"\w+ meta/summaries/",
}
SHORTEST_WINDOW, SUMMARY_FILES = 16, 2


def _load_once():
    """What each S3 session would load for itself, in a third of a second. It sends nothing."""
    botocore.session.create_loader = functools.cache(botocore.session.create_loader)
    botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url="http://127.0.0.1",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
    )
    gc.freeze()


_load_once()


@dataclass
class Place:
    url: str
    options: dict | None
    spool: Path
    journal: Journal


@dataclass
class Plan:
    life: int
    seed: float
    earlier_writers: set[str]
    checkpoint: dict | None
    resume: bool
    death: str
    """At which kind of change to the store the job kills itself, if at any."""
    ending: str | None
    """The status to end with, once it is asked to."""
    notes_syncs: bool
    is_in_thinned_run: bool = False
    retention: dict | None = None


class Crash(Exception):
    pass


def spooled(spool):
    return set(power.files_under(spool))


def _before_each_change(url, call):
    """Calls `call(verb, path in the run)` before a file appears, goes or is synced."""
    root = url.partition("://")[2].partition("/")[2] or url

    def tell(verb, path):
        if path.startswith(f"{root}/"):
            call(verb, path.removeprefix(f"{root}/"))

    def audit(event, arguments):
        if event in ("os.rename", "os.link"):
            tell("add", os.fsdecode(arguments[1]))
        elif event == "os.remove":
            tell("remove", os.fsdecode(arguments[0]))

    async def call_s3(self, method, *arguments, call_s3=s3fs.S3FileSystem._call_s3, **request):
        if method.startswith(("put_object", "copy_object", "delete_object")):
            for target in request.get("Delete", {"Objects": [request]})["Objects"]:
                tell("remove" if method.startswith("delete") else "add", target["Key"])
        return await call_s3(self, method, *arguments, **request)

    sys.addaudithook(audit)
    s3fs.S3FileSystem._call_s3 = call_s3


def _settle_in(place):
    os.environ["TEVENT_SPOOL_DIR"] = str(place.spool)
    warnings.simplefilter("ignore", TeventWarning)
    retries.FIRST_DELAY = 0.001
    os.fsync = os.fdatasync = lambda file: None  # slow, and no kill needs it


def _scale_down():
    """So that runs of a few dozen steps are thinned and summarised."""
    planning.SHORTEST_WINDOW, compaction.AROUND = SHORTEST_WINDOW, 2
    summaries.SUMMARY_FILES = SUMMARY_FILES


def _move(seconds_later, is_elsewhere):
    """`is_elsewhere` puts this process on a machine that cannot see the job's."""
    now = time.time
    time.time = lambda: now() + seconds_later
    if is_elsewhere:
        mock.patch.object(liveness, "_process_table", lambda: "another machine").start()


def _is_of_kind(death, verb, path):
    return death in COMPACTION_CHANGES and re.match(COMPACTION_CHANGES[death], f"{verb} {path}")


def _is_compacting(verb, path):
    return any(_is_of_kind(kind, verb, path) for kind in COMPACTION_CHANGES)


def _die(journal, where):
    journal.add("died", where)
    os.kill(os.getpid(), signal.SIGKILL)


class _Job:
    def __init__(self, place, plan):
        self.place, self.plan, self.journal = place, plan, place.journal
        self.rng = random.Random(plan.seed)
        self.changes_to_live = self.rng.choice([0, 0, 1, 1, 2, 2, 3, 4, 5, 7])
        if plan.death in COMPACTION_CHANGES:
            self.changes_to_live %= 2
        self.is_closing = False
        self.last_change = "add", "meta/"

    def is_asked_to_end(self):
        return self.journal.path.with_suffix(".end").exists()

    def before_change(self, verb, path):
        self.last_change = verb, path
        is_tidying = path.startswith("abandoned/") or any(
            writer in path for writer in self.plan.earlier_writers
        )
        is_merging = not is_tidying and (
            path.startswith("events/") or (verb == "remove" and path.startswith("live/"))
        )
        is_compacting = _is_of_kind(self.plan.death, verb, path)
        if {
            "starting": True,
            "tidying": is_tidying,
            "merging": is_merging and self.is_asked_to_end(),
            "closing": self.is_closing,
        }.get(self.plan.death, is_compacting and self.is_asked_to_end()):
            self.changes_to_live -= 1
            if self.changes_to_live < 0:
                _die(self.journal, self.plan.death)
        if is_merging and verb != "sync" and not _is_compacting(verb, path):
            self.journal.add("merged" if verb == "add" else "removed", path)

    def sync(self, file):
        self.before_change("sync", self.last_change[1])
        power.note_sync(file if isinstance(file, int) else file.fileno(), self.journal)

    def run(self):
        plan, rng, journal = self.plan, self.rng, self.journal
        merger.MERGE_FILES = rng.randint(2, 5)
        _before_each_change(self.place.url, self.before_change)
        if plan.notes_syncs:
            os.fsync = os.fdatasync = self.sync
        if plan.is_in_thinned_run:
            _scale_down()
            warnings.filterwarnings("always", "cannot compact")
            warnings.showwarning = lambda message, *_: journal.add("warned", str(message))
        fsync, others = rng.random() < 0.2, spooled(self.place.spool)
        hook = every_step(
            self.place.url,
            storage_options=self.place.options,
            resume=plan.resume,
            retention=plan.retention,
            on_error="raise",
            fsync=fsync,
            flush_seconds=rng.choice([0.01, 0.05, 2.0]),
            max_buffer_bytes=rng.choice([1 << 20, 16 << 20]),
            compression=rng.choice([None, None, "zstd"]),
        )
        if plan.checkpoint:
            hook.load_state_dict(plan.checkpoint)
        with contextlib.suppress(Crash), hook:
            hook.begin_step()
            journal.add("began", first_step := hook.step)
            for count in itertools.count(1):
                row = nth_row(plan.life, first_step, count - 1)
                if plan.is_in_thinned_run and row.name == NAMES[0]:
                    journal.add("step", [row.step, time.time()])
                hook.save_tensor(row.name, content(row))
                if rng.random() < (0.05 if plan.is_in_thinned_run else 0.15):
                    hook.flush()
                    if spooled(self.place.spool) <= others:
                        journal.add("stored", count)
                    if fsync:
                        journal.add("lasting", count)
                    elif plan.notes_syncs and rng.random() < 0.2:
                        power.write_back(self.place.url, journal)
                        journal.add("lasting", count)
                    journal.add("flushed", count)
                if row.name == NAMES[-1]:
                    journal.add("checkpoint", hook.state_dict())
                    if plan.ending and self.is_asked_to_end():
                        break
                    hook.begin_step()
                if not multiprocessing.parent_process().is_alive():
                    _die(journal, "alone")
                # Ever slower, so that a run stays small while the test is busy.
                time.sleep(rng.random() * count / (60_000 if plan.is_in_thinned_run else 20_000))
            journal.add("closing", count)
            self.is_closing = True
            if plan.ending == "failed":
                raise Crash
        journal.add("closed", count)


def record(place, plan):
    _settle_in(place)
    _Job(place, plan).run()


def repair(place, seconds_later=0, is_elsewhere=False, changes_to_live=None):
    _settle_in(place)
    _move(seconds_later, is_elsewhere)
    journal, changes = place.journal, itertools.count()

    def before_change(verb, path):
        journal.add("change", [verb, path])
        if next(changes) == changes_to_live:
            _die(journal, "repairing")

    _before_each_change(place.url, before_change)
    if seconds_later:
        journal.add("status", tevent.create_trial(place.url, storage_options=place.options).status)
    try:
        journal.add("repaired", vars(tevent.repair(place.url, storage_options=place.options)))
    except SMDebugRuntimeError as error:
        if "still being written" not in str(error):
            raise
        journal.add("refused")


def compact(place, retention, death=None, changes_to_live=0, notes_syncs=False, seconds_later=0):
    """Goes on until it is asked to end, and makes at least one round."""
    _settle_in(place)
    _scale_down()
    _move(seconds_later, is_elsewhere=bool(seconds_later))
    journal, changes, last = place.journal, itertools.count(), ["add", "meta/"]

    def before_change(verb, path):
        last[:] = verb, path
        if _is_of_kind(death, verb, path) and next(changes) == changes_to_live:
            _die(journal, death)

    def sync(file):
        before_change(*last)  # so that it may die between a rename and its sync
        power.note_sync(file if isinstance(file, int) else file.fileno(), journal)

    _before_each_change(place.url, before_change)
    if notes_syncs:
        os.fsync = os.fdatasync = sync
    while multiprocessing.parent_process().is_alive():
        try:
            done = tevent.compact(place.url, retention, storage_options=place.options)
            journal.add("compacted", vars(done))
        except (DamagedRunError, StoreUnavailable) as error:
            journal.add("warned", str(error))
        if journal.path.with_suffix(".end").exists():
            return
