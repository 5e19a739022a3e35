"""The step at which a restarted job takes up its run."""

from __future__ import annotations

import contextlib
import hashlib
import math
import time
from dataclasses import dataclass, field

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.format import HEADS, STARTS
from tevent._store.parquet.columns import within
from tevent._store.places import Places, is_large
from tevent._store.read.reader import RunReader
from tevent._store.read.roster import Writer, awaited
from tevent._store.records import FINISHED
from tevent.exceptions import DamagedRunError

TURN_SECONDS = 2.0


@dataclass(frozen=True)
class Continuation:
    """Where a new writer takes up the run."""

    attempt: int
    last_step: int
    """The last step that all the earlier workers ended, or -1."""
    mode_steps: dict[str, int]
    reached: dict[str, int] = field(default_factory=dict)
    """The last step of each mode that any earlier worker began, even if it did not end it."""


def _reached(reader: RunReader, writers: list[Writer]) -> dict[str, int]:
    """The last step of each mode that the writers began. A killed one may have rows of a step that
    it did not end."""
    steps = [item for writer in writers for item in writer.mode_steps.items()]
    steps += [("GLOBAL", writer.last_ended_step) for writer in writers]
    columns = ["step", "mode", "mode_step", "train_step"]
    for writer in writers:
        if writer.head.status != FINISHED:
            for rows in reader.last_rows(writer.start.writer, columns):
                rows = within(rows, {"step": (writer.last_ended_step + 1, math.inf)})
                for step, mode, mode_step, done in {*zip(*rows.to_pydict().values(), strict=True)}:
                    steps += ("GLOBAL", step), (mode, mode_step)
                    if done is not None:
                        steps.append(("train_step", done))
    return dict(sorted(steps))


def worked_out(reader: RunReader, attempt: int) -> Continuation:
    """From the writers before `attempt` that the reader shows."""
    before = [writer for writer in reader.roster.writers.values() if writer.start.attempt < attempt]
    if not before:
        return Continuation(attempt, -1, {})
    latest = awaited(before)
    earlier = [writer for writer in latest if writer]
    reached = _reached(reader, earlier)
    if len(earlier) < len(latest):  # a worker that never began has ended no step
        start = before[-1].start
        return Continuation(attempt, start.first_step - 1, start.mode_steps, reached)
    if unfinished := [writer for writer in earlier if writer.head.status != FINISHED]:
        last = min(unfinished, key=lambda writer: writer.last_ended_step)
    else:
        last = max(earlier, key=lambda writer: writer.last_ended_step)
    return Continuation(attempt, last.last_ended_step, last.mode_steps, reached)


def _note_path(folder: RunFolder, attempt: int, writers: set[str]) -> str | None:
    """A name that changes with any of these writers' heads. None if the store cannot tell that."""
    heads = sorted(
        (name, entry.version if folder.is_object_store else entry.size)
        for name, entry in folder.list(HEADS, dict.fromkeys(writers, "")).items()
        if not name.endswith(".taken")
    )
    if any(version is None for _, version in heads):
        return None
    return f"{STARTS}/{attempt}-{hashlib.sha256(repr(heads).encode()).hexdigest()[:16]}.next"


def shared(
    folder: RunFolder, attempt: int, rank: int, places: Places, later: set[str]
) -> Continuation:
    """The continuation for a rank of a large job. `later` are writers known not to precede it.

    It takes the head and the last file of every earlier rank, so whoever works it out leaves a note
    for the rest. Rank 0 begins at once, and each turn doubles the ranks that stop waiting for it.
    """
    writers = places.latest(before=attempt) - later
    path = _note_path(folder, attempt, writers) if is_large(len(writers)) else None
    deadline, pause = time.monotonic() + TURN_SECONDS * rank.bit_length(), 0.05
    while path:
        with contextlib.suppress(DamagedRunError):  # it may be half written
            if content := folder.peek(path):
                return records.decode(Continuation, content, path)
        if (left := deadline - time.monotonic()) <= 0:
            break
        time.sleep(min(pause := min(2 * pause, 1.0), left))

    reader = RunReader(folder, warns=False)
    reader.roster.choose, reader.shows_only_ends = lambda: writers, True
    reader.refresh()
    found = worked_out(reader, attempt)
    with contextlib.suppress(Exception):  # the others can do without
        if path and not folder.exists(path):
            folder.publish(path, records.encode(found))
    return found
