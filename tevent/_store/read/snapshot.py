"""What a run holds at one moment. It moves on only when it is refreshed."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Set
from typing import Any, NamedTuple

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.files.spooled import spool_folder, spooled_files
from tevent._store.format import HEADS, EventFile, collections_path
from tevent._store.heads import head_numbers
from tevent._store.liveness import STALL_SECONDS, is_gone
from tevent._store.read.catalog import Catalog
from tevent._store.read.firings import StoredFirings
from tevent._store.read.roster import Roster, Writer, status_of
from tevent._store.records import FINISHED, RUNNING, CollectionsRecord, Documents
from tevent.exceptions import DamagedRunError, TeventWarning


class _State(NamedTuple):
    """Of a writer. While it stays the same, there is no reason to look for its files."""

    last_seq: int
    merged: tuple[int, int] | None
    status: str
    hidden_from: float


class Snapshot:
    """A run's writers, their files and what they have lost, as of the last `refresh`."""

    def __init__(self, folder: RunFolder, warns: bool = True) -> None:
        self.folder, self._warns = folder, warns
        self.roster = Roster(folder)
        self.firings = StoredFirings(self.roster)
        self.status = RUNNING
        self.visible: dict[str, int] = {}
        """Each writer's last `seq` in the snapshot. A new dict whenever it changes."""
        self.generation = 0
        """Goes up when rows that were visible may have become hidden."""
        self.shows_only_ends = False
        """Whether it lists only each writer's last few files. Set it before the first refresh."""
        self._catalog = Catalog(folder)
        self._groups = self._catalog.groups
        self._listed_for: dict[str, _State] = {}
        self._hidden_from: dict[str, float] = {}
        self._collections: dict[str, tuple[int, Documents, dict[int, CollectionsRecord]]] = {}
        """Each writer's revision as last read, its collections, and the records behind them."""
        self._warned: set[object] = set()
        self._losses: dict[object, str] = {}
        self._gaps: list[str] = []

    def refresh(self) -> None:
        """Moves the snapshot on to what the run holds now."""
        self.roster.refresh()
        if self.status != FINISHED and self.roster.status() == FINISHED:
            self.roster.refresh()  # a successor's head may have come just after the listing
        while self._is_yet_to_hear_from_writers():
            time.sleep(0.5)
            self.roster.refresh()
        writers = self.roster.writers
        # Judged before the listing, so that the last files of a writer found dead are in it.
        status = self.roster.status()
        state = {
            id: _State(w.head.last_seq, w.head.merged, status_of(w.head), w.hidden_from)
            for id, w in writers.items()
        }
        if state != self._listed_for:
            self._list_news(state, has_ended=self.status == RUNNING != status)
            self._listed_for = state
            self.visible = {id: self._catalog.last_seq(id) for id in writers}
            self._warn_of_losses()
        for id, writer in writers.items():
            if self.visible[id] > writer.head.last_seq:
                self._catch_head_up(writer)

        hidden_from = {id: writer.hidden_from for id, writer in writers.items()}
        if any(hidden_from.get(id) != step for id, step in self._hidden_from.items()):
            self.generation += 1
        self._hidden_from = hidden_from
        self.status = status  # last, since nobody refreshes a finished run again

    def _is_yet_to_hear_from_writers(self) -> bool:
        """Whether the run only looks ended because an outage has just silenced its writers."""
        return (
            time.monotonic() - self.folder.last_outage < STALL_SECONDS
            and self.roster.status() != RUNNING
            and any(w and not is_gone(w.head) for w in self.roster.current())
        )

    def _list_news(self, state: dict[str, _State], has_ended: bool) -> None:
        if self.shows_only_ends:
            self._catalog.list_ends([writer.head for writer in self.roster.writers.values()])
            shown = (id for id, now in state.items() if now.hidden_from == math.inf)
            cut_short = (
                self._catalog.files.get(id) for id in shown if state[id].status != FINISHED
            )
            self._groups.prefetch([files[-1] for files in cut_short if files])
        elif has_ended or not self._listed_for:
            self._relist(thorough=True)
        else:
            changed = {id for id, _ in state.items() - self._listed_for.items()}
            # One that was just killed seems alive, and may have a file that its head does not name.
            hidden = self._hidden_from
            replaced = {id for id in changed if state[id].hidden_from < hidden.get(id, math.inf)}
            if replaced:
                self._relist(thorough=True, only=replaced)
            self._relist(thorough=False, only=changed - replaced)

    def _relist(self, thorough: bool, only: Set[str] | None = None) -> None:
        heads = [writer.head for writer in self.roster.writers.values()]
        self._catalog.relist(heads, thorough, self.roster.scope if only is None else only)

    def _find_again(self, file: EventFile) -> None:
        """Lists enough to find the rows of a file that has vanished."""
        self._catalog.list_again(file, [writer.head for writer in self.roster.writers.values()])

    def _catch_head_up(self, writer: Writer) -> None:
        """Takes the writer's progress from its last file, which is newer than its head."""
        head = writer.head
        files = self._catalog.files.get(head.writer, [])
        for file in reversed(files):
            if head.last_seq < file.last_seq <= self.visible[head.writer]:
                try:
                    record = self._groups.record(file)
                except (FileNotFoundError, DamagedRunError):
                    continue  # the scan that needs the file will say so
                if record.last_ended_step > head.last_ended_step:
                    head.last_ended_step = record.last_ended_step
                    head.mode_steps = record.mode_steps
                return

    def _warn_once(self, key: object, message: str) -> None:
        if key not in self._warned and self._warns:
            self._warned.add(key)
            warnings.warn(f"{self.folder.url}: {message}", TeventWarning, stacklevel=2)

    def _note_loss(self, key: object, message: str) -> None:
        self._losses[key] = message
        self._warn_once(key, message)

    @property
    def losses(self) -> list[str]:
        """A sentence for each thing that was dropped, is missing or could not be read. Damage
        inside a file is known only once a scan has met it."""
        headless = self._catalog.files.keys() - self.roster.heads.keys()
        if headless:  # unless it began after the roster was read
            headless -= head_numbers(self.folder.list(HEADS)).keys()
        unseen = (f"writer {id} has rows and no head, so they are not shown" for id in headless)
        return [*self._losses.values(), *self._gaps, *self.firings.damage, *sorted(unseen)]

    def _is_replaced_from(self, id: str, seq: int) -> bool:
        """Whether a restart has replaced every step that the rows from `seq` on could belong to.
        Then their loss does not matter."""
        writer = self.roster.writers[id]
        if writer.hidden_from == math.inf:
            return False
        ended = writer.start.first_step - 1
        for file in [f for f in self._catalog.files.get(id, []) if f.last_seq < seq][-1:]:
            with contextlib.suppress(FileNotFoundError, DamagedRunError):
                ended = max(ended, self._groups.record(file).last_ended_step)
        return ended + 1 >= writer.hidden_from

    def _warn_of_losses(self) -> None:
        self._gaps = []
        for path, damage in self.roster.damage.items():
            self._note_loss(path, damage)
        identities: set[tuple[str, int]] = set()
        for id, writer in self.roster.writers.items():
            head, worker = writer.head, writer.start.worker
            if head.drop_cause:
                self._note_loss(("dropped", id), f"{worker} {head.describe_losses()}")
            if status_of(head) != RUNNING and (spooled := spooled_files(id)):
                waiting = f"{len(spooled)} files of {worker} wait in {spool_folder(id)}"
                self._note_loss(("spooled", id), f"{waiting}; `tevent repair` sends them")
            for first, last in self._catalog.gaps(head):
                if not self._is_replaced_from(id, first):
                    message = f"no file holds rows {first} to {last} of {worker} (writer {id})"
                    self._gaps.append(message)
                    self._warn_once((id, first), message)
            if (identity := (worker, writer.start.attempt)) in identities:
                self._warn_once(identity, f"several processes wrote as {worker}; set RANK for each")
            identities.add(identity)

    def collections(self) -> list[dict[str, Any]]:
        """The stored collections of every writer, oldest attempt first."""
        writers = self.roster.writers.values()
        return [document for writer in writers for document in self._collections_of(writer)]

    def _collections_of(self, writer: Writer) -> Documents:
        id, revision = writer.start.writer, writer.head.collections_revision
        known_at, documents, known = self._collections.get(id, (0, writer.start.collections, {}))
        needed: dict[int, CollectionsRecord] = {}

        def read(number: int) -> CollectionsRecord:
            path = collections_path(id, number)
            try:
                needed[number] = known.get(number) or records.decode(
                    CollectionsRecord, self.folder.read(path), path
                )
            except (DamagedRunError, FileNotFoundError) as error:
                self._warn_once(
                    path, f"later edits to the collections are lost with {path}: {error}"
                )
            return needed.get(number) or CollectionsRecord([], adds_to=0)

        if revision != known_at:
            documents = _at_revision(revision, writer.start.collections, read)
            self._collections[id] = revision, documents, needed
        return documents


def _at_revision(
    revision: int, at_start: Documents, read: Callable[[int], CollectionsRecord]
) -> Documents:
    """A writer's collections. `read` gives the record of any revision but 0."""
    if not revision:
        return at_start
    record = read(revision)
    if record.adds_to is None:
        return record.collections
    added = {document["name"]: document["tensor_names"] for document in record.collections}
    return [
        {**d, "tensor_names": d["tensor_names"] + added[d["name"]]} if d["name"] in added else d
        for d in _at_revision(min(record.adds_to, revision - 1), at_start, read)
    ]
