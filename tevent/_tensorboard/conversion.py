"""Turns one writer's rows into TensorBoard's events."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

from tevent._core.scan import COUNTS, STATISTICS
from tevent._store.files.folder import RunFolder
from tevent._store.format import CAPTURE
from tevent._store.read.reader import RunReader
from tevent._store.read.values import VALUE_COLUMNS, has_value, read_in_pieces
from tevent._store.records import RUNNING
from tevent._tensorboard import histograms
from tevent._tensorboard.event_files import EventFiles
from tevent._tensorboard.points import Point, Points, Row
from tevent._tensorboard.tags import Roles
from tevent._warnings import warn_safely
from tevent.config._modes import str_to_mode_keys
from tevent.exceptions import DamagedRunError
from tevent.trials._reductions import from_columns, is_imported
from tevent.trials._run import Run

_COLUMNS = (
    *(*VALUE_COLUMNS, *COUNTS, *STATISTICS),
    *("seq", "time", "mode", "train_step", "kind", "histogram", "extra"),
)
_BATCH_ROWS = 1024  # converted between two writes


@dataclass
class Tally:
    """What has been exported so far, and what could not be."""

    scalars: int = 0
    histograms: int = 0
    statistics_only: set[str] = field(default_factory=set)
    """Tensors that lack a histogram because neither their values nor their counts were kept."""
    damaged: set[str] = field(default_factory=set)


class Conversion:
    """Exports one writer's rows. `statistics` are columns to chart as scalars for every tensor, and
    `axis` is the column that gives the events their steps."""

    def __init__(
        self,
        reader: RunReader,
        writer_id: str,
        destination: str,
        statistics: Sequence[str] = (),
        tally: Tally | None = None,
        axis: str = "step",
        roles: Roles | None = None,
    ) -> None:
        self._reader, self._id, self._url = reader, writer_id, destination
        self._statistics, self._tally = statistics, tally or Tally()
        self._roles = roles or Roles(Run(reader))
        self._axis, self._points = axis, Points(self._roles, axis, self._convert)
        self._files: dict[str, EventFiles] = {}
        self._latest: dict[str, tuple[object, HistogramProto]] = {}
        self._first_seq = 0
        self._done = bytearray()
        """A bit for each row from `_first_seq` on that is converted, so that a retry skips it."""

    def catch_up(self, advance: Callable[[int], object] = int, with_open_step: bool = True) -> None:
        """Exports what is new in the reader's snapshot. After a failure, call it again.

        Without `with_open_step`, what may yet get further micro-batches waits for its step to end.
        """
        reader, writer = self._reader, self._reader.roster.writers.get(self._id)
        self._flush()
        if writer is None:
            return
        last_seq = reader.visible[self._id]
        if writer.head.status == reader.status == RUNNING:
            # The collections of later rows may not be stored yet.
            last_seq = min(last_seq, writer.head.last_seq)
        if last_seq >= self._first_seq:
            self._read_until(last_seq, advance)
        self._points.finish(math.inf if with_open_step else writer.head.last_ended_step)
        self._flush()

    def _read_until(self, last_seq: int, advance: Callable[[int], object]) -> None:
        reader = self._reader
        self._roles.update()
        self._done += bytes((last_seq - self._first_seq) // 8 + 1 - len(self._done))
        for piece in reader.scan(_COLUMNS, after={**reader.visible, self._id: self._first_seq - 1}):
            seqs = piece["seq"].to_numpy()
            order = np.argsort(seqs)
            order = order[seqs[order] <= last_seq]
            piece = piece.drop_columns("time").append_column("time", piece["time"].cast(pa.int64()))
            for batch in piece.take(order).to_batches(_BATCH_ROWS):
                for row in batch.to_pylist():
                    byte, bit = divmod(row["seq"] - self._first_seq, 8)
                    if not self._done[byte] >> bit & 1:
                        if row["kind"] != CAPTURE and row["dtype"] != "string" and row["numel"]:
                            self._points.add(row)
                        self._done[byte] |= 1 << bit
                        advance(1)
                self._flush()
        self._first_seq, self._done = last_seq + 1, bytearray()

    def _flush(self) -> None:
        for files in self._files.values():
            files.flush()

    def _files_of(self, mode: str) -> EventFiles:
        if mode not in self._files:
            # The destination gets the run's `storage_options` if it is on the same kind of store.
            run_url, options = self._reader.folder.address
            same_store = run_url.partition("://")[0] == self._url.partition("://")[0]
            destination = RunFolder(self._url, options if same_store else None)
            start = self._reader.roster.writers[self._id].start
            # Several workers' values under one tag would read as one jagged curve.
            folder = str_to_mode_keys(mode).name + (f"/worker_{start.rank}" if start.rank else "")
            first = start.first_step
            if self._axis == "train_step":  # the evaluation just before a restart is not replaced
                first = start.mode_steps.get("train_step", 0) + (mode != "TRAIN")
            self._files[mode] = EventFiles(destination, folder, start, first)
        return self._files[mode]

    def _convert(self, point: Point) -> None:
        row = point.pooled()
        found = (
            self._imported_values(row) if is_imported(row["dtype"]) else self._values(row, point)
        )
        if values := list(found):
            seconds, step = row["time"] / 1e6, row[self._axis]
            event = Event(wall_time=seconds, step=step, summary={"value": values})
            self._files_of(row["mode"]).add(event)

    def _values(self, row: Row, point: Point) -> Iterator[Summary.Value]:
        name, role = row["name"], self._roles.of(row["name"])
        nonfinite = row["nan_count"] + row["posinf_count"] + row["neginf_count"]
        is_scalar = row["kind"] == "scalar" or (role.is_scalar and row["numel"] == 1)
        if is_scalar or role.is_loss or row["kind"] == "loss":
            yield self._scalar(name, _statistic(row, "mean", nonfinite))
            return
        has_histogram = row["dtype"] != "bool" and nonfinite < row["numel"]
        if role.histogram_tag and has_histogram and (histogram := self._histogram(row, point.rows)):
            self._tally.histograms += 1
            yield Summary.Value(tag=role.histogram_tag, histo=histogram)
        if nonfinite:  # a histogram cannot show these
            yield self._scalar(f"nonfinite/{name}", nonfinite)
        for statistic in self._statistics:
            yield self._scalar(f"{statistic}/{name}", _statistic(row, statistic, nonfinite))

    def _imported_values(self, row: Row) -> Iterator[Summary.Value]:
        self._tally.statistics_only.add(row["name"])
        for statistic, value in row["extra"]:
            if statistic in self._statistics:
                yield self._scalar(f"{statistic}/{row['name']}", np.nan if value is None else value)

    def _scalar(self, tag: str, value: float) -> Summary.Value:
        self._tally.scalars += 1
        return Summary.Value(tag=tag, simple_value=value)

    def _histogram(self, row: Row, parts: list[Row]) -> HistogramProto | None:
        name, content = row["name"], [(part["digest"], part["dtype"]) for part in parts]
        if all(map(has_value, parts)):
            try:
                if name in self._latest and self._latest[name][0] == content:
                    return self._latest[name][1]
                pieces = (p for part in parts for p in read_in_pieces(self._reader.folder, part))
                histogram = histograms.from_values(row, pieces)
                if row["data"] is None:  # a small tensor is not worth the memory
                    self._latest[name] = content, histogram
                return histogram
            except DamagedRunError as error:
                if name not in self._tally.damaged:
                    self._tally.damaged.add(name)
                    warn_safely(f"a histogram is left out: {error}")
                return None
        if all(part["histogram"] is not None for part in parts):
            return histograms.from_counts(row, parts)
        self._tally.statistics_only.add(name)
        return None


def _statistic(row: Row, name: str, nonfinite: int) -> float:
    """The stored columns cover only the finite values, so NaN and Inf are brought back in."""
    if nonfinite and name in STATISTICS:
        return float(from_columns(name, row, integers=False))
    return float(row[name])
