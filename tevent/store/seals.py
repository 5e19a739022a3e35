"""A checksum for Parquet footers, which have none of their own.

A damaged footer can hide rows from a query, or make pyarrow abort the process. The seal follows the
footer's Thrift and counts in its length, like the signature of a plaintext footer in Parquet's
encryption scheme, so other readers pass over it.
"""

from __future__ import annotations

import os
import struct
import zlib

import pyarrow as pa
import pyarrow.parquet as pq

MAGIC = b"PAR1"
WHOLLY_SEALED_BYTES = 1 << 20  # up to this size the seal covers page headers too, and all else
_TAG = b"TCRC"
_ENDING = struct.Struct("<I4s")  # Parquet's own: the footer's length, and MAGIC
_SEAL = struct.Struct("<II4s")  # the CRC-32 of some bytes just before it, their number, and _TAG
_FIRST_READ_BYTES = 1 << 16


def sealed_ending(covered: bytes | memoryview, footer_bytes: int) -> bytes:
    """What follows `covered`, which ends with a footer of that length."""
    seal = _SEAL.pack(zlib.crc32(covered), len(covered), _TAG)
    return seal + _ENDING.pack(footer_bytes + _SEAL.size, MAGIC)


def _new_ending(parquet: pa.NativeFile) -> tuple[int, bytes]:
    """Where the file's ending begins, and what is to replace it."""
    end = parquet.size() - _ENDING.size
    footer_bytes, _ = _ENDING.unpack(parquet.read_at(_ENDING.size, end))
    covered = end if end <= WHOLLY_SEALED_BYTES else footer_bytes
    return end, sealed_ending(parquet.read_at(covered, end - covered), footer_bytes)


def sealed(parquet: pa.Buffer) -> bytes:
    end, ending = _new_ending(pa.BufferReader(parquet))
    return b"".join([parquet[:end], ending])


def seal_file(path: str) -> None:
    with pa.OSFile(os.fsencode(path)) as parquet:
        end, ending = _new_ending(parquet)
    with open(path, "r+b") as file:
        file.seek(end)
        file.write(ending)


def open_sealed(source: pa.NativeFile, **options: bool) -> pq.ParquetFile:
    """Checks the seal, if the file has one, before the footer is parsed."""
    size = source.size()
    tail = source.read_at(min(size, _FIRST_READ_BYTES), max(0, size - _FIRST_READ_BYTES))
    after = _SEAL.size + _ENDING.size
    if len(tail) < after:
        raise ValueError(f"it has only {size} bytes")
    checksum, covered, tag = _SEAL.unpack_from(tail, len(tail) - after)
    footer_bytes, _ = _ENDING.unpack_from(tail, len(tail) - _ENDING.size)
    if tag != _TAG:
        return pq.ParquetFile(source, **options)
    if not footer_bytes - _SEAL.size <= covered <= size - after:
        raise ValueError("its footer claims more bytes than it can have")
    if covered + after > len(tail):
        tail = source.read_at(covered + after, size - covered - after)
    if zlib.crc32(memoryview(tail)[-covered - after : -after]) != checksum:
        raise ValueError("it does not match its checksum")
    metadata = pq.read_metadata(pa.BufferReader(MAGIC + tail[-footer_bytes - _ENDING.size :]))
    return pq.ParquetFile(source, metadata=metadata, **options)
