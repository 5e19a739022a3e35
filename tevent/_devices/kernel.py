"""The fused kernel's source, and the layout of its launches."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import NamedTuple

from tevent._core.view import itemsize_of
from tevent._devices.device import PART_FIELDS

NAME = b"summarize"
THREADS = 256
MOST_TENSORS = 160
PART_BYTES = 8 * PART_FIELDS

BLOCK_BYTES = 256 << 10
"""A tensor's blocks follow from its size alone, so every device adds in the same order."""
MOST_BLOCKS_OF_A_TENSOR = 4096
MOST_BLOCKS = 16384

COUNTER_BYTES = 4 * MOST_TENSORS
WORKSPACE_BYTES = COUNTER_BYTES + MOST_BLOCKS * PART_BYTES
"""The scratch memory of one stream. It starts with the counters, which must be zeroed once."""

DTYPES = (
    *("float32", "float64", "float16", "bfloat16"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "bool",
)
_FORMATS = {dtype: (encoding, itemsize_of(dtype)) for encoding, dtype in enumerate(DTYPES)}
_HEADER, _TENSOR = struct.Struct("4Q"), struct.Struct("2Q2I")
LAUNCH_BYTES = _HEADER.size + MOST_TENSORS * _TENSOR.size


class Operand(NamedTuple):
    """A tensor for the kernel. Its memory is dense, and aligned to its elements."""

    address: int
    numel: int
    dtype: str


def source() -> bytes:
    return (resources.files("tevent._core") / "cuda" / "summary.cu").read_bytes()


def launches(
    operands: Sequence[Operand], results: int, workspace: int
) -> Iterator[tuple[int, bytes]]:
    """The blocks and the parameter of each launch. Operand i's part is the i-th from `results`."""
    done = 0
    while done < len(operands):
        packed, end = [], 0
        for address, numel, dtype in operands[done : done + MOST_TENSORS]:
            encoding, itemsize = _FORMATS[dtype]
            blocks = min(-(-numel * itemsize // BLOCK_BYTES), MOST_BLOCKS_OF_A_TENSOR) or 1
            if end + blocks > MOST_BLOCKS:
                break
            end += blocks
            packed.append(_TENSOR.pack(address, numel, end, encoding))
        header = _HEADER.pack(
            results + done * PART_BYTES, workspace + COUNTER_BYTES, workspace, len(packed)
        )
        yield end, b"".join([header, *packed]).ljust(LAUNCH_BYTES, b"\0")
        done += len(packed)
