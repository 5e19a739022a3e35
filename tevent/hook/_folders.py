"""Chooses the folder of `tevent.watch`. Each rank does so alone, and all come to the same one."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tevent._session.ranks import current_rank
from tevent._store.files.folder import RunFolder
from tevent._store.liveness import start_time
from tevent._store.read.roster import Roster, newest_of
from tevent._store.records import FINISHED, RUNNING
from tevent._store.write.attempts import Newcomer, survey
from tevent.exceptions import StoreUnavailable
from tevent.hook._jobs import Job

RUNS, _TIME = "tevent-runs", "%Y-%m-%d_%H-%M-%S"
_LOCK_SECONDS = 5.0  # after which its holder must have been killed

used: set[object] = set()
"""The identities of the folders in which this process has had a run."""
_defaults: dict[str, str] = {}


def _state(folder: RunFolder, since: float) -> tuple[str | None, bool]:
    """The status of the run there, if any, and whether its last attempt began before that time."""
    roster, rank = Roster(folder), current_rank()
    survey(roster, Newcomer(rank.index, rank.world_size, is_expected=False, resumes=False))
    starts = [writer.start.time for writer in newest_of(list(roster.writers.values()))]
    return (roster.status(), min(starts) < since) if starts else (None, False)


def free_folder(
    first: str, options: Mapping[str, Any] | None, resumes: bool, busy: Collection[object]
) -> str:
    """The first of `first`, `first-2`, ... whose run, if it has one, is to be continued. `busy`
    has the identities of the folders that this process is recording into."""
    stem = first.rstrip("/")
    if "://" not in first and os.path.basename(stem) in ("", ".", ".."):
        stem = os.path.abspath(first)
    for number in itertools.count(1):
        location = first if number == 1 else f"{stem}-{number}"
        if (folder := RunFolder(location, options)).identity in busy:
            continue
        try:
            status, is_earlier = _state(folder, start_time(os.getpid()))
        except StoreUnavailable:  # the hook knows whether this rank can do without the store
            break
        # Rank 0 may have finished this very job before another rank comes.
        is_finished = status == FINISHED and (is_earlier or not current_rank().index)
        if resumes or status is None or not (is_finished or folder.identity in used):
            break
    return location


@contextlib.contextmanager
def _locked(lock: Path) -> Iterator[None]:
    """Making a folder is atomic on shared disks too."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(FileExistsError):
            lock.mkdir()
            break
        time.sleep(0.01)
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            lock.rmdir()


def _script_name() -> str:
    file = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "run")
    return re.sub(r"[^\w.]+", "-", file.parent.name if file.stem == "__main__" else file.stem)[:40]


def default_folder(job: Job) -> str:
    """The folder of the job's next run."""
    digest = hashlib.sha256(repr(job.key).encode()).hexdigest()[:6]
    for number in itertools.count(1):
        tag = digest if number == 1 else f"{digest}-{number}"
        if tag not in _defaults or not os.path.isdir(_defaults[tag]):
            _defaults[tag] = _claimed(tag, job)
        if RunFolder(_defaults[tag]).identity not in used:
            break
    return _defaults[tag]


def _claimed(tag: str, job: Job) -> str:
    """The first rank to ask makes the folder, and the others find it by its tag."""
    runs = Path(RUNS)
    try:
        runs.mkdir(exist_ok=True)
        with _locked(runs / f".{tag}.lock"):
            for path in sorted(runs.glob(f"*_{tag}"), reverse=True):
                status, is_earlier = _state(RunFolder(path), job.began)
                if status == RUNNING or not is_earlier:
                    return str(path)
            while (path := runs / f"{time.strftime(_TIME)}_{_script_name()}_{tag}").exists():
                time.sleep(0.1)
            path.mkdir()
            return str(path)
    except OSError as error:
        raise StoreUnavailable(
            f"cannot write to ./{RUNS}: {error}; pass out_dir, or set TEVENT_DIR"
        ) from None


def remove_if_empty(location: str) -> None:
    """Removes a local folder that holds no file, and `./tevent-runs` if it was the only one."""
    tree = list(os.walk(location, topdown=False))
    if not any(files for _, _, files in tree):
        with contextlib.suppress(OSError):
            for folder, _, _ in tree:
                os.rmdir(folder)
            if os.path.basename(parent := os.path.dirname(location)) == RUNS:
                os.rmdir(parent)
