"""Jobs of many workers, made by copying the files of one."""

import dataclasses
import os
import tempfile
import time
from pathlib import Path

from tests.durability.jobs import ANOTHER_MACHINE, advance, head_file, snapshot, worker
from tevent._store import records
from tevent._store.format import LIVE, head_path, start_path
from tevent._store.places import place_path
from tevent._store.records import Head, StartRecord


class Crowd:
    """The files of workers on another machine, each of which has flushed once in each step."""

    def __init__(self, size, steps):
        self.size, self._heads = size, []
        with tempfile.TemporaryDirectory() as folder:
            hook, folder = worker(folder, 0, size, flush_seconds=3600), Path(folder)
            for step in range(steps):
                if step:
                    hook.begin_step()
                advance(hook, step).flush()
                self._heads.append(records.decode(Head, head_file(folder, hook).read_bytes(), ""))
            self._id, self._files = hook.session.attempt.writer.id, snapshot(folder)
            hook.close()

    @staticmethod
    def id(rank, attempt=0):
        return f"{attempt + 1:08x}{rank:08x}"

    def files(self, ranks, flushes, attempt=0, is_alive=True):
        """By path: what these ranks store in this range of their flushes."""
        start = records.decode(StartRecord, self._files[start_path(self._id)], "")
        head = self._heads[flushes[-1]]
        live = sorted(path for path in self._files if path.startswith(LIVE))
        others = [path for path in self._files if path.startswith("meta/collections")]
        files, now = {}, time.time() if is_alive else 1.0
        for rank in ranks:
            id = self.id(rank, attempt)
            if not flushes[0]:
                place = {"rank": rank, "worker": f"worker_{rank}", "attempt": attempt}
                own = dataclasses.replace(start, writer=id, time=now, **place)
                files[start_path(id)] = records.encode(own)
                files[place_path(own).rpartition("-")[0] + "-00000000.place"] = b"\n"
            for path in [*others * (not flushes[0]), *live[flushes[0] : flushes[-1] + 1]]:
                files[path.replace(self._id, id)] = self._files[path]
            state = {"process": ANOTHER_MACHINE, "heartbeat": now, "heartbeat_seconds": 3600}
            files[head_path(id)] = records.encode(dataclasses.replace(head, writer=id, **state))
        return files


def put(folder, files):
    """Writes them to a disk, as links where they are equal. They all look some minutes old."""
    first = {}
    for name in {os.path.dirname(path) for path in files}:
        os.makedirs(f"{folder}/{name}", exist_ok=True)
    for path, content in files.items():
        if content in first:
            os.link(first[content], f"{folder}/{path}")
        else:
            first[content] = f"{folder}/{path}"
            Path(folder, path).write_bytes(content)
            os.utime(first[content], (time.time() - 300,) * 2)
