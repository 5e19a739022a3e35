"""Finds, in a stored run, the counters for a trainer whose checkpoint holds none."""

from __future__ import annotations

from tevent._session.counters import EVAL, GLOBAL, TRAIN, TRAIN_STEP, counters_at
from tevent._session.ranks import current_rank
from tevent._store.files.folder import RunFolder
from tevent._store.parquet.columns import within
from tevent._store.places import Places, is_large
from tevent._store.read.reader import RunReader


def _opened(folder: RunFolder) -> RunReader:
    """In a large job it shows only this rank, the leaders, and a few of the newest attempt."""
    reader, rank = RunReader(folder, warns=False), current_rank()
    if is_large(rank.world_size):
        places = Places(folder)
        reader.roster.choose = lambda: places.history({rank.index}) | places.sample()
    reader.refresh()
    return reader


def stored_counters(folder: RunFolder, step: int, now: dict[str, int]) -> dict[str, int] | None:
    """The counters as they stood before a TRAIN step, or None if the run does not show them.

    Args:
        folder: The run.
        step: The TRAIN step.
        now: The counters at the run's end.
    """
    reader = _opened(folder)
    for writer in list(reader.roster.writers.values())[-1:]:
        if writer.start.mode_steps.get(TRAIN) == step - 1:  # another rank has gone back already
            return counters_at(writer.start.first_step - 1, writer.start.mode_steps)
    # One row gives the number of all other steps before it, so those must share a mode.
    others, mode = now[GLOBAL] - now[TRAIN], max(EVAL, "PREDICT", key=now.__getitem__)
    if others != now[mode] + 1:
        return None
    for rows in reader.scan(["step", "mode", "mode_step", TRAIN_STEP], steps=(step, step + others)):
        for row in within(rows, {"mode_step": (step, step)}).to_pylist():
            if row["mode"] == TRAIN:
                known = {TRAIN: step - 1, mode: row["step"] - step - 1}
                if row[TRAIN_STEP] is not None:
                    known[TRAIN_STEP] = row[TRAIN_STEP]
                return counters_at(row["step"] - 1, known)
    return None


def stored_step(folder: RunFolder, name: str, count: int) -> int | None:
    """The last TRAIN step at which a scalar held this count, or else the step after its last."""
    reader = _opened(folder)
    found = last = -1
    for rows in reader.scan(["name", "mode_step", "max"], names=[name]):
        for step, value in zip(rows["mode_step"].to_pylist(), rows["max"].to_pylist(), strict=True):
            found, last = max(found, step if value == count else -1), max(last, step)
    return None if last < 0 else found if found >= 0 else last + 1
