"""A tensor that is mostly zeros, which the core reads without making it dense."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent.exceptions import SMDebugValueError

_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Sparse:
    """What `Sink.source` returns for a sparse tensor. Its row is that of the dense tensor.

    Think of the dense tensor, in C order, as cut into blocks of one size: rows, or single elements.

    Args:
        shape: The dense tensor's.
        read: Gives the numbers of the blocks that are stored, in rising order and each once, and
            their elements, as an array or a DLPack capsule. Both are on the host.
        on_device: For a tensor on an accelerator, gives a `DeviceTensor` that holds each stored
            element once, in any order, and perhaps some of the zeros. It serves in place of `read`
            where neither the values nor a digest is kept.

    Example:
        >>> import numpy as np
        >>> Sparse((1000, 2), lambda: (np.array([3, 7]), np.ones((2, 2)))).numel
        2000
    """

    shape: tuple[int, ...]
    read: Callable[[], tuple[NDArray[Any], object]]
    on_device: Callable[[], Any] | None = None

    @property
    def numel(self) -> int:
        """The number of elements, with the zeros."""
        return math.prod(self.shape)


def check_blocks(blocks: NDArray[np.int64], stored: int, numel: int) -> None:
    """Raises unless these blocks can hold `stored` of a tensor's `numel` elements."""
    if not stored:
        return
    size, rest = divmod(stored, max(len(blocks), 1))
    if rest or not len(blocks) or not size or numel % size:
        raise SMDebugValueError(f"its {stored} values do not fit its {len(blocks)} sparse indices")
    if blocks[0] < 0 or blocks[-1] >= numel // size or (blocks[1:] <= blocks[:-1]).any():
        raise SMDebugValueError("its sparse indices are out of range, or out of order")


def dense_piece(
    blocks: NDArray[np.int64], content: NDArray[np.uint8], itemsize: int, first: int
) -> NDArray[np.uint8]:
    """The bytes of the dense tensor from the element `first` on. They may run past its end.

    `content` is the bytes of the stored blocks.
    """
    if not content.size:
        return np.zeros(_PIECE_BYTES, np.uint8)
    rows = content.reshape(len(blocks), -1)
    size = rows.shape[1]
    block, within = divmod(first * itemsize, size)
    count = max(_PIECE_BYTES // size, 1)
    start, stop = np.searchsorted(blocks, [block, block + count])
    piece = np.zeros((count, size), np.uint8)
    piece[blocks[start:stop] - block] = rows[start:stop]
    return piece.reshape(-1)[within:]
