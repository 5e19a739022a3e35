"""What rules leave in a run: their firings, and requests that the job stop."""

from __future__ import annotations

import math
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.format import FIRINGS, STOPS
from tevent._store.read.roster import Roster
from tevent._store.records import FiringsRecord, StopRecord
from tevent._warnings import warn_safely
from tevent.exceptions import DamagedRunError

_NAME = re.compile(r"\d+-[0-9a-f]+\.json")


@dataclass(frozen=True)
class Firing:
    """One finding of a rule, at a global step. A custom rule may leave the details None."""

    rule: str
    step: int
    tensor: str | None
    worker: str | None
    value: float | None
    threshold: float | None
    message: str
    parameters: str = ""


def _as_json(firing: Firing) -> dict[str, Any]:
    document = {**vars(firing), "step": int(firing.step)}
    for key in ("value", "threshold"):
        if (number := document[key]) is not None:
            document[key] = float(number) if math.isfinite(number) else str(float(number))
    return document


def _from_json(document: dict[str, Any]) -> Firing:
    def optional(key: str, kind: type) -> Any:
        return None if document[key] is None else kind(document[key])

    return Firing(
        str(document["rule"]),
        int(document["step"]),
        optional("tensor", str),
        optional("worker", str),
        optional("value", float),
        optional("threshold", float),
        str(document["message"]),
        str(document["parameters"]),
    )


def _new_path(folder: str, attempt: int) -> str:
    return f"{folder}/{attempt}-{secrets.token_hex(8)}.json"


def firings_file(attempt: int, firings: Iterable[Firing]) -> tuple[str, bytes]:
    record = FiringsRecord(attempt, list(map(_as_json, firings)))
    return _new_path(FIRINGS, attempt), records.encode(record)


def stop_file(attempt: int, reason: str) -> tuple[str, bytes]:
    return _new_path(STOPS, attempt), records.encode(StopRecord(attempt, time.time(), reason))


def requested_stop(folder: RunFolder, attempt: int, since: float = -math.inf) -> str | None:
    """The reason of a request for this attempt, if there is one. Costs one listing."""
    for name in sorted(folder.list(STOPS)):
        if name.startswith(f"{attempt}-") and _NAME.fullmatch(name):
            path = f"{STOPS}/{name}"
            try:
                request = records.decode(StopRecord, folder.read(path), path)
            except DamagedRunError:  # its name says enough
                return f"{path} asks for it"
            if request.time >= since:
                return request.reason
    return None


def read_firings(folder: RunFolder, path: str, content: bytes) -> tuple[int, list[Firing]]:
    """With the attempt that was the newest when they were stored."""
    where = f"{folder.url}/{path}"
    record = records.decode(FiringsRecord, content, where)
    try:
        return record.attempt, list(map(_from_json, record.firings))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise DamagedRunError(f"{where} is damaged: {type(error).__name__}: {error}") from error


def firing_paths(folder: RunFolder) -> list[str]:
    return sorted(f"{FIRINGS}/{name}" for name in folder.list(FIRINGS) if _NAME.fullmatch(name))


class StoredFirings:
    """Reads each file once."""

    def __init__(self, roster: Roster) -> None:
        self._roster, self._folder = roster, roster.folder
        self._files: dict[str, tuple[int, list[Firing]]] = {}
        self.damage: list[str] = []

    def visible(self) -> list[Firing]:
        """Without repeats, and without those at steps that a later attempt has replaced."""
        paths = firing_paths(self._folder)
        new = self._folder.read_many([path for path in paths if path not in self._files])
        damage = []  # read again each time, since a file may be half written
        for path, content in new.items():
            try:
                self._files[path] = read_firings(self._folder, path, content)
            except DamagedRunError as error:
                damage.append(f"some firings are left out: {error}")
                if damage[-1] not in self.damage:
                    warn_safely(damage[-1])
        self.damage = damage
        starts = [writer.start for writer in self._roster.writers.values()]
        distinct = {}
        for attempt, firings in (self._files[path] for path in paths if path in self._files):
            hidden = min((s.first_step for s in starts if s.attempt > attempt), default=math.inf)
            for f in firings:
                if f.step < hidden:
                    distinct[f.step, f.rule, f.parameters, f.tensor, f.worker, f.message] = f
        return sorted(distinct.values(), key=lambda firing: (firing.step, firing.rule))
