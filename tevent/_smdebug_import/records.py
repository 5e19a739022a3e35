"""The TFRecord framing of an event file: a length, its checksum, the payload, and a footer."""

from __future__ import annotations

import functools
import struct

_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC32C_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as TFRecord has it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC32C_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(4096)
def _checksum_of_length(length: int) -> int:
    return _checksum(length.to_bytes(8, "little"))


# smdebug writes this in place of each payload's checksum, and reads nothing else.
_FOOTER = _checksum(b"0x12345678")


def record_at(content: memoryview, start: int) -> tuple[memoryview, int]:
    """The payload, and where the next record starts. Raises `ValueError` or `EOFError`."""
    first = start + _HEADER.size
    if first > len(content):
        raise EOFError("the file ends inside it")
    length, checksum = _HEADER.unpack_from(content, start)
    if checksum != _checksum_of_length(length):
        raise ValueError("its length does not match its checksum")
    end = first + length + _FOOTER_BYTES
    if end > len(content):
        raise EOFError("the file ends inside it")
    if int.from_bytes(content[first + length : end], "little") != _FOOTER:
        raise ValueError("it does not end as a record does")
    return content[first : first + length], end
