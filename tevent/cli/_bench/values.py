"""Tensors that all differ, compress as little as trained weights do, and take no time to make."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent._store.read.values import numpy_dtype

_BLOCK_BYTES = 4 << 20  # more than any codec looks back over
_MOST_LAPS = 1 << 16


class Values:
    """A pool of normally distributed numbers, which is cut into tensors again and again.

    Each lap begins one element later than the last, so no two tensors are equal.
    """

    def __init__(self, dtype: str, pool_bytes: int) -> None:
        self.dtype = numpy_dtype(dtype)
        self._elements = pool_bytes // self.dtype.itemsize
        self._pool = np.empty(self._elements + _MOST_LAPS, self.dtype)
        self._filled = 0
        self._random = np.random.default_rng()
        precision: Any = np.float64 if self.dtype.itemsize == 8 else np.float32
        self._block = self._random.standard_normal(_BLOCK_BYTES // self.dtype.itemsize, precision)
        self._block *= 20 if self.dtype.itemsize == 1 else 0.02  # quantised ones fill their range

    def prepare(self, total_bytes: int) -> None:
        """Fills as much of the pool as tensors of this total size need."""
        needed = min(total_bytes // self.dtype.itemsize + 1, len(self._pool))
        while self._filled < needed:
            # Scaling gives other bytes, and is much quicker than drawing more numbers.
            part = self._pool[self._filled : self._filled + len(self._block)]
            part[:] = self._block[: len(part)] * float(self._random.uniform(0.5, 1))
            self._filled += len(part)

    def tensor(self, number: int, size: int) -> NDArray[Any]:
        """The tensor of this number, among those of `size` bytes."""
        return self._stretch(number, 1, size // self.dtype.itemsize)

    def stretches(self, count: int, size: int) -> Iterator[NDArray[np.uint8]]:
        """The bytes of the first `count` tensors, in as few pieces as they lie in."""
        elements = size // self.dtype.itemsize
        in_lap = self._elements // elements
        for first in range(0, count, in_lap):
            yield self._stretch(first, min(in_lap, count - first), elements).view(np.uint8)

    def _stretch(self, first: int, count: int, elements: int) -> NDArray[Any]:
        lap, place = divmod(first, self._elements // elements)
        start = place * elements + lap % _MOST_LAPS
        return self._pool[start : start + count * elements]
