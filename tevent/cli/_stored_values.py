"""Reads all the values of a step for `tevent export`, in bounded memory."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent._store.read.values import VALUE_COLUMNS, WHOLE_BYTES, numpy_dtype, read_in_pieces
from tevent.exceptions import DamagedRunError
from tevent.trials import _shards
from tevent.trials._rows import NONFINITE_COUNTS
from tevent.trials._run import Run, Subset
from tevent.trials._series import pools_across_steps

Parts = list[dict[str, Any]]
"""The one row of a tensor, or the shards that cover it. It is empty if some shards are missing."""

_COLUMNS = (
    *(*VALUE_COLUMNS, *NONFINITE_COUNTS, "shard", "worker", "writer", "seq"),
    *("kind", "layer", "layer_type", "train_step"),
)
_READ_BYTES = 16 << 20  # of the rows that are read at once
_ROW_BYTES, _INLINE_BYTES, _LARGEST_ITEM = 512, 4096, 16
_COPY_BYTES = 1 << 20


def sizes_by_name(run: Run, subset: Subset, steps: list[int]) -> dict[str, float]:
    """The names that were saved at these steps, in order, and about the memory of their rows."""
    sizes: Counter[str] = Counter()
    for rows in subset.scan(run, ["step", "name", "numel", "dtype"], (steps[0], steps[-1])):
        rows = rows.take(np.isin(rows["step"], steps))
        inline = np.minimum(rows["numel"].clip(0), _INLINE_BYTES // _LARGEST_ITEM) * _LARGEST_ITEM
        inline[rows.map("dtype", "string".__eq__)] = _INLINE_BYTES
        totals = np.bincount(rows["name"], _ROW_BYTES + inline).tolist()
        sizes.update({name: n for name, n in zip(rows.source.names, totals, strict=False) if n})
    return dict(sorted(sizes.items()))


def batches_by_name(
    run: Run, subset: Subset, steps: list[int], sizes: dict[str, float]
) -> Iterator[tuple[str, list[Parts]]]:
    """Yields each name with the batches that its statistics cover. The last is its value."""
    reads = (total // _READ_BYTES for total in itertools.accumulate(sizes.values()))
    for _, same_read in itertools.groupby(zip(sizes, reads, strict=True), operator.itemgetter(1)):
        names = [name for name, _ in same_read]
        rows = _answering(run, dataclasses.replace(subset, names=names), steps)
        for name, own in itertools.groupby(rows, operator.itemgetter("name")):
            by_step = [list(at) for _, at in itertools.groupby(own, operator.itemgetter("step"))]
            pools = pools_across_steps(name, by_step[-1][-1]["kind"])
            yield name, [parts for at in by_step[0 if pools else -1 :] for parts in _batches(at)]


def _answering(run: Run, subset: Subset, steps: list[int]) -> list[dict[str, Any]]:
    """The rows that `Tensor` answers with, by name, step and batch: those of the first worker in
    alphabetical order, or all shards. Only shards that are to be joined keep their `shard`."""
    rows = subset.read(run, _COLUMNS, (steps[0], steps[-1]))
    rows = rows.take(np.isin(rows["step"], steps))
    attempts = rows.map("writer", {id: at for at, id in enumerate(run.writers)}.get, int)
    rows = rows.sorted(-rows.ranks("worker"), attempts, rows["seq"]).unreplaced()
    group, last = rows.groups("step", "name")
    joins = (rows["part"][last][group] > 0) & (subset.worker is None)
    rows = rows.replacing({"joins": joins})
    rows = rows.take(joins | (rows["writer"] == rows["writer"][last][group]))
    rows = rows.sorted(rows.ranks("name"), rows["step"], -rows["turn"], rows.ranks("worker"))
    return [
        {**row, "turn": turn, "shard": row["shard"] if is_joined else None}
        for row, (turn, is_joined) in zip(
            rows.arrow().to_pylist(), rows.tuples("turn", "joins"), strict=True
        )
    ]


def _batches(rows: list[dict[str, Any]]) -> Iterator[Parts]:
    for _, turn in itertools.groupby(rows, operator.itemgetter("turn")):
        parts = list(turn)
        yield _shards.covering(parts) if any(row["shard"] for row in parts) else parts[:1]


def in_pieces(run: Run, parts: Parts, scratch: str) -> tuple[Sequence[int], Iterator[NDArray[Any]]]:
    """A tensor's shape, and its elements in order as one or more flat arrays, each valid until the
    next is taken. Large shards are put together in a file in the folder `scratch`."""
    first = parts[0]
    shape = first["shard"]["global_shape"] if first["shard"] else first["shape"]
    is_text = first["dtype"] == "string"
    if is_text or math.prod(shape) * numpy_dtype(first["dtype"]).itemsize <= WHOLE_BYTES:
        value = _shards.assembled(parts, run.value) if first["shard"] else run.value(first)
        return shape, iter([value.reshape(-1)])
    if not first["shard"]:
        return shape, read_in_pieces(run.reader.folder, first)
    return shape, _joined_on_disk(run, parts, tuple(shape), scratch)


def _joined_on_disk(
    run: Run, parts: Parts, shape: tuple[int, ...], scratch: str
) -> Iterator[NDArray[Any]]:
    dtype = numpy_dtype(parts[0]["dtype"])
    with tempfile.TemporaryFile(dir=scratch) as file:
        # A full disk raises here, where a write to the mapping would kill the process.
        for left in range(math.prod(shape) * dtype.itemsize, 0, -_COPY_BYTES):
            file.write(bytes(min(left, _COPY_BYTES)))
        file.flush()
        for part in parts:
            ranges = zip(part["shard"]["offsets"], part["shape"], strict=True)
            where, done = tuple(slice(at, at + length) for at, length in ranges), 0
            for piece in read_in_pieces(run.reader.folder, part):
                # A mapping for each piece, since the pages that one has touched stay in memory.
                box = np.memmap(file, dtype, "r+", shape=shape)[where]
                if list(box.shape) != part["shape"]:
                    outside = f"lies outside its shape {list(shape)}"
                    raise DamagedRunError(f"a shard of {part['name']!r} {outside}")
                box.flat[done : done + len(piece)] = piece
                done += len(piece)
        file.seek(0)
        while chunk := file.read(_COPY_BYTES):
            yield np.frombuffer(chunk, dtype)
