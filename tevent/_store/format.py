"""The names and schemas of format version 2, which docs/format.md defines."""

from __future__ import annotations

import re
from dataclasses import dataclass

import pyarrow as pa

from tevent._core.recorder import Recorder

FORMAT_VERSION = 2

HEADS = "meta/heads"
STARTS = "meta/starts"
COLLECTIONS = "meta/collections"
FIRINGS = "meta/firings"
STOPS = "meta/stops"
STAGING = "meta/staging"
SUMMARIES = "meta/summaries"
COMPACTIONS = "meta/compactions"
LIVE = "live"
EVENTS = "events"
ABANDONED = "abandoned"
TENSORS = "tensors"
ROW_FOLDERS = (LIVE, EVENTS, ABANDONED)
"""The folders of event rows, in the order in which rows move through them."""
FOLDERS = (HEADS, STARTS, COLLECTIONS, FIRINGS, STOPS, STAGING, *ROW_FOLDERS, TENSORS)
NO_EVENTS = f"{EVENTS}/empty.parquet"
"""A file without rows, which gives other engines the columns of an empty run."""

CAPTURE = "capture"
"""The kind of the rows that `capture_on_nonfinite` keeps, and the first part of their names."""
FROZEN = "frozen"
"""Beside the kinds that have a stride, it stands for the parameters that are not trainable."""
STATE = "state"
"""The kind of a row whose number holds for its writer's later steps of the same mode."""

# The columns are defined once, in _core/c/rows.c. One that is added there must be nullable.
EVENTS_SCHEMA = pa.record_batch(Recorder("", 0, "", None, 0, int).take()).schema
TENSORS_SCHEMA = pa.schema(
    [
        pa.field("blob", pa.string(), nullable=False),
        pa.field("dtype", pa.string(), nullable=False),
        pa.field("offset", pa.int64(), nullable=False),
        pa.field("data", pa.binary(), nullable=False),
    ]
)

WRITER_ID = "[0-9a-f]{16}"
_EVENT_FILE_NAME = re.compile(
    rf"({WRITER_ID})-(\d+)-(\d+)(?:-v(\d+))?(?:-c(\d+))?(?:-r(\d+))?\.parquet"
)
TENSOR_FILE_PATH = re.compile(rf"{TENSORS}/{WRITER_ID}-\d+\.parquet")


def head_path(writer: str, number: int = 0) -> str:
    return f"{HEADS}/{writer}-{number}.json" if number else f"{HEADS}/{writer}.json"


def end_marker_path(writer: str) -> str:
    return f"{HEADS}/{writer}.ended"


def taken_marker_path(writer: str) -> str:
    return f"{HEADS}/{writer}.taken"


def start_path(writer: str) -> str:
    return f"{STARTS}/{writer}.json"


def collections_path(writer: str, revision: int) -> str:
    return f"{COLLECTIONS}/{writer}-{revision}.json"


def tensor_file_path(writer: str, number: int) -> str:
    return f"{TENSORS}/{writer}-{number:08d}.parquet"


def tensor_file_writer(tensor_path: str) -> str:
    return tensor_path.partition("/")[2].partition("-")[0]


def copy_time(tensor_path: str) -> float | None:
    """When a compaction made this file, in seconds since 1970. None for a writer's own."""
    number = int(tensor_path.rpartition("-")[2].removesuffix(".parquet"))
    return number / 1000 if number > 10**12 else None


@dataclass(frozen=True)
class EventFile:
    """A file of one of the `ROW_FOLDERS`. Both ends of its `seq` range are included."""

    folder: str
    writer: str
    first_seq: int
    last_seq: int
    rewritten_as: int = 0
    """The format version of a file that was made in settling. 0 for the writer's own files."""
    widened_to: int = 0
    """The number of columns of a file that settling made a second time, to add columns. It gives
    the file a new name, since a name must never stand for two contents."""
    revision: int = 0
    """Above 0 once a compaction has rewritten the rows. The file may then lack some of its range,
    and it replaces any file of a lower revision that lies within that range."""

    @property
    def path(self) -> str:
        version = f"-v{self.rewritten_as}" if self.rewritten_as else ""
        columns = f"-c{self.widened_to}" if self.widened_to else ""
        seqs = f"{self.first_seq:012d}-{self.last_seq:012d}"
        revision = f"-r{self.revision}" if self.revision else ""
        return f"{self.folder}/{self.writer}-{seqs}{version}{columns}{revision}.parquet"

    @property
    def seqs(self) -> tuple[int, int]:
        return self.first_seq, self.last_seq

    def overlaps(self, other: EventFile) -> bool:
        """Whether they have a row in common."""
        shares_seqs = self.first_seq <= other.last_seq and other.first_seq <= self.last_seq
        return shares_seqs and self.writer == other.writer

    def replaces(self, other: EventFile) -> bool:
        is_within = self.first_seq <= other.first_seq and other.last_seq <= self.last_seq
        return is_within and self.revision > other.revision and self.writer == other.writer

    @classmethod
    def parse(cls, folder: str, name: str) -> EventFile | None:
        """None unless `name` is exactly how tevent spells an event file."""
        match = _EVENT_FILE_NAME.fullmatch(name)
        file = match and cls(folder, match[1], *(int(n or 0) for n in match.groups()[1:]))
        return file if file and file.path == f"{folder}/{name}" else None
