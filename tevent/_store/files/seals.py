"""A checksum for Parquet footers, which have none of their own.

A damaged footer can hide rows from a query, or make pyarrow abort the process. The seal is an
ordinary key of the footer. It is written blank, and filled in before the footer leaves memory.
"""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections import deque
from collections.abc import Callable

import pyarrow as pa
import pyarrow.parquet as pq

MAGIC = b"PAR1"
SEAL_KEY, BLANK_SEAL = b"tevent.seal", b"0" * 32
WHOLLY_SEALED_BYTES = 1 << 20  # up to this size, the seal covers the whole file
ENDING = struct.Struct("<I4s")  # Parquet's own: the footer's length, and MAGIC

_BEFORE_SEAL = SEAL_KEY + b"\x18\x20"  # in Thrift, "the next field is 32 bytes of text"
_SEAL = re.compile(rb"([0-9a-f]{8})([0-9a-f]{8})([0-9a-f]{16})")  # checksum, covered, file size
_FORMAT_1_SEAL = struct.Struct("<II4s")  # checksum, covered and "TCRC", just before the ending
_FIRST_READ_BYTES = 1 << 16
_HELD_BYTES = 4 << 20  # several times the footer of the largest file
_WRITE_BYTES = 1 << 20  # each write takes the GIL


def _checksum(tail: bytes | bytearray, covered: int, seal_from_end: int) -> int:
    """The CRC-32 of the last `covered` bytes, without the seal itself."""
    view = memoryview(tail)
    before, after = view[-covered:-seal_from_end], view[len(BLANK_SEAL) - seal_from_end :]
    return zlib.crc32(after, zlib.crc32(before))


def seal(tail: bytearray, file_bytes: int) -> None:
    """Fills in the blank seal. `tail` is the end of a file, with at least its footer."""
    at = tail.rindex(_BEFORE_SEAL + BLANK_SEAL) + len(_BEFORE_SEAL)
    covered = ENDING.unpack(tail[-ENDING.size :])[0] + ENDING.size
    if len(tail) == file_bytes <= WHOLLY_SEALED_BYTES:
        covered = file_bytes
    if covered <= len(tail):
        checksum = _checksum(tail, covered, len(tail) - at)
        tail[at : at + len(BLANK_SEAL)] = b"%08x%08x%016x" % (checksum, covered, file_bytes)


class _TailHolder(io.RawIOBase):
    """A stream that passes on what is written to it, but holds back the last few MiB."""

    def __init__(self, pass_on: Callable[[bytes], object]) -> None:
        self._pass_on = pass_on
        self.held: deque[bytes] = deque()
        self.size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.held.append(bytes(data))
        self.size += len(data)
        while sum(map(len, self.held)) - len(self.held[0]) >= _HELD_BYTES:
            self._pass_on(self.held.popleft())
        return len(data)


def write_sealed(
    write_parquet: Callable[[pa.NativeFile], None], write: Callable[[bytes], object]
) -> None:
    """Writes a Parquet file with its seal filled in. `write` gets the bytes strictly in order,
    since some mounts cannot seek."""
    holder = _TailHolder(write)
    with pa.output_stream(pa.PythonFile(holder, "w"), buffer_size=_WRITE_BYTES) as sink:
        write_parquet(sink)
    tail = bytearray().join(holder.held)
    seal(tail, holder.size)
    write(bytes(tail))


def open_sealed(source: pa.NativeFile, **options: bool) -> pq.ParquetFile:
    """Opens a Parquet file. Its seal, if it has one, is checked before the footer is parsed."""
    size = source.size()
    tail = source.read_at(min(size, _FIRST_READ_BYTES), max(0, size - _FIRST_READ_BYTES))
    after = _FORMAT_1_SEAL.size + ENDING.size
    if len(tail) < after:
        raise ValueError(f"it has only {size} bytes")
    footer_bytes = ENDING.unpack(tail[-ENDING.size :])[0] + ENDING.size
    checksum, covered, tag = _FORMAT_1_SEAL.unpack_from(tail, len(tail) - after)
    at = tail.rfind(_BEFORE_SEAL) + len(_BEFORE_SEAL)
    if is_format_1 := tag == b"TCRC":
        covered += after
    elif (found := _SEAL.match(tail, at)) and int(found[3], 16) == size:
        checksum, covered = int(found[1], 16), int(found[2], 16)
    else:  # no seal, or another tool has rewritten the file and kept the key
        return pq.ParquetFile(source, **options)

    if not footer_bytes <= covered <= size:
        raise ValueError("its footer claims more bytes than it can have")
    seal_from_end = len(tail) - at
    if covered > len(tail):
        tail = source.read_at(covered, size - covered)
    if checksum != (
        zlib.crc32(memoryview(tail)[-covered:-after])
        if is_format_1
        else _checksum(tail, covered, seal_from_end)
    ):
        raise ValueError("it does not match its checksum")
    if isinstance(source, pa.BufferReader) and not is_format_1:  # it costs nothing to read again
        return pq.ParquetFile(source, **options)
    metadata = pq.read_metadata(pa.BufferReader(MAGIC + tail[-footer_bytes:]))
    return pq.ParquetFile(source, metadata=metadata, **options)
