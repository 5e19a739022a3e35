"""What an event file holds, as far as a compaction needs to know."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent._retention.selection import is_exempt
from tevent.trials._fold import NEVER
from tevent.trials._rows import Integers, Rows

COLUMNS = ("name", "kind", "step", "numel", "shard", "data", "blob_parts")


def have_values(table: pa.Table) -> np.ndarray:
    return np.asarray(pc.or_(table["data"].is_valid(), table["blob_parts"].is_valid()))


def tensor_files(table: pa.Table) -> dict[str, int]:
    """The files of tensors/ that the rows point at, each with the last step that does."""
    if table["blob_parts"].null_count == len(table):
        return {}
    parts = table["blob_parts"].combine_chunks()
    files = pc.struct_field(pc.list_flatten(parts), "file").dictionary_encode()
    last = np.full(len(files.dictionary), -1)
    np.maximum.at(last, files.indices, np.asarray(table["step"])[pc.list_parent_indices(parts)])
    return dict(zip(files.dictionary.to_pylist(), last.tolist(), strict=True))


def last_steps(parts: Iterable[Integers], count: int) -> Integers:
    return np.unique(np.concatenate([np.empty(0, np.int64), *parts]))[-count:]


@dataclass
class Contents:
    """Of one file. Its size does not grow with the file's rows."""

    most_steps: int
    rows: int = 0
    first_step: int = NEVER
    last_step: int = -1
    inline_bytes: int = 0
    tensor_files: dict[str, int] = field(default_factory=dict)
    value_steps: dict[str, Integers] = field(default_factory=dict)
    """For each name whose values may be removed, the last `most_steps` steps that have them."""
    first_value_steps: dict[str, int] = field(default_factory=dict)

    def add(self, rows: Rows, table: pa.Table) -> None:
        """Takes a piece of the file, in both forms."""
        if not len(rows):
            return
        self.rows += len(rows)
        self.first_step = min(self.first_step, int(rows["step"].min()))
        self.last_step = max(self.last_step, int(rows["step"].max()))
        self.inline_bytes += pc.sum(pc.binary_length(table["data"])).as_py() or 0
        for path, step in tensor_files(table).items():
            self.tensor_files[path] = max(step, self.tensor_files.get(path, step))
        valued = rows.take(have_values(table) & ~is_exempt(rows))
        valued = valued.sorted(valued["name"], valued["step"])
        starts = np.flatnonzero(np.diff(valued["name"], prepend=-1))
        for at, steps in zip(starts.tolist(), np.split(valued["step"], starts[1:]), strict=False):
            name = valued.text("name", at)
            known = self.value_steps.get(name, steps[:0])
            self.value_steps[name] = last_steps([known, steps], self.most_steps)
            self.first_value_steps[name] = min(
                self.first_value_steps.get(name, NEVER), int(steps[0])
            )
