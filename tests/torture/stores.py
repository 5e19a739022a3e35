"""The stores under torture: a disk, and an S3 server behind proxies that fail now and then."""

import contextlib
import os
import random

from fsspec.implementations.local import LocalFileSystem

from tests.runs import eventually
from tests.s3.proxy import OUTAGE, PASSING_FAULTS, Proxy
from tests.s3.server import BUCKET, environment_for, options_for, s3_server

FAULT_RATE = 0.05
_REPAIRS = ("pause", "repair_from_elsewhere", "waking_in_repair", "racing_repair")


class Disk:
    faults = (*_REPAIRS, "power_cut", "power_cut", "vanishing_folder", "empty_folders_removed")
    flush_seconds = 0.02
    """About how long a job takes from one flush to the next."""
    renames = True
    direct = for_writers = for_readers = None
    """Storage options."""

    def __init__(self, folder):
        self.root, self.fs = str(folder), LocalFileSystem()

    def settle(self):
        """Waits until nothing more can arrive from a process that was killed."""


class Bucket:
    faults = (*_REPAIRS, "outage", "outage")
    flush_seconds = 0.1
    renames = False

    def __init__(self, server, writers, readers, seed, tally):
        self.root, self.fs = f"s3://{BUCKET}", server.fs
        self.direct = options_for(server.port)
        self.for_writers, self.for_readers = options_for(writers.port), options_for(readers.port)
        self._writers, self._readers = writers, readers
        self._rng, self._tally = random.Random(seed), tally
        writers.fault = readers.fault = self._passing_fault

    def _passing_fault(self, request):
        if self._rng.random() >= FAULT_RATE:
            return None
        self._tally["failed requests"] += 1
        return self._rng.choice(PASSING_FAULTS)

    @contextlib.contextmanager
    def outage(self):
        self._writers.fail_all(OUTAGE)
        yield
        self._writers.fault = self._passing_fault

    def settle(self):
        eventually(lambda: not self._writers.in_flight)
        self._writers.take_requests()
        self._readers.take_requests()


@contextlib.contextmanager
def opened(kind, folder, seed, tally):
    if kind == "disk":
        yield Disk(folder)
        return
    with s3_server() as server, Proxy(server.port) as writers, Proxy(server.port) as readers:
        os.environ.pop("AWS_PROFILE", None)
        os.environ.update(environment_for(server.port))
        yield Bucket(server, writers, readers, seed, tally)
