"""The part of the portable path that is the same in every framework."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevent._devices.device import DeviceTensor, Parts, Reducer, Transfer

PIECE_ELEMENTS = 1 << 22
"""Bounds the temporaries, and keeps counts exact in float32."""

SCALES = {
    "float64": (2.0**600, {2.0**-400: 1.0, 2.0**400: 2.0**-600}),
    "float32": (
        2.0**120,
        {2.0**-90: 2.0**60, 2.0**-30: 1.0, 2.0**30: 2.0**-60, 2.0**90: 2.0**-120},
    ),
}
"""For each working precision, the factors that keep squares in its range: the first for the
smallest magnitudes, and each other from its key on."""


class _Work(NamedTuple):
    sums: list[Any]
    sizes: list[int]
    """The number of elements that each row of the sums covers."""
    rows: list[slice]
    """The rows of the sums that belong to each tensor."""
    began: Any
    mark: Any


class PortableDevice(Reducer):
    """Reduces tensors with a framework's own operations.

    Pieces of one size and dtype are stacked, since each operation costs the host a launch.
    """

    @abc.abstractmethod
    def _flat(self, tensor: DeviceTensor) -> Any:
        """The tensor's elements along one axis, in any order."""

    @abc.abstractmethod
    def _sums(self, pieces: list[Any]) -> Any:
        """A matrix with a row for each piece. Its columns are:

        - the counts of NaN, +Inf, -Inf and zero;
        - the finite elements' minimum, maximum and least magnitude, and their factor in `SCALES`;
        - of those elements times that factor: a centre, the sum of the distances from it, the sum
          of their squares, and the sum of the magnitudes.
        """

    @abc.abstractmethod
    def _mark(self) -> Any:
        """What `_transfer` needs in order to follow all that has been queued."""

    @abc.abstractmethod
    def _transfer(self, sums: list[Any], marks: list[Any]) -> Callable[[], NDArray[Any]]:
        """Queues one copy of the matrices, one below the other."""

    def reduce(self, tensors: Sequence[DeviceTensor]) -> _Work:
        """Queues the reduction of `tensors`, and returns a work for `fetch`."""
        sums, rows, began = [], [slice(0)] * len(tensors), self._mark()
        sizes: list[int] = []
        alike: dict[tuple[int, str], list[int]] = {}
        for index, tensor in enumerate(tensors):
            alike.setdefault((tensor.numel, tensor.dtype), []).append(index)
        for (numel, _), indices in alike.items():
            height = max(1, PIECE_ELEMENTS // numel)
            for first in range(0, len(indices), height):
                stacked = indices[first : first + height]
                flats, top = [self._flat(tensors[index]) for index in stacked], len(sizes)
                # Either there is one tensor, or each is one piece.
                for start in range(0, numel, PIECE_ELEMENTS):
                    stop = min(start + PIECE_ELEMENTS, numel)
                    pieces = flats if stop - start == numel else [flats[0][start:stop]]
                    sums.append(self._sums(pieces))
                    sizes += [stop - start] * len(pieces)
                each = (len(sizes) - top) // len(stacked)
                for place, index in enumerate(stacked):
                    rows[index] = slice(top + place * each, top + (place + 1) * each)
        return _Work(sums, sizes, rows, began, self._mark())

    def fetch(self, works: Sequence[_Work]) -> Transfer:
        """Queues one copy of the results of all `works`, and returns the wait for it."""
        wait = self._transfer([m for work in works for m in work.sums], [w.mark for w in works])

        def transfer() -> list[list[Parts]]:
            parts = _as_parts(wait(), [size for work in works for size in work.sizes])
            results = []
            for work in works:
                results.append([parts[rows] for rows in work.rows])
                parts = parts[len(work.sizes) :]
            return results

        return transfer


def _as_parts(sums: NDArray[Any], sizes: list[int]) -> Parts:
    *unchanged, scale, centre, distance, squares, sum_abs = sums.astype(np.float64).T
    count = np.array(sizes) - sum(unchanged[:3])
    with np.errstate(all="ignore"):  # where nothing is finite, the moments are never read
        offset = distance / count
        deviations = np.maximum(squares - distance * offset, 0)
    exponent = 1 - np.frexp(scale)[1]
    return np.stack([*unchanged, count, exponent, centre, offset, deviations, sum_abs], axis=1)
