"""temporary"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa

from tevent._store.files.folder import RunFolder
from tevent._store.files.seals import open_sealed
from tevent._store.format import EVENTS_SCHEMA, EventFile
from tevent._store.parquet.event_files import read_group
from tevent._store.parquet.footers import check_schema, damage_named

_PIECE_ROWS = 1 << 16


def read_pieces(
    folder: RunFolder, file: EventFile, size: int, columns: Sequence[str]
) -> Iterator[pa.Table]:
    # A remote file comes in one request, where its columns would take hundreds.
    source = pa.BufferReader(folder.read(file.path)) if folder.is_remote else folder.open(file.path)
    with source, damage_named(f"{folder.url}/{file.path}"):
        parquet = open_sealed(source, page_checksum_verification=True)
        check_schema(parquet, EVENTS_SCHEMA)
        piece: list[pa.Table] = []
        for group in range(parquet.num_row_groups):
            piece.append(
                read_group(parquet, file, size, group, pa.schema(map(EVENTS_SCHEMA.field, columns)))
            )
            if sum(map(len, piece)) >= _PIECE_ROWS or group + 1 == parquet.num_row_groups:
                yield from filter(len, [pa.concat_tables(piece)])
                piece = []
