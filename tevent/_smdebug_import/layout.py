"""Finds and fetches the files of an smdebug folder.

    collections/000000000/WORKER_collections.json
    events/STEP/STEP_WORKER.tfevents     a record for each value, and for each reduction
    index/THOUSANDS/STEP_WORKER.json     where those records lie; the mode; the saved shapes

On a disk, a file has the further suffix .tmp until its step has ended.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tevent._store.files.folder import RunFolder
from tevent._store.format import HEADS
from tevent.exceptions import RunNotFound, StoreUnavailable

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


@dataclass
class WorkerFiles:
    collections: str | None = None
    steps: dict[int, StepFiles] = field(default_factory=dict)


class Layout:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.workers: dict[str, WorkerFiles] = defaultdict(WorkerFiles)
        self.strays: list[str] = []
        """Event files that belong to no step, or that a finished one of their step replaces."""
        for path, size in sorted(self._list().items()):  # so a file comes before its .tmp
            if match := _COLLECTIONS.fullmatch(path):
                self.workers[_worker_name(match[1])].collections = path
            elif match := _OF_STEP.fullmatch(path):
                self._add(match, size)
            elif path.endswith(".tfevents"):
                self.strays.append(path)
        if not self.workers:
            is_run = folder.list(HEADS)
            raise RunNotFound(
                f"{folder.url} is a tevent run already"
                if is_run
                else f"there is no smdebug output at {folder.url}; give the folder that holds "
                "collections/, events/ and index/"
            )
        self.has_ended = END_MARKER in folder.list("")

    def _list(self) -> dict[str, int]:
        folder, sizes = self.folder, {}
        # fsspec skips an unreadable folder unless told to raise. Object stores lack the option.
        options = {} if folder.fs.async_impl else {"on_error": "raise"}
        for top in ("collections", "events", "index"):
            try:
                found = folder.fs.find(f"{folder.root}/{top}", detail=True, **options)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except Exception as error:
                # Unchained, since the cause's own message may hold a credential.
                cause = folder.describe(error)
                raise StoreUnavailable(f"cannot read {folder.url}: {cause}") from None
            for path, info in found.items():
                sizes[path.removeprefix(f"{folder.root}/")] = info["size"]
        return sizes

    def _add(self, match: re.Match[str], size: int) -> None:
        path, worker, step = match[0], _worker_name(match["worker"]), int(match["step"])
        files = self.workers[worker].steps.setdefault(step, StepFiles(worker, step))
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

    def fetch(self, worker: WorkerFiles) -> Iterator[tuple[StepFiles, dict[str, bytes]]]:
        """Yields each step in order, with its files' contents by path. Reads them in batches."""
        batch: list[StepFiles] = []
        size = 0
        for count, step in enumerate(sorted(worker.steps), 1):
            batch.append(worker.steps[step])
            size += batch[-1].size
            if size >= _BYTES_AT_ONCE or len(batch) == _STEPS_AT_ONCE or count == len(worker.steps):
                paths = [path for files in batch for path in (files.events, files.index) if path]
                contents = self.folder.read_many(paths)
                yield from ((files, contents) for files in batch)
                batch, size = [], 0


def _worker_name(in_file_name: str) -> str:
    """Undoes the escaping of TensorFlow's workers, such as /replica:0/task:0/device:GPU:0."""
    is_device = in_file_name.startswith("_")
    return in_file_name.replace("_", "/").replace("-", ":") if is_device else in_file_name
