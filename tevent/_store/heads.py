"""The files of a writer's head.

An object store replaces a file at one stroke, so there the head is one file. Elsewhere a rename may
refuse to replace, or leave a gap, so each new head is a new file with a higher number.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.format import HEADS, WRITER_ID, head_path
from tevent._store.records import RUNNING, Head

_NAME = re.compile(rf"({WRITER_ID})(?:-([1-9]\d*))?\.json")


def head_numbers(names: Iterable[str]) -> dict[str, list[int]]:
    """The numbers of each writer's heads, newest first, from a listing of meta/heads/."""
    numbers = defaultdict(list)
    for match in filter(None, map(_NAME.fullmatch, names)):
        numbers[match[1]].append(int(match[2] or 0))
    return {writer: sorted(found, reverse=True) for writer, found in numbers.items()}


def numbers_of(folder: RunFolder, writer: str) -> list[int]:
    """The numbers of one writer's stored heads, newest first."""
    return head_numbers(folder.list(HEADS, {writer: ""})).get(writer, [])


class HeadFiles:
    """Stores a writer's numbered heads. Number 0, which announces a hook, is never removed."""

    def __init__(
        self, folder: RunFolder, writer: str, fsync: bool, existing: Iterable[int] = ()
    ) -> None:
        self._folder, self._writer, self._fsync = folder, writer, fsync
        self._numbers = set(existing) - {0}
        self._previous = self._synced = 0
        self._synced_facts: Head | None = None

    @property
    def newest(self) -> str:
        """The path of the last head that was stored."""
        return head_path(self._writer, self._previous)

    def put(self, content: bytes) -> None:
        """Stores a new head and removes old ones. It makes one try, like `RunFolder.publish`."""
        if self._folder.is_object_store:
            self._folder.publish(head_path(self._writer), content)
            return
        # A head that only reports progress is not synced, since the event files show that too.
        head = records.decode(Head, content, self._writer)
        facts = dataclasses.replace(
            head, heartbeat=0, last_seq=0, last_ended_step=0, mode_steps={}, cost=None
        )
        facts.live_files, facts.merged = [], None
        syncs = self._fsync or facts != self._synced_facts
        number = max(self._numbers, default=0) + 1
        self._numbers.add(number)  # before the write, which may fail and leave a part of the file
        self._folder.publish(head_path(self._writer, number), content, syncs)
        if syncs:
            self._synced, self._synced_facts = number, facts

        # The previous one stays for a reader that has just listed it.
        kept = {number, self._previous, self._synced} if head.status == RUNNING else {number}
        for old in self._numbers - kept:
            with contextlib.suppress(Exception):  # readers pass over what is left
                self._folder.remove_once(head_path(self._writer, old))
        self._numbers, self._previous = self._numbers & kept, number
