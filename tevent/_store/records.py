"""The JSON records of meta/."""

from __future__ import annotations

import base64
import json
import re
import zlib
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from tevent._store.format import FORMAT_VERSION
from tevent.exceptions import DamagedRunError, UnsupportedFormatVersion

RUNNING, FINISHED, FAILED, STALLED = "running", "finished", "failed", "stalled"

Documents = list[dict[str, Any]]
"""Collections as a run stores them. A hook appends to their `tensor_names` while it records."""


@dataclass(frozen=True)
class StartRecord:
    """Who a writer is, and where it began. It is stored once, before the writer's first row."""

    writer: str
    worker: str
    rank: int
    attempt: int
    world_size: int
    writing_workers: int
    first_step: int
    mode_steps: dict[str, int]
    """Each mode's last step before `first_step`, or -1."""
    time: float
    collections: list[dict[str, Any]]
    environment: dict[str, Any]
    seam: bool = False
    """Whether it follows an earlier attempt, and nothing told it at which step it began."""
    format_version: int = FORMAT_VERSION
    config: dict[str, Any] = field(default_factory=dict)
    """The user's hyperparameters."""

    @classmethod
    def plain(cls, writer: str, rank: int, workers: int, began: float) -> StartRecord:
        """For a writer that is no hook: a first attempt from step 0, without collections."""
        return cls(writer, f"worker_{rank}", rank, 0, workers, workers, 0, {}, began, [], {})


@dataclass(frozen=True)
class Cost:
    """What a writer has cost its job since it began, in seconds."""

    elapsed: float
    recording: float
    """The script's time in the hook, without `waiting`."""
    waiting: float
    background: float | None
    """The CPU time of the hook's own threads. None where the system does not tell it."""


@dataclass
class Head:
    """A writer's status and progress. It is stored anew after each flush, and as a heartbeat."""

    writer: str
    process: dict[str, Any]
    heartbeat_seconds: float
    heartbeat: float = 0.0
    status: str = RUNNING
    error: str | None = None
    started: bool = False
    collections_revision: int = 0
    last_seq: int = -1
    last_ended_step: int = -1
    mode_steps: dict[str, int] = field(default_factory=dict)
    """Each mode's counter at `last_ended_step`."""
    rows_dropped: int = 0
    values_dropped: int = 0
    dropped_ranges: list[tuple[int, int]] = field(default_factory=list)
    drop_cause: str | None = None
    gaps: list[str] = field(default_factory=list)
    """What the hook was asked for and could not record, as it told the user."""
    cost: Cost | None = None
    live_files: list[tuple[int, int, int]] = field(default_factory=list)
    """The first `seq`, last `seq` and size of the last few files that it wrote to live/."""
    merged: tuple[int, int] | None = None
    """The range of the last file that it wrote to events/."""

    def describe_losses(self) -> str:
        if not (self.rows_dropped or self.values_dropped):
            return f"is not whole: {self.drop_cause}"
        return (
            f"could not store {self.rows_dropped} rows, and the values of {self.values_dropped} "
            f"more: {self.drop_cause}"
        )


@dataclass(frozen=True)
class CollectionsRecord:
    collections: list[dict[str, Any]]
    adds_to: int | None = None
    """If set, `collections` holds only the `tensor_names` that are added to that revision."""


@dataclass(frozen=True)
class FileRecord:
    """In the footer of each event file, under the key `tevent`."""

    last_ended_step: int
    mode_steps: dict[str, int]


@dataclass(frozen=True)
class CompactionRecord:
    """What compactions may have removed. Ranges are of global steps, with both ends included."""

    thinned: list[tuple[int, int]] = field(default_factory=list)
    window: int = 1
    """The widest of the windows in which each name has kept its extremes."""
    whole: list[tuple[int, int]] = field(default_factory=list)
    """The steps around findings and firings, which are never thinned."""
    values_before: int = 0
    """No values have been removed from this step on."""
    findings: list[dict[str, Any]] = field(default_factory=list)
    """What the diagnosis found in the thinned steps while they were whole."""
    done_before: int = 0
    """Up to this step, thinning with `window` is complete for the attempts up to `attempt`."""
    attempt: int = 0

    @property
    def thinned_before(self) -> int:
        return self.thinned[-1][1] + 1 if self.thinned else 0


@dataclass(frozen=True)
class FiringsRecord:
    attempt: int
    firings: list[dict[str, Any]]


@dataclass(frozen=True)
class StopRecord:
    attempt: int
    time: float
    reason: str


Record = TypeVar("Record")


# The checksum is of the bytes before it. A record that ends otherwise was rewritten by some tool.
_CHECKSUM = re.compile(rb',"crc32":"([0-9a-f]{8})"}\n\Z')


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return vars(value) if isinstance(value, Cost) else json.JSONEncoder().default(value)


def encode(record: Record) -> bytes:
    """The record as JSON, with the format's version and a checksum."""
    document = {"format_version": FORMAT_VERSION, **vars(record)}
    body = json.dumps(document, default=_plain).encode()[:-1]
    return b'%b,"crc32":"%08x"}\n' % (body, zlib.crc32(body))


def decode(kind: type[Record], content: bytes, where: str) -> Record:
    """Parses a record, and ignores keys that it does not know. `where` names it in errors."""
    try:
        checksum = _CHECKSUM.search(content)
        if checksum and int(checksum[1], 16) != zlib.crc32(content[: checksum.start()]):
            raise ValueError("its checksum does not match")
        document = json.loads(content)
        if document["format_version"] > FORMAT_VERSION:
            raise UnsupportedFormatVersion(
                f"{where} has format version {document['format_version']}, and this tevent reads "
                f"up to version {FORMAT_VERSION}; upgrade tevent"
            )
        return msgspec.convert(document, kind)
    except (msgspec.MsgspecError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedRunError(f"{where} is damaged: {type(error).__name__}: {error}") from error
