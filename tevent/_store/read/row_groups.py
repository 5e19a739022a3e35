"""Reads row groups of event files, which never change, through a cache of bounded size."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.files.seals import open_sealed
from tevent._store.format import EVENTS_SCHEMA, EventFile
from tevent._store.parquet.columns import conformed
from tevent._store.parquet.event_files import read_groups
from tevent._store.parquet.footers import check_schema, damage_named
from tevent._store.records import FileRecord

_T = TypeVar("_T")

CACHE_BYTES = 128 << 20
WHOLE_FILE_BYTES = 1 << 20  # a file up to this size is fetched in one read
_MOST_GROUPS_AT_ONCE = 24
_REPEATED_TEXTS = ("name", "kind", "worker", "writer", "mode", "dtype")  # quicker as dictionaries
_ZONE_COLUMNS = ("name", "step", "seq")
_PARSED_FOOTER_FACTOR = 10  # a footer takes about this many times its size once parsed


@dataclass(frozen=True)
class Zone:
    """The least and greatest values in a row group, or None where the footer has none."""

    name: tuple[str, str] | None
    step: tuple[int, int] | None
    seq: tuple[int, int] | None

    def may_hold(
        self, names: Sequence[str] | None, steps: tuple[float, float], seqs: tuple[int, int]
    ) -> bool:
        """`names` is sorted, and both ranges include their ends."""
        if names is not None and self.name:
            at = bisect.bisect_left(names, self.name[0])
            if at == len(names) or names[at] > self.name[1]:
                return False
        return all(
            held is None or (held[0] <= wanted[1] and wanted[0] <= held[1])
            for held, wanted in ((self.step, steps), (self.seq, seqs))
        )


class RowGroups:
    """Reads the event files of one listing. A file that has gone raises `FileNotFoundError`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.sizes: dict[EventFile, int] = {}
        """The size of each file in the listing."""
        self._zones: dict[EventFile, list[Zone]] = {}
        self._cache: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._cached_bytes = 0

    def relist(self, sizes: dict[EventFile, int]) -> None:
        """Takes a new listing, and forgets the files that have gone or changed."""
        self.forget(file for file, _ in self.sizes.items() - sizes.items())
        self.sizes = sizes

    def forget(self, files: Iterable[EventFile]) -> None:
        for file in files:
            self._zones.pop(file, None)
            self._cached_bytes -= self._cache.pop(file, (None, 0))[1]

    def _recall(self, key: Hashable) -> Any:
        if key not in self._cache:
            return None
        self._cache.move_to_end(key)
        return self._cache[key][0]

    def _remember(self, key: Hashable, value: Any, size: int) -> None:
        self._cached_bytes -= self._cache.pop(key, (None, 0))[1]
        self._cache[key] = value, size
        self._cached_bytes += size
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]

    def prefetch(self, files: Sequence[EventFile]) -> None:
        """Fetches new small files from a remote store concurrently, up to half of the cache."""
        if not self._folder.is_remote:
            return
        new = [f for f in files if self.sizes[f] <= WHOLE_FILE_BYTES and f not in self._zones]
        totals = itertools.accumulate(self.sizes[file] + (128 << 10) for file in new)
        chosen = [file for file, total in zip(new, totals, strict=True) if total < CACHE_BYTES // 2]
        contents = self._folder.read_many([file.path for file in chosen])
        for file in chosen:
            if file.path in contents and file not in self._cache:
                self._remember(file, contents[file.path], self.sizes[file])

    def _size(self, file: EventFile) -> int:
        if file not in self.sizes:
            raise FileNotFoundError(f"{file.path} is no longer listed")
        return self.sizes[file]

    def _parsing(self, file: EventFile, work: Callable[[], _T]) -> _T:
        """Runs `work` on a file. A failed read is retried; bad content is `DamagedRunError`."""

        def named() -> _T:
            with damage_named(f"{self._folder.url}/{file.path}"):
                return work()

        return self._folder.reading(named)

    def _parsed(self, file: EventFile, cached: Any) -> pq.ParquetFile:
        """Opens a file, with its bytes or its footer if the cache has those."""
        size = self._size(file)
        options = {"page_checksum_verification": True}
        if size <= WHOLE_FILE_BYTES:
            content = cached if isinstance(cached, bytes) else self._folder.read(file.path)
            if len(content) != size:
                raise FileNotFoundError(f"{file.path} is no longer the file that was listed")
            source = pa.BufferReader(content)
        else:
            source = self._folder.open(file.path, size)
            options["pre_buffer"] = self._folder.is_remote
            if cached is not None:
                return pq.ParquetFile(source, metadata=cached, **options)
        check_schema(parquet := open_sealed(source, **options), EVENTS_SCHEMA)
        return parquet

    def _open(self, file: EventFile) -> pq.ParquetFile:
        """Small files stay open in memory. Large ones keep their footer, but no descriptor."""
        cached, size = self._recall(file), self._size(file)
        if isinstance(cached, pq.ParquetFile):
            return cached
        parquet = self._parsed(file, cached)
        footer_bytes = parquet.metadata.serialized_size * _PARSED_FOOTER_FACTOR
        is_small = size <= WHOLE_FILE_BYTES
        self._remember(
            file, parquet if is_small else parquet.metadata, footer_bytes + size * is_small
        )
        return parquet

    def _record(self, file: EventFile, content: bytes) -> FileRecord:
        return records.decode(FileRecord, content, f"{self._folder.url}/{file.path}")

    def record(self, file: EventFile) -> FileRecord:
        content = self._parsing(file, lambda: self._open(file).metadata.metadata[b"tevent"])
        return self._record(file, content)

    def schema(self, file: EventFile) -> pa.Schema:
        """The columns that the file really has."""
        return self._parsing(file, lambda: self._open(file).schema_arrow)

    def zones(self, file: EventFile) -> list[Zone]:
        if file not in self._zones:
            self._parsing(file, lambda: self._learn_zones(file, self._open(file)))
        return self._zones[file]

    def _learn_zones(self, file: EventFile, parquet: pq.ParquetFile) -> None:
        self._record(file, parquet.metadata.metadata[b"tevent"])  # refuses a newer format
        self._zones[file] = _zones_of(parquet)

    def rows_named(
        self,
        file: EventFile,
        columns: Sequence[str],
        names: Sequence[str],
        steps: tuple[float, float],
    ) -> pa.Table | None:
        """A file's rows of a few names, in one read that leaves the cache alone, so that any thread
        may call it. Other rows may come too. None if they are too many to read at once."""
        size, schema = self._size(file), _schema_of(tuple(dict.fromkeys([*columns, "name"])))

        def chosen() -> list[int]:
            zones = enumerate(self._zones[file])
            return [at for at, zone in zones if zone.may_hold(names, steps, file.seqs)]

        def read() -> pa.Table | None:
            parquet = self._parsed(file, self._cache.get(file, (None,))[0])
            if file not in self._zones:
                self._learn_zones(file, parquet)
            if len(groups := chosen()) > _MOST_GROUPS_AT_ONCE:
                return None
            if size <= WHOLE_FILE_BYTES:
                return conformed(read_groups(parquet, file, size, groups, schema.names), schema)
            # A request for each of a small group's columns would cost more than its other bytes.
            spans = (_span_of(parquet.metadata.row_group(group)) for group in groups)
            small = [(start, end) for start, end in spans if end - start <= WHOLE_FILE_BYTES]
            parquet = pq.ParquetFile(
                self._folder.open(file.path, size, small),
                metadata=parquet.metadata,
                read_dictionary=_REPEATED_TEXTS,
                pre_buffer=self._folder.is_remote and len(small) < len(groups),
                page_checksum_verification=True,
            )
            table, wanted = read_groups(parquet, file, size, groups, schema.names), pa.array(names)
            masks = [pc.is_in(c.dictionary, wanted).take(c.indices) for c in table["name"].chunks]
            table = table.filter(pa.chunked_array(masks, pa.bool_()))
            return conformed(table.combine_chunks(), schema)

        is_ruled_out = file in self._zones and not chosen()
        return schema.empty_table() if is_ruled_out else self._parsing(file, read)

    def reading(self, file: EventFile, cache: bool) -> Callable[[int, Sequence[str]], pa.Table]:
        """Returns a function that reads columns of one of the file's row groups.

        It opens the file only if a column is not cached. With `cache`, it keeps what it reads.
        """
        size = self._size(file)
        opened: list[pq.ParquetFile] = []

        def read_missing(group: int, columns: Sequence[str]) -> pa.Table:
            parquet = opened.pop() if opened else self._open(file)
            table = conformed(
                read_groups(parquet, file, size, [group], columns), _schema_of(tuple(columns))
            )
            opened.append(parquet)  # not after a failure, which may have left its handle stale
            return table

        def read(group: int, columns: Sequence[str]) -> pa.Table:
            found = {name: self._recall((file, size, group, name)) for name in columns}
            if missing := [name for name, column in found.items() if column is None]:
                table = self._parsing(file, lambda: read_missing(group, missing))
                for name in missing:
                    found[name] = column = table[name]
                    if cache:
                        cost = column.get_total_buffer_size() + 512
                        self._remember((file, size, group, name), column, cost)
            return pa.Table.from_arrays(list(found.values()), schema=_schema_of(tuple(found)))

        return read


@functools.lru_cache(256)
def _schema_of(columns: tuple[str, ...]) -> pa.Schema:
    return pa.schema(map(EVENTS_SCHEMA.field, columns))


def _span_of(group: pq.RowGroupMetaData) -> tuple[int, int]:
    """Where its bytes begin and end."""
    first, last = group.column(0), group.column(group.num_columns - 1)
    start, last_start = (c.dictionary_page_offset or c.data_page_offset for c in (first, last))
    return start, last_start + last.total_compressed_size


def _zones_of(parquet: pq.ParquetFile) -> list[Zone]:
    columns = [parquet.reader.column_paths.index([name]) for name in _ZONE_COLUMNS]
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    if sum(group.num_rows for group in groups) != parquet.metadata.num_rows:
        raise ValueError("its row groups do not add up")
    return [Zone(*(_bounds(group.column(i).statistics) for i in columns)) for group in groups]


def _bounds(statistics: pq.Statistics | None) -> tuple[Any, Any] | None:
    return (statistics.min, statistics.max) if statistics and statistics.has_min_max else None
