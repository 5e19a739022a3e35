"""Joins Parquet files of one schema without decoding their pages, which pyarrow cannot do.

Only the footers change: each row group is told where its pages now lie. They are in Thrift's
compact protocol, and the numbers of their fields are those of parquet.thrift.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tevent._store.files.seals import ENDING, MAGIC

_I16, _I64, _BINARY, _LIST, _STRUCT = 4, 6, 8, 9, 12
_FIXED_BYTES = {1: 0, 2: 0, 3: 1, 7: 8}  # true, false, a byte and a double
_PIECE_BYTES = 1 << 20  # the sink copies each piece, and memory of this size is reused

# The fields that change, by the way that leads to them.
_ROWS, _GROUPS, _POSITION, _ORDINAL = "rows", "groups", "position", "ordinal"
_COLUMN = {2: _POSITION, 3: {9: _POSITION, 10: _POSITION, 11: _POSITION}}
_GROUP = {1: _COLUMN, 5: _POSITION, 7: _ORDINAL}
_Found = list[tuple[str, int, int]]


def _varint(number: int) -> bytes:
    return (
        bytes([number & 0x7F | 0x80]) + _varint(number >> 7) if number > 0x7F else bytes([number])
    )


def _number(data: bytes, at: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    value = shift = 0
    while data[at] > 0x7F:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def _list_header(data: bytes, at: int) -> tuple[int, int]:
    """A list's length, and where its items begin."""
    return (data[at] >> 4, at + 1) if data[at] < 0xF0 else _number(data, at + 1)


def _walk(data: bytes, at: int, kind: int, wanted: Any, found: _Found) -> int:
    """Returns where a value ends. `found` gets the name, start and end of each wanted part."""
    start = at
    if kind == _STRUCT:
        field = 0
        while header := data[at]:
            if header < 16:
                raise ValueError("a footer's fields are out of order")
            field, inner, at = field + (header >> 4), header & 15, at + 1
            if _I16 <= inner <= _I64 and not (wanted and field in wanted):  # most are these
                while data[at] > 0x7F:
                    at += 1
                at += 1
            else:
                at = _walk(data, at, inner, wanted and wanted.get(field), found)
        return at + 1
    if kind == _LIST:
        length, at = _list_header(data, at)
        for _ in range(length):
            at = _walk(data, at, data[start] & 15, wanted if type(wanted) is dict else None, found)
    elif kind == _BINARY:
        at = sum(_number(data, at))
    else:
        at = at + _FIXED_BYTES[kind] if kind in _FIXED_BYTES else _number(data, at)[1]
    if type(wanted) is str:
        found.append((wanted, start, at))
    return at


def _footer(file: memoryview) -> tuple[bytes, int]:
    """The footer, and where it begins."""
    start = len(file) - ENDING.size - ENDING.unpack(file[-ENDING.size :])[0]
    return bytes(file[start : -ENDING.size]), start


def _edited(
    data: bytes, at: int, wanted: Any, new: Callable[[str, int], bytes]
) -> tuple[bytes, int]:
    """A struct whose wanted fields are replaced by `new(name, start)`, and where it ends."""
    found: _Found = []
    pieces: list[bytes] = []
    end = _walk(data, at, _STRUCT, wanted, found)
    for name, start, stop in found:
        pieces += data[at:start], new(name, start)
        at = stop
    return b"".join([*pieces, data[at:end]]), end


def _add_groups(footer: bytes, shift: int, groups: list[bytes]) -> int:
    """Adds a file's row groups, whose pages move on by `shift` bytes. Returns its row count."""

    def moved(name: str, start: int) -> bytes:
        if name == _ORDINAL:
            return _varint(2 * len(groups))  # numbers are stored doubled, to make room for a sign
        old = _number(footer, start)[0]
        return _varint(old and old + 2 * shift)  # 0 stands for no position

    # A footer begins with its version, its schema, its row count and its row groups.
    at = _walk(footer, _number(footer, 1)[1] + 1, _LIST, None, [])
    rows, at = _number(footer, at + 1)
    count, at = _list_header(footer, at + 1)
    for _ in range(count):
        group, at = _edited(footer, at, _GROUP, moved)
        groups.append(group)
    return rows // 2


def join(files: Iterable[Any], empty: Any, write: Callable[[bytes | memoryview], object]) -> None:
    """Writes one file with the row groups of all `files`, which are buffers that pyarrow wrote.

    `empty` is a file without rows, which gives the schema and the footer's keys.
    """
    write(MAGIC)
    groups: list[bytes] = []
    rows = shift = 0
    for file in (memoryview(buffer) for buffer in files):
        footer, end = _footer(file)
        rows += _add_groups(footer, shift, groups)
        for start in range(len(MAGIC), end, _PIECE_BYTES):
            write(file[start : min(start + _PIECE_BYTES, end)])
        shift += end - len(MAGIC)

    listed = b"".join([bytes([0xF0 | _STRUCT]), _varint(len(groups)), *groups])
    values = {_ROWS: _varint(2 * rows), _GROUPS: listed}
    template, _ = _footer(memoryview(empty))
    footer, _ = _edited(template, 0, {3: _ROWS, 4: _GROUPS}, lambda name, start: values[name])
    write(footer + ENDING.pack(len(footer), MAGIC))
