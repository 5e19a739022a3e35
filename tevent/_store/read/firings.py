"""Reads the firings that rules have stored in a run."""

from __future__ import annotations

import math
from typing import Any

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.firings import FILE_NAME, Firing
from tevent._store.format import FIRINGS
from tevent._store.read.roster import Roster
from tevent._store.records import FiringsRecord
from tevent._warnings import warn_safely
from tevent.exceptions import DamagedRunError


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
        optional("train_step", int) if "train_step" in document else None,
    )


def read_firings(folder: RunFolder, path: str, content: bytes) -> tuple[int, list[Firing]]:
    """Returns the attempt that was the newest when the file was stored, and its firings."""
    where = f"{folder.url}/{path}"
    record = records.decode(FiringsRecord, content, where)
    try:
        return record.attempt, list(map(_from_json, record.firings))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise DamagedRunError(f"{where} is damaged: {type(error).__name__}: {error}") from error


def firing_paths(folder: RunFolder) -> list[str]:
    return sorted(f"{FIRINGS}/{name}" for name in folder.list(FIRINGS) if FILE_NAME.fullmatch(name))


class StoredFirings:
    """The firings of a run. Each sound file is read only once."""

    def __init__(self, roster: Roster) -> None:
        self._roster, self._folder = roster, roster.folder
        self._files: dict[str, tuple[int, list[Firing]]] = {}
        self.damage: list[str] = []

    def visible(self) -> list[Firing]:
        """Each firing once, except those at steps that a later attempt has replaced."""
        paths = firing_paths(self._folder)
        new = self._folder.read_many([path for path in paths if path not in self._files])
        damage = []  # such files are read again next time, since they may be half written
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
