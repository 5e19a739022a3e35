"""Which parts of the files of tensors/ some rows point at."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._store.parquet.tensor_files import CHUNK_BYTES, Place
from tevent._store.read.values import numpy_dtype

COLUMNS = ("step", "dtype", "numel", "blob_parts")
_PLACE = ("row_group", "first_row", "rows")
_PART = np.dtype([*((name, np.int32) for name in _PLACE), ("bytes", np.int64), ("step", np.int64)])
Parts = Mapping[str, NDArray[Any]]
"""For each file, its parts in order, each once: its `Place`, about how many `bytes` it has before
any compression, and the last `step` that points at it."""


@functools.cache
def _item_bytes(dtype: str) -> int:
    return CHUNK_BYTES if dtype == "string" else numpy_dtype(dtype).itemsize  # text has no bound


def parts_of(table: pa.Table) -> Parts:
    if not len(table := table.select(COLUMNS).filter(table["blob_parts"].is_valid())):
        return {}
    lists = table["blob_parts"].combine_chunks()
    flat, owners = pc.list_flatten(lists), np.asarray(pc.list_parent_indices(lists))
    parts = np.empty(len(flat), _PART)
    for name in _PLACE:
        parts[name] = pc.struct_field(flat, name)
    sizes = np.asarray(table["numel"]) * [*map(_item_bytes, table["dtype"].to_pylist())]
    chunk_bytes = np.minimum(sizes / np.bincount(owners, parts["rows"]), CHUNK_BYTES)
    parts["bytes"], parts["step"] = (
        chunk_bytes[owners] * parts["rows"],
        np.asarray(table["step"])[owners],
    )
    files = pc.struct_field(flat, "file").dictionary_encode()
    codes = np.asarray(files.indices)
    pieces = np.split(parts[np.argsort(codes)], np.cumsum(np.bincount(codes))[:-1])
    return joined([dict(zip(files.dictionary.to_pylist(), pieces, strict=True))])


def joined(many: Iterable[Parts]) -> Parts:
    pieces = defaultdict(list)
    for path, piece in (item for parts in many for item in parts.items()):
        pieces[path].append(piece)
    found = {}
    for path, own in pieces.items():
        parts = np.concatenate(own)
        parts = parts[np.lexsort([parts[name] for name in ("step", "first_row", "row_group")])]
        is_last = np.diff([parts["row_group"], parts["first_row"]], append=-1).any(axis=0)
        found[path] = parts[is_last]
    return found


def places(parts: NDArray[Any]) -> list[Place]:
    return list(zip(*(parts[name].tolist() for name in _PLACE), strict=True))


def moved(table: pa.Table, moves: Mapping[str, tuple[str, Mapping[Place, Place]]]) -> pa.Table:
    """The rows, pointing at the new file and place of each part whose file is in `moves`."""

    def follow(part: dict[str, Any]) -> dict[str, Any]:
        if part["file"] not in moves:
            return part
        path, new = moves[part["file"]]
        place = new[part["row_group"], part["first_row"], part["rows"]]
        return {"file": path, **dict(zip(_PLACE, place, strict=True))}

    field = table.field("blob_parts")
    column = [own and list(map(follow, own)) for own in table["blob_parts"].to_pylist()]
    return table.set_column(
        table.schema.get_field_index(field.name), field, pa.array(column, field.type)
    )
