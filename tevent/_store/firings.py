"""What rules leave in a run: their firings, and requests that the job stop."""

from __future__ import annotations

import functools
import math
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.files.retries import retried
from tevent._store.format import FIRINGS, STOPS
from tevent._store.records import FiringsRecord, StopRecord
from tevent.exceptions import DamagedRunError

FILE_NAME = re.compile(r"\d+-[0-9a-f]+\.json")
LOOK_SECONDS = 5.0
"""A job looks for a request to stop at each flush, and at least this often."""


@dataclass(frozen=True)
class Firing:
    """One finding of a rule. A custom rule may leave the details None.

    Attributes:
        rule: The name of the rule.
        step: The global step at which it fired.
        tensor: The name of the tensor at fault.
        worker: The worker that recorded that tensor.
        value: What the rule measured.
        threshold: The limit that `value` passed.
        message: The finding, as a sentence.
        parameters: The rule's arguments, which tell two rules of one class apart.
        train_step: The training iterations that were complete when that step began. It is filled
            in when the rule fires, and is None in runs from before it was recorded.

    Example:
        >>> Firing("AllZero", 7, "fc.weight", "worker_0", 100.0, 100.0, "all zero").step
        7
    """

    rule: str
    step: int
    tensor: str | None
    worker: str | None
    value: float | None
    threshold: float | None
    message: str
    parameters: str = ""
    train_step: int | None = None


def _as_json(firing: Firing) -> dict[str, Any]:
    document = {**vars(firing), "step": int(firing.step)}
    for key in ("value", "threshold"):
        if (number := document[key]) is not None:
            document[key] = float(number) if math.isfinite(number) else str(float(number))
    return document


def _new_path(folder: str, attempt: int) -> str:
    return f"{folder}/{attempt}-{secrets.token_hex(8)}.json"


def firings_file(attempt: int, firings: Iterable[Firing]) -> tuple[str, bytes]:
    """The path and content of a new file that holds these firings."""
    record = FiringsRecord(attempt, list(map(_as_json, firings)))
    return _new_path(FIRINGS, attempt), records.encode(record)


def _only_stop_path(attempt: int) -> str:
    """On an object store a later request replaces an earlier one. A job can then look for it by a
    read, which costs a twelfth of a listing on S3."""
    return f"{STOPS}/{attempt}-0.json"


def stop_file(folder: RunFolder, attempt: int, reason: str) -> tuple[str, bytes]:
    """The path and content of a new file that asks this attempt to stop."""
    path = _only_stop_path(attempt) if folder.is_object_store else _new_path(STOPS, attempt)
    return path, records.encode(StopRecord(attempt, time.time(), reason))


def _read_stop(folder: RunFolder, path: str) -> StopRecord | None:
    content = folder.peek(path)
    return None if content is None else records.decode(StopRecord, content, path)


def requested_stop(folder: RunFolder, attempt: int, since: float = -math.inf) -> str | None:
    """The reason of a request, made at `since` or later, that this attempt stop. None if there is
    no such request. While there is none, it costs one request."""
    if folder.is_object_store:
        paths = [_only_stop_path(attempt)]
    else:
        names = filter(FILE_NAME.fullmatch, sorted(folder.list(STOPS)))
        paths = [f"{STOPS}/{name}" for name in names if name.startswith(f"{attempt}-")]
    for path in paths:
        try:
            # On a store without a rename, the file may be half written.
            request = retried(functools.partial(_read_stop, folder, path), 4, final=(OSError,))
        except DamagedRunError:  # the file's name shows that it is a request
            return f"{path} asks for it"
        if request and request.time >= since:
            return request.reason
    return None
