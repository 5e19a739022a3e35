"""What a writer's older files hold, in a record of its own, so that readers need not open them.

A summary adds nothing to a run. It counts only while the files are exactly those that it lists.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.format import EVENTS, SUMMARIES, WRITER_ID, EventFile
from tevent.exceptions import DamagedRunError

Integers = NDArray[np.int64]

SUMMARY_ROWS, SUMMARY_FILES = 250_000, 16
"""A writer gets a new summary once it has merged so many further rows, or files."""
MODES = ("GLOBAL", "TRAIN", "EVAL", "PREDICT")
NEVER = np.iinfo(np.int64).max
CELL = np.dtype(
    [(name, "<i8") for name in ("label", "window", "rows", "last", "first_nonfinite", "count")]
    + [(name, "<f8") for name in ("low", "high", "total")]
)
"""The rows of one label in one window of steps. `last` and `first_nonfinite` are steps. The rest
is of the rows that are finite throughout: a single element's value, or else `abs_mean`."""

_NAME = re.compile(rf"({WRITER_ID})-(\d+)-(\d+)\.json")


def packed(array: NDArray[Any]) -> bytes:
    return bytes(pa.compress(array.tobytes(), "zstd"))


def _unpacked(frames: bytes, dtype: Any) -> NDArray[Any]:
    content = pa.CompressedInputStream(pa.BufferReader(frames), "zstd").read() if frames else b""
    return np.frombuffer(content, dtype)


@dataclass(frozen=True)
class Summary:
    """Describes the first of one writer's files in events/."""

    files: bytes = b""
    """Packed: each file's `identity`, and then its first and last step."""
    steps: list[bytes] = field(default_factory=list)
    """Each part is packed, and holds the differences between the rows of `places`."""
    labels: list[tuple[str, str, str]] | None = field(default_factory=list)
    """The name, kind and mode that each label stands for. None if there are too many to keep."""
    shift: int = 0
    """A step's window is its number, shifted right by so many bits."""
    cells: bytes = b""

    @functools.cached_property
    def listed(self) -> Integers:
        return _unpacked(self.files, "<i8").reshape(-1, 6)

    @property
    def last_seq(self) -> int:
        return int(self.listed[-1, 1]) if len(self.listed) else -1

    def places(self) -> Integers:
        """Four columns: the steps that hold a tensor, their modes, mode steps and train steps."""
        parts = (_unpacked(part, "<i8").reshape(4, -1).cumsum(axis=1) for part in self.steps)
        return np.hstack([np.empty((4, 0), np.int64), *parts])

    def unpacked_cells(self) -> NDArray[Any]:
        return _unpacked(self.cells, CELL)

    def count_unchanged(self, files: Iterable[EventFile], sizes: Mapping[EventFile, int]) -> int:
        """How many of the first files are still those that it lists."""
        pairs = zip(files, self.listed[:, :4].tolist(), strict=False)
        is_same = (f.folder == EVENTS and identity(f, sizes[f]) == held for f, held in pairs)
        return sum(itertools.takewhile(bool, is_same))

    def holds_for(
        self, files: Iterable[EventFile], sizes: Mapping[EventFile, int], hidden_from: float
    ) -> bool:
        """Whether a reader may take it in place of the rows of the writer's first files."""
        is_unchanged = self.count_unchanged(files, sizes) == len(self.listed) > 0
        return is_unchanged and bool(self.listed[:, 5].max() < hidden_from)

    @functools.cached_property
    def _reaches(self) -> tuple[list[int], list[int]]:
        """For each file: the first step from it on, and the last step up to it."""
        firsts = np.minimum.accumulate(self.listed[::-1, 4])[::-1]
        return firsts.tolist(), np.maximum.accumulate(self.listed[:, 5]).tolist()

    def seqs_of(self, steps: tuple[float, float]) -> tuple[int, int]:
        """The range of `seq`, among its files, outside which there is no row of these steps."""
        firsts, lasts = self._reaches
        begin, end = bisect.bisect_left(lasts, steps[0]), bisect.bisect_right(firsts, steps[1])
        return (
            (int(self.listed[begin, 0]), int(self.listed[end - 1, 1])) if begin < end else (0, -1)
        )


def identity(file: EventFile, size: int) -> list[int]:
    return [file.first_seq, file.last_seq, file.revision, size]


def seqs_after(summaries: Mapping[str, Summary]) -> dict[str, int]:
    """The `after` of a scan of the rows that these summaries leave out."""
    return {writer: summary.last_seq for writer, summary in summaries.items()}


def is_worth_summarising(files: Sequence[EventFile]) -> bool:
    rows = files[-1].last_seq + 1 - files[0].first_seq if files else 0
    return len(files) >= SUMMARY_FILES or rows >= SUMMARY_ROWS


def summary_path(writer: str, number: int, last_seq: int) -> str:
    return f"{SUMMARIES}/{writer}-{number}-{last_seq}.json"


def list_summaries(folder: RunFolder, writers: Iterable[str]) -> dict[str, list[tuple[int, int]]]:
    """Each writer's summaries, newest first, as their numbers and their last `seq`."""
    found = defaultdict(list)
    for match in filter(
        None, map(_NAME.fullmatch, folder.list(SUMMARIES, dict.fromkeys(writers, "")))
    ):
        found[match[1]].append((int(match[2]), int(match[3])))
    return {writer: sorted(own, reverse=True) for writer, own in found.items()}


def read_summaries(folder: RunFolder, paths: Mapping[str, str]) -> dict[str, Summary]:
    """Reads a summary for each writer. One that is gone or damaged is no loss, and is left out."""
    contents, found = folder.read_many(list(paths.values())), {}
    for writer, path in paths.items():
        with contextlib.suppress(DamagedRunError):
            found[writer] = records.decode(Summary, contents.get(path, b""), path)
    return found


def greatest_of_each(columns: Integers) -> Integers:
    """For each value of the first column, in order, the row that sorts last by the others."""
    keys = columns[0]
    if (keys[1:] > keys[:-1]).all():
        return columns
    keys, rows = keys - keys.min(), np.arange(len(keys))
    if keys.max() < 4 * len(keys):  # most rows equal another, and need not be sorted
        chosen = np.empty(keys.max() + 1, np.int64)
        chosen[keys] = rows
        twins = chosen[keys]
        differs = twins == rows
        for column in columns[1:]:
            differs |= column != column[twins]
        columns = columns[:, differs]
    ordered = columns[:, np.lexsort(columns[::-1])]
    return ordered[:, np.append(ordered[0, 1:] != ordered[0, :-1], True)]
