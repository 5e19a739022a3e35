"""Lays out an uncompressed file of tensors/ around its chunks, which are not copied.

pyarrow would copy each chunk twice on its way to the file. The structures are those of
parquet.thrift, in Thrift's compact protocol, and the numbers before their fields are its ids.
"""

from __future__ import annotations

import functools
import itertools
import json
import struct
from collections.abc import Sequence

from tevent._core.staging import Segment
from tevent._store.files.seals import BLANK_SEAL, ENDING, MAGIC, SEAL_KEY, seal

CHUNK_RANGES_KEY = b"tevent.chunks"

_Value = tuple[int, bytes]  # a compact type, and the encoded value
_I32, _I64, _BINARY, _LIST, _STRUCT = 5, 6, 8, 9, 12
_INT64, _BYTE_ARRAY = 2, 6
_PLAIN = _REQUIRED = _UTF8 = _UNCOMPRESSED = _DATA_PAGE = 0
_RLE = 3
_COLUMNS = {b"blob": _BYTE_ARRAY, b"dtype": _BYTE_ARRAY, b"offset": _INT64, b"data": _BYTE_ARRAY}


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _i32(number: int) -> _Value:
    return _I32, _varint(2 * number)  # zigzag, for a number that is not negative


def _i64(number: int) -> _Value:
    return _I64, _varint(2 * number)


def _binary(data: bytes) -> _Value:
    return _BINARY, _varint(len(data)) + data


def _list(items: Sequence[_Value]) -> _Value:
    count, kind = len(items), items[0][0]
    header = bytes([count << 4 | kind]) if count < 15 else bytes([0xF0 | kind]) + _varint(count)
    return _LIST, header + b"".join(encoded for _, encoded in items)


def _struct(fields: dict[int, _Value]) -> _Value:
    encoded, last = b"", 0
    for number, (kind, value) in fields.items():
        encoded += bytes([number - last << 4 | kind]) + value
        last = number
    return _STRUCT, encoded + b"\0"


@functools.lru_cache(1024)
def _page_header(size: int, values: int) -> bytes:
    data_page = _struct({1: _i32(values), 2: _i32(_PLAIN), 3: _i32(_RLE), 4: _i32(_RLE)})
    return _struct({1: _i32(_DATA_PAGE), 2: _i32(size), 3: _i32(size), 5: data_page})[1]


def _page(content: bytes, values: int) -> bytes:
    return _page_header(len(content), values) + content


def _texts(texts: list[str]) -> bytes:
    return b"".join([len(text).to_bytes(4, "little") + text for text in map(str.encode, texts)])


def _schema() -> _Value:
    elements = [_struct({4: _binary(b"schema"), 5: _i32(len(_COLUMNS))})]
    for name, kind in _COLUMNS.items():
        is_text = {6: _i32(_UTF8)} if name in (b"blob", b"dtype") else {}
        elements.append(_struct({1: _i32(kind), 3: _i32(_REQUIRED), 4: _binary(name), **is_text}))
    return _list(elements)


def _row_group(rows: int, bounds: list[int]) -> _Value:
    """`bounds` are the positions in the file at which each column begins and the last ends."""
    columns = []
    for (name, kind), (start, end) in zip(
        _COLUMNS.items(), itertools.pairwise(bounds), strict=True
    ):
        description = {
            1: _i32(kind),
            2: _list([_i32(_PLAIN)]),
            3: _list([_binary(name)]),
            4: _i32(_UNCOMPRESSED),
            5: _i64(rows),
            6: _i64(end - start),
            7: _i64(end - start),
            9: _i64(start),
        }
        columns.append(_struct({2: _i64(start), 3: _struct(description)}))
    return _struct({1: _list(columns), 2: _i64(bounds[-1] - bounds[0]), 3: _i64(rows)})


def lay_out(segment: Segment) -> list[bytes | memoryview]:
    """The segment's file, as pieces that stay valid for as long as its memory does."""
    memory, count = memoryview(segment.memory), len(segment.blobs)
    pieces: list[bytes | memoryview] = [MAGIC]
    position, groups, ranges = len(MAGIC), [], []
    for first, end in itertools.pairwise([*segment.group_starts, count]):
        rows = end - first
        pages = [
            _page(_texts(segment.blobs[first:end]), rows),
            _page(_texts(segment.dtypes[first:end]), rows),
            _page(struct.pack(f"<{rows}q", *segment.offsets[first:end]), rows),
        ]
        pieces += pages
        bounds = list(itertools.accumulate(map(len, pages), initial=position))
        position, group_ranges = bounds[-1], []
        for start, stop in itertools.pairwise(segment.bounds[first : end + 1]):
            size = stop - start
            prefix = _page_header(4 + size, 1) + size.to_bytes(4, "little")
            pieces += prefix, memory[start:stop]
            group_ranges.append((position + len(prefix), size))
            position += len(prefix) + size
        groups.append(_row_group(rows, [*bounds, position]))
        ranges.append(group_ranges)

    index = json.dumps(ranges, separators=(",", ":")).encode()
    keys = {CHUNK_RANGES_KEY: index, SEAL_KEY: BLANK_SEAL}
    _, footer = _struct(
        {
            1: _i32(1),
            2: _schema(),
            3: _i64(count),
            4: _list(groups),
            5: _list([_struct({1: _binary(key), 2: _binary(text)}) for key, text in keys.items()]),
            6: _binary(b"tevent version 2"),
        }
    )
    tail = bytearray(footer + ENDING.pack(len(footer), MAGIC))
    seal(tail, position + len(tail))
    return [*pieces, bytes(tail)]
