"""Reads row groups of event files, which never change, through a cache of bounded size."""

from __future__ import annotations

import bisect
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tevent.store import records
from tevent.store.folder import RunFolder
from tevent.store.format import EVENTS_SCHEMA, EventFile
from tevent.store.records import FileRecord

CACHE_BYTES = 128 << 20
WHOLE_FILE_BYTES = 1 << 20  # a file up to this size is fetched in one read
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
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.sizes: dict[EventFile, int] = {}
        """Of every file that may be asked for."""
        self._zones: dict[EventFile, list[Zone]] = {}
        self._cache: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._cached_bytes = 0

    def forget(self, file: EventFile) -> None:
        self.sizes.pop(file, None)
        self._zones.pop(file, None)

    def _recall(self, key: Hashable) -> Any:
        if key not in self._cache:
            return None
        self._cache.move_to_end(key)
        return self._cache[key][0]

    def _remember(self, key: Hashable, value: Any, size: int) -> None:
        self._cache[key] = value, size
        self._cached_bytes += size
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]

    def _open(self, file: EventFile) -> pq.ParquetFile:
        """Small files stay open in memory. Large ones keep their footer, but no descriptor."""
        cached = self._recall(file)
        if isinstance(cached, pq.ParquetFile):
            return cached
        size = self.sizes[file]
        whole = size <= WHOLE_FILE_BYTES
        parquet = pq.ParquetFile(
            pa.BufferReader(self._folder.read(file.path))
            if whole
            else self._folder.open(file.path),
            metadata=cached,
            pre_buffer=not whole and not self._folder.is_local,
            page_checksum_verification=True,
        )
        if cached is None:
            footer = parquet.metadata.serialized_size * _PARSED_FOOTER_FACTOR
            self._remember(file, parquet if whole else parquet.metadata, footer + whole * size)
        return parquet

    def record(self, file: EventFile) -> FileRecord:
        content = (self._open(file).metadata.metadata or {}).get(b"tevent", b"")
        return records.decode(FileRecord, content, f"{self._folder.url}/{file.path}")

    def zones(self, file: EventFile) -> list[Zone]:
        if file not in self._zones:
            self.record(file)  # refuses a newer format
            metadata = self._open(file).metadata
            paths = [metadata.schema.column(i).path for i in range(metadata.num_columns)]
            columns = [paths.index(name) for name in ("name", "step", "seq")]
            self._zones[file] = [
                Zone(*(_bounds(metadata.row_group(group).column(i).statistics) for i in columns))
                for group in range(metadata.num_row_groups)
            ]
        return self._zones[file]

    def read(self, file: EventFile, group: int, columns: Sequence[str], cache: bool) -> pa.Table:
        found = {name: self._recall((file, group, name)) for name in columns}
        if missing := [name for name, column in found.items() if column is None]:
            table = self._open(file).read_row_group(group, missing, use_threads=False)
            for name in missing:
                found[name] = column = table[name]
                if cache:
                    self._remember(
                        (file, group, name), column, column.get_total_buffer_size() + 512
                    )
        schema = pa.schema([EVENTS_SCHEMA.field(name) for name in found])
        return pa.Table.from_arrays(list(found.values()), schema=schema)


def _bounds(statistics: pq.Statistics | None) -> tuple[Any, Any] | None:
    return (statistics.min, statistics.max) if statistics and statistics.has_min_max else None
