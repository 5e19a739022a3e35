"""Decodes smdebug's event files: TFRecords, each with a protocol buffer that holds one tensor."""

from __future__ import annotations

import math
import operator
import struct
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent.config._modes import ModeKeys

# A record is a length, that length's checksum, the payload and a footer. smdebug's footer is always
# the same, so finding it in its place proves the length right, and no checksum is needed.
_HEADER = struct.Struct("<Q4x")
_FOOTER = bytes.fromhex("b3c02d06")

# Field numbers, by message.
_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5  # Event
_VALUE = 1  # Summary
_TAG, _TENSOR, _METADATA = 1, 8, 9  # Summary.Value
_PLUGIN_DATA = 1  # SummaryMetadata
_PLUGIN_NAME, _PLUGIN_CONTENT = 1, 2  # SummaryMetadata.PluginData
_DTYPE, _SHAPE, _CONTENT, _STRINGS = 1, 2, 4, 8  # TensorProto
_DIM = 2  # TensorShapeProto
_SIZE = 1  # TensorShapeProto.Dim

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type

_NO_DTYPE = 0  # which smdebug gives to strings
_DTYPES = {
    1: "<f4",
    2: "<f8",
    19: "<f2",
    8: "<c8",
    18: "<c16",
    10: "?",
    6: "i1",
    5: "<i2",
    3: "<i4",
    9: "<i8",
    4: "u1",
    17: "<u2",
    22: "<u4",
    23: "<u8",
    11: "i1",
    12: "u1",
    15: "<i2",  # TensorFlow's quantised integers
}
_LAST_SECOND = 253_402_300_799  # of the year 9999


@dataclass(frozen=True)
class Event:
    name: str
    step: int
    mode: str
    mode_step: int
    seconds: float | None
    value: NDArray[Any]
    """An array of strings has the dtype object."""


class _Message:
    """A protocol buffer's fields, by number. A varint is read as an int, and all else as bytes."""

    def __init__(self, data: memoryview) -> None:
        self._fields: dict[int, list[Any]] = defaultdict(list)
        at = 0
        while at < len(data):
            key, at = _varint(data, at)
            if key & 7 == _VARINT:
                number, at = _varint(data, at)
                self._fields[key >> 3].append(number)
                continue
            size, at = _varint(data, at) if key & 7 == _DELIMITED else (_FIXED_BYTES[key & 7], at)
            if at + size > len(data):
                raise ValueError("a field runs past its message")
            self._fields[key >> 3].append(data[at : at + size])
            at += size

    def number(self, field: int) -> int:
        return operator.index(self._fields[field][-1]) if self._fields[field] else 0

    def content(self, field: int) -> memoryview:
        return memoryview(self._fields[field][-1] if self._fields[field] else b"")

    def texts(self, field: int) -> list[str]:
        return [str(value, "utf-8") for value in self._fields[field]]

    def text(self, field: int) -> str:
        return str(self.content(field), "utf-8")

    def messages(self, field: int) -> list[_Message]:
        return [_Message(value) for value in self._fields[field]]

    def message(self, field: int) -> _Message:
        return _Message(self.content(field))


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        number, at = number | (byte & 0x7F) << shift, at + 1
        if byte < 0x80:
            return number, at
    raise ValueError("a number has no end")


def record_at(content: memoryview, start: int) -> tuple[memoryview, int]:
    """Returns a record's payload, and where the next record starts. Raises only `ValueError`."""
    first = start + _HEADER.size
    length = _HEADER.unpack_from(content, start)[0] if first <= len(content) else 0
    end = first + length + len(_FOOTER)
    if end > len(content):
        raise ValueError("the file ends inside it")
    if content[first + length : end] != _FOOTER:
        raise ValueError("its length does not match where it ends")
    return content[first : first + length], end


def decode_event(payload: memoryview) -> Event | None:
    """None for a record without a summary, such as a graph. Raises only `ValueError`."""
    try:
        event = _Message(payload)
        if not event.content(_SUMMARY):
            return None
        [value] = event.message(_SUMMARY).messages(_VALUE)
        plugins = value.message(_METADATA).messages(_PLUGIN_DATA)
        position = {plugin.text(_PLUGIN_NAME): plugin.text(_PLUGIN_CONTENT) for plugin in plugins}
        [seconds] = struct.unpack("<d", event.content(_WALL_TIME) or bytes(8))
        step = event.number(_STEP)
        return Event(
            value.text(_TAG),
            step,
            ModeKeys(int(position.get("mode", ModeKeys.GLOBAL.value))).name,
            int(position.get("mode_step", step)),
            seconds if 0 < seconds < _LAST_SECOND else None,
            _array(value.message(_TENSOR)),
        )
    except (LookupError, TypeError, OverflowError, struct.error) as error:
        raise ValueError(f"it is no protocol buffer of a tensor ({error!r})") from None


def _array(tensor: _Message) -> NDArray[Any]:
    shape = [dim.number(_SIZE) for dim in tensor.message(_SHAPE).messages(_DIM)]
    code = tensor.number(_DTYPE)
    if code == _NO_DTYPE:
        flat = np.array(tensor.texts(_STRINGS), object)
    elif code in _DTYPES:
        flat = np.require(np.frombuffer(tensor.content(_CONTENT), _DTYPES[code]), None, "A")
    else:
        raise ValueError(f"its dtype, number {code}, is none that smdebug writes")
    if flat.size != math.prod(shape):
        raise ValueError(f"it has {flat.size} elements and the shape {shape}")
    return flat.reshape(shape)
