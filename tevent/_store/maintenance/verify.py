"""Reads all of a run, to find what is missing or damaged."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._store import records
from tevent._store.files.folder import Location, RunFolder
from tevent._store.files.spooled import spool_folder, spooled_files
from tevent._store.format import (
    EVENTS,
    HEADS,
    LIVE,
    NO_EVENTS,
    EventFile,
    collections_path,
)
from tevent._store.heads import head_numbers
from tevent._store.parquet.columns import to_integers
from tevent._store.parquet.event_files import read_whole
from tevent._store.parquet.tensor_files import check_whole, tensor_paths
from tevent._store.read.catalog import Catalog, by_writer, gaps, list_event_files, uncovered
from tevent._store.read.firings import firing_paths, read_firings
from tevent._store.read.misplaced import misplaced_files
from tevent._store.read.roster import Roster
from tevent._store.read.values import VALUE_COLUMNS, check_value
from tevent._store.records import FAILED, FINISHED, RUNNING
from tevent._store.write.writer import flush_writers_of
from tevent.exceptions import DamagedRunError, RunNotFound, SMDebugTypeError


@dataclass
class Verification:
    """What `verify` found.

    Attributes:
        status: The run's status, as `Trial.status` gives it.
        files: The number of files that were checked.
        rows: The number of event rows.
        blobs: The number of distinct tensors in tensors/.
        problems: What is missing or damaged.
        notes: What other engines than tevent would get wrong, though the run is sound.
    """

    status: str
    files: int = 0
    rows: int = 0
    blobs: int = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems


def roster_of(path: Location, storage_options: Mapping[str, Any] | None) -> Roster:
    """The run's writers, after a flush of those in this process. Raises if there is no run."""
    roster = Roster(RunFolder(path, storage_options))
    flush_writers_of(roster.folder)
    roster.refresh()
    if not roster.heads:
        raise RunNotFound(f"there is no tevent run at {roster.folder.url}")
    return roster


def verify(path: Location, storage_options: Mapping[str, Any] | None = None) -> Verification:
    """Checks that every file opens, no row is missing, and all kept values match their digests.

    It reads the whole run, abandoned attempts included, and changes nothing.

    Args:
        path: The run's path or URL.
        storage_options: Options for fsspec, such as an S3 endpoint.

    Returns:
        `ok`, the lists `problems` and `notes`, the run's `status`, and the counts `files`, `rows`
        and `blobs`.

    Raises:
        RunNotFound: There is no run at `path`.

    Example:
        >>> with tevent.Hook("runs/verified") as hook:
        ...     hook.save_scalar("loss", 0.25)
        >>> found = tevent.verify("runs/verified")
        >>> found.ok, found.rows
        (True, 1)
    """
    roster = roster_of(path, storage_options)
    while True:
        try:
            return _Verifier(roster).run()
        except _Merged:
            roster.refresh()


class _Merged(Exception):
    """A file was moved while the run was being read."""


class _Blobs:
    """A set of blobs' keys. A writer numbers its blobs in order, so each takes about one bit."""

    def __init__(self) -> None:
        self._pages: dict[tuple[str, int, int], int] = {}
        self.count = 0

    def add(self, key: str) -> bool:
        """Returns whether the key is new."""
        stem = key.rstrip("0123456789")
        page, bit = divmod(int(key[len(stem) :][:100] or 0), 4096)
        bits = self._pages.get(place := (stem, len(key), page), 0)
        if is_new := not bits >> bit & 1:
            self._pages[place] = bits | 1 << bit
            self.count += 1
        return is_new


class _Verifier:
    def __init__(self, roster: Roster) -> None:
        self._roster, self._folder = roster, roster.folder
        self._result = Verification(roster.status())
        self._blobs = _Blobs()
        self._said: set[str] = set()
        self._tensor_files: set[str] = set()
        self._column_sets: set[frozenset[str]] = set()

    def run(self) -> Verification:
        catalog, result = self._roster.catalog(), self._result
        result.problems += self._roster.damage.values()
        for path, content in self._folder.read_many(firing_paths(self._folder)).items():
            try:
                read_firings(self._folder, path, content)
            except DamagedRunError as error:
                result.problems.append(str(error))
        result.problems += self._accounts(catalog)
        files = [file for files in catalog.files.values() for file in files]
        # Live files first, since they are the ones that vanish.
        for file in sorted(files, key=lambda file: file.folder != LIVE):
            result.files += 1
            try:
                problems = list(self._unsaid(self._event_file(file, catalog)))
                if problems and file not in list_event_files(self._folder, [file.folder]):
                    raise _Merged  # a compaction may have removed its values since
                result.problems += problems
            except DamagedRunError as error:
                result.problems.append(str(error))
            except FileNotFoundError:
                if list_event_files(self._folder, [file.folder]).get(file) != catalog.sizes[file]:
                    raise _Merged from None
                result.problems.append(f"{self._folder.url}/{file.path} cannot be opened")
        try:
            self._judge_plain_reading(catalog)
        except FileNotFoundError:
            raise _Merged from None
        for path in tensor_paths(self._folder):
            result.files += 1
            try:
                check_whole(self._folder, path)
            except DamagedRunError as error:
                if path in self._tensor_files:
                    result.problems.append(str(error))
                else:  # a kill has cut it short, on a store without a rename
                    result.notes.append(f"no row needs it, but {error}")
        result.problems = list(dict.fromkeys(result.problems))
        result.blobs = self._blobs.count
        return result

    def _unsaid(self, problems: Iterator[str]) -> Iterator[str]:
        """Leaves out repeats, since every row that points at a lost file says the same."""
        for problem in problems:
            if problem not in self._said:
                self._said.add(problem)
                yield problem

    def _judge_plain_reading(self, catalog: Catalog) -> None:
        """Reports where events/ is not the whole run. That is a problem in an ended run of format 2
        or later, and otherwise only a note."""
        roster, result, listed = self._roster, self._result, by_writer(catalog.sizes)
        formats = {writer.start.format_version for writer in roster.writers.values()}
        is_promised = result.status in (FINISHED, FAILED) and max(formats, default=1) > 1
        marked = self._folder.list(HEADS)
        current = [writer for writer in roster.current() if writer]
        for id, writer in roster.writers.items():
            who = f"{writer.start.worker} (writer {id})"
            misplaced = misplaced_files(writer, listed.get(id, []), catalog.groups)
            faults = []
            if missed := [f for f in catalog.files.get(id, []) if f.folder == LIVE]:
                rows = sum(file.last_seq - file.first_seq + 1 for file in missed)
                faults.append(f"{rows} rows of {who} are in live/, where plain readers miss them")
            if any(file.folder == EVENTS for file in misplaced):
                faults.append(
                    f"events/ holds rows of {who} that are abandoned, doubled or in format 1"
                )
            if result.status != RUNNING:
                faults = [f"{fault}; `tevent repair` mends that" for fault in faults]
            # Nobody has closed what a worker left when it was killed in the last attempt.
            is_closed = f"{id}.ended" not in marked and (
                writer.head.status != RUNNING or writer not in current
            )
            (result.problems if is_promised and is_closed else result.notes).extend(faults)
        if len(self._column_sets) > 1:
            result.notes.append(
                "the files of events/ differ in their columns, so plain readers may fail or drop "
                "some; `tevent repair` adds those that this version of tevent knows"
            )
        for name in self._folder.list(EVENTS):
            is_ours = EventFile.parse(EVENTS, name) or f"{EVENTS}/{name}" == NO_EVENTS
            if not is_ours and not name.startswith((".", "_")):
                result.notes.append(
                    f"events/{name} is no part of the run, but plain readers open it"
                )

    def _accounts(self, catalog: Catalog) -> Iterator[str]:
        """Yields the rows and records that the heads tell of, and that are not there."""
        heads = head_numbers(self._folder.list(HEADS)).keys() | self._roster.heads.keys()
        for orphan in catalog.files.keys() - heads:
            yield f"writer {orphan} has rows and no head, so readers do not see them"
        for id, writer in self._roster.writers.items():
            head, who = writer.head, f"{writer.start.worker} (writer {id})"
            for first, last in gaps(catalog.files.get(id, []), head):
                yield f"no file holds rows {first} to {last} of {who}"
            revision = head.collections_revision
            while revision:
                path = collections_path(id, revision)
                where = f"{self._folder.url}/{path}"
                try:
                    record = records.decode(
                        records.CollectionsRecord, self._folder.read(path), where
                    )
                except FileNotFoundError:
                    yield f"{where} is missing"
                    break
                except DamagedRunError as error:
                    yield str(error)
                    break
                revision = min(record.adds_to or 0, revision - 1)
            if head.drop_cause:
                yield f"{who} {head.describe_losses()}"
            if spooled := spooled_files(id):
                yield f"{len(spooled)} files of {who} wait in {spool_folder(id)}"

    def _event_file(self, file: EventFile, catalog: Catalog) -> Iterator[str]:
        """Yields what is wrong with one event file, or with the values that it points at."""
        where, groups = f"{self._folder.url}/{file.path}", catalog.groups
        seqs, tables = [np.empty(0, np.int64)], read_whole(self._folder, file, catalog.sizes[file])
        for zone, rows in zip(groups.zones(file), tables, strict=True):
            seqs.append(to_integers(rows["seq"]))
            for column, bounds in vars(zone).items():
                extremes = pc.min_max(rows[column]).as_py()
                if (
                    bounds
                    and len(rows)
                    and not bounds[0] <= extremes["min"] <= extremes["max"] <= bounds[1]
                ):
                    yield f"{where} is damaged: its footer misstates the range of {column}"
            kept = rows.filter(pc.or_(rows["data"].is_valid(), rows["blob"].is_valid()))
            for row in kept.select([*VALUE_COLUMNS, "blob"]).to_pylist():
                if not row["blob"] or self._blobs.add(row["blob"]):
                    self._tensor_files.update(part["file"] for part in row["blob_parts"] or ())
                    try:
                        check_value(self._folder, row)
                    except (DamagedRunError, SMDebugTypeError) as error:
                        yield str(error)

        if file.folder == EVENTS:
            self._column_sets.add(frozenset(groups.schema(file).names))
        self._result.rows += sum(map(len, seqs))
        if not self._holds_its_rows(file, np.sort(np.concatenate(seqs))):
            yield f"{where} does not hold the rows that its name says, once each"

    def _holds_its_rows(self, file: EventFile, seqs: NDArray[np.int64]) -> bool:
        """`seqs` is sorted. Rows may be absent only if they were dropped, or compacted away."""
        steps = np.diff(seqs)
        if not steps.all() or ((seqs < file.first_seq) | (seqs > file.last_seq)).any():
            return False
        if file.revision:
            return True
        head, parts = self._roster.heads.get(file.writer), np.flatnonzero(steps > 1) + 1
        held = [(int(run[0]), int(run[-1])) for run in np.split(seqs, parts) if len(run)]
        return not uncovered(file.seqs, held + (head.dropped_ranges if head else []))
