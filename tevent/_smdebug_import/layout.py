"""Finds and fetches the files of an smdebug folder.

    collections/000000000/WORKER_collections.json
    events/STEP/STEP_WORKER.tfevents     a record for each value, and for each reduction
    index/THOUSANDS/STEP_WORKER.json     where those records lie; the mode; the saved shapes

On a disk, a file has the further suffix .tmp until its step has ended.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tevent._store.files.folder import RunFolder
from tevent._store.format import HEADS
from tevent.exceptions import RunNotFound

END_MARKER = "training_job_end.ts"
_COLLECTIONS = re.compile(r"collections/\d+/([^/]+)_collections\.json")
_OF_STEP = re.compile(
    r"(?:events|index)/\d+/(?P<step>\d{1,18})_(?P<worker>[^/]+)\.(?P<type>tfevents|json)(\.tmp)?"
)
_BYTES_AT_ONCE = 64 << 20
_STEPS_AT_ONCE = 256


@dataclass
class StepFiles:
    worker: str
    step: int
    events: str | None = None
    index: str | None = None
    is_unfinished: bool = False
    size: int = 0


class Layout:
    """The files of an smdebug folder. `collections` and `steps` have them by worker."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.collections: dict[str, str] = {}
        self.steps: dict[str, dict[int, StepFiles]] = defaultdict(dict)
        self.strays: list[str] = []
        """Event files that belong to no step, or that a finished one of their step replaces."""
        for path, size in sorted(self._list()):  # so a file comes before its .tmp
            if match := _COLLECTIONS.fullmatch(path):
                self.collections[_worker_name(match[1])] = path
            elif match := _OF_STEP.fullmatch(path):
                self._add(match, size)
            elif path.endswith(".tfevents"):
                self.strays.append(path)
        self.workers = {*self.collections, *self.steps}
        if not self.workers:
            if folder.list(HEADS):
                raise RunNotFound(f"{folder.url} is a tevent run already")
            raise RunNotFound(
                f"there is no smdebug output at {folder.url}; give the folder that holds "
                "collections/, events/ and index/"
            )
        self.has_ended = END_MARKER in folder.list("")

    def _list(self) -> Iterator[tuple[str, int]]:
        """Yields the path and size of each file."""
        folder = self.folder
        # fsspec skips an unreadable folder unless told to raise. Object stores lack the option.
        options = {} if folder.fs.async_impl else {"on_error": "raise"}
        for top in ("collections", "events", "index"):
            find = functools.partial(folder.fs.find, f"{folder.root}/{top}", detail=True, **options)
            with contextlib.suppress(FileNotFoundError):
                for path, info in folder.reading(find).items():
                    yield path.removeprefix(f"{folder.root}/"), info["size"]

    def _add(self, match: re.Match[str], size: int) -> None:
        path, worker, step = match[0], _worker_name(match["worker"]), int(match["step"])
        files = self.steps[worker].setdefault(step, StepFiles(worker, step))
        if not path.endswith(".tmp"):
            if match["type"] == "json":
                files.index = path
            else:
                files.events = path
        elif match["type"] == "json":  # a .tmp index is empty until it is renamed
            files.is_unfinished |= files.index is None
        elif files.events:
            self.strays.append(path)
        else:
            files.events, files.is_unfinished = path, True
        files.size += size

    def fetch(self, worker: str) -> Iterator[tuple[StepFiles, dict[str, bytes]]]:
        """Yields each step in order, with its files' contents by path. Reads them in batches."""
        batch: list[StepFiles] = []
        for count, (_, step) in enumerate(sorted(self.steps[worker].items()), 1):
            batch.append(step)
            is_full = len(batch) == _STEPS_AT_ONCE or sum(f.size for f in batch) >= _BYTES_AT_ONCE
            if is_full or count == len(self.steps[worker]):
                paths = [path for files in batch for path in (files.events, files.index) if path]
                contents = self.folder.read_many(paths)
                yield from ((files, contents) for files in batch)
                batch = []


def _worker_name(in_file_name: str) -> str:
    """Undoes the escaping of TensorFlow's workers, such as /replica:0/task:0/device:GPU:0."""
    is_device = in_file_name.startswith("_")
    return in_file_name.replace("_", "/").replace("-", ":") if is_device else in_file_name
