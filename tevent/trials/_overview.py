"""A run at a glance, for `tevent ls`, `tevent show` and notebooks."""

from __future__ import annotations

import heapq
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tevent._core.scan import COUNTS, STATISTICS
from tevent._modes import step_words
from tevent._store.format import STATE
from tevent._store.read.summaries import Summary, seqs_after
from tevent.trials._descriptions import counted
from tevent.trials._fold import NEVER, Fold
from tevent.trials._rows import NONFINITE_COUNTS, Column, Mask, Rows, Source
from tevent.trials._run import ALL_STEPS, Run, Steps, Subset
from tevent.trials._series import pools_across_steps
from tevent.trials._trends import Trend, Trends

_MOST_SCANS_FOR_LATEST = 16
_DESCRIBED_AT_ONCE = 4096
_LABELS = (
    *("name", "kind", "layer", "layer_type", "worker"),
    *("train_step", "step", "mode", "mode_step", "dtype", "shape", "shard"),
)
_COUNTS = ("numel", *COUNTS)
_DESCRIBED_COLUMNS = (*_LABELS, *_COUNTS, *STATISTICS, "extra", "writer", "seq")


@dataclass(frozen=True)
class TensorOverview:
    latest: dict[str, Any]
    """The last step's last row, or its micro-batches pooled, as `described` gives it."""
    rows: int
    first_nonfinite_step: int | None
    """Like `trend`, this covers all workers."""
    first_nonfinite_train_step: int | None
    trend: Trend

    def first_nonfinite(self) -> str:
        """That step in words, or "" if there is none."""
        step = self.first_nonfinite_step
        return "" if step is None else step_words(step, self.first_nonfinite_train_step)


def run_facts(run: Run, name: str) -> dict[str, Any]:
    """The head of `tevent ls --json`."""
    steps, (first, last) = run.saved_steps(), run.reader.steps
    began = min((writer.start.first_step for writer in run.writers.values()), default=0)
    ended = int(steps.max(initial=run.last_step()))
    seams = [seam for seam in run.seams() if first < seam <= last]
    return {
        "name": name,
        "path": run.url,
        "status": run.status,
        "error": run.error(),
        "workers": run.workers(),
        "attempts": len({writer.start.attempt for writer in run.writers.values()}),
        "steps": len(steps),
        "steps_taken": max(0, ended + 1 - int(max(began, first))),
        "seams": seams,
        "seam_train_steps": list(map(starting_train_steps(run).get, seams)),
        "first_step": int(steps[0]) if len(steps) else None,
        "last_step": int(steps[-1]) if len(steps) else None,
        "first_train_step": run.steps.train_step(steps[0]) if len(steps) else None,
        "last_train_step": run.steps.train_step(steps[-1]) if len(steps) else None,
        "modes": {mode.name: len(run.saved_steps(mode)) for mode in run.steps.modes()},
        "bytes": run.reader.stored_bytes(),
        "strides": run.budget_strides(),
        "compaction": _compaction_facts(run),
        "firings": [asdict(firing) for firing in run.firings()],
        **setup_facts(run),
    }


def _compaction_facts(run: Run) -> dict[str, int] | None:
    if not (record := run.reader.compaction()).thinned and not record.values_before:
        return None
    return {key: getattr(record, key) for key in ("thinned_before", "window", "values_before")}


def setup_facts(run: Run) -> dict[str, Any]:
    return {"config": run.config(), "gaps": run.gaps()}


def starting_train_steps(run: Run) -> dict[int, int | None]:
    """The train step of each global step at which an attempt began, saved or not."""
    starts = (writer.start for writer in run.writers.values())
    return {start.first_step: start.mode_steps.get("train_step") for start in starts}


def _tracked_columns(statistic: str | None) -> list[str]:
    statistics = [statistic] if statistic else ["mean", "abs_mean"]
    return ["numel", *NONFINITE_COUNTS, *statistics, "extra"]


def tracked(rows: Rows, statistic: str | None, by_mean: Mask | bool = False) -> tuple[Column, Mask]:
    """The one number to follow of each row, and whether the row has it.

    Without a `statistic` that is the value of a single element, the mean where `by_mean` says so,
    and else `abs_mean`. An empty tensor has none.
    """
    values, known = rows.reduction(statistic or "abs_mean")
    if not statistic:
        means, has_mean = rows.reduction("mean")
        by_mean = by_mean | (rows.arrow("numel")["numel"].to_numpy() == 1)
        values, known = np.where(by_mean, means, values), np.where(by_mean, has_mean, known)
    return values, known & (rows["numel"] != 0)


def survey(
    run: Run,
    subset: Subset,
    cells: int,
    statistic: str | None = None,
    advance: Callable[[int], object] = int,
) -> list[TensorOverview]:
    """Each name's overview. The trends share one axis: the steps saved in the subset's mode.

    Rows are read in pieces, and not kept. `advance` is given the size of each piece. Where
    summaries stand in for rows, each cell of a trend covers whole windows of theirs.
    """
    is_narrow = subset.names is not None and len(subset.names) == 1  # its rows are quick to read
    source, summaries = Source(run.reader), {} if statistic or is_narrow else run.reader.labelled()
    shift = max((summary.shift for summary in summaries.values()), default=0)
    windows = run.saved_steps(subset.mode) >> shift
    trends, names = Trends(windows[np.diff(windows, prepend=-1) > 0], cells), source.names
    sizes, last, first_nonfinite = Fold(np.add, 0), Fold(np.maximum, -1), Fold(np.minimum, NEVER)
    for codes, summed in _summarised(run, subset, summaries, source):
        sizes.add(codes, summed["rows"])
        last.add(codes, summed["last"])
        first_nonfinite.add(codes, summed["first_nonfinite"])
        trends.add_cells(codes, summed["last"] >> shift, summed)
        advance(int(summed["rows"].sum()))
    columns = ["name", "step", *_tracked_columns(statistic)]
    for rows in subset.scan(run, columns, source=source, after=seqs_after(summaries)):
        codes, steps = rows["name"], rows["step"]
        (values, known), nonfinite = tracked(rows, statistic), rows.hold_nonfinite()
        sizes.add(codes, 1)
        last.add(codes, steps)
        first_nonfinite.add(codes[nonfinite], steps[nonfinite])
        trends.add(codes, steps >> shift, np.where(nonfinite, np.nan, values), known | nonfinite)
        advance(len(rows))

    counts, firsts = (fold.first(len(names)).tolist() for fold in (sizes, first_nonfinite))
    last_steps = dict(zip(names, last.first(len(names)).tolist(), strict=True))
    latest = {row["name"]: row for row in _rows_at(run, subset, last_steps)}
    overviews = []
    for code, (name, count, first) in enumerate(zip(names, counts, firsts, strict=True)):
        if name in latest:
            step, train_step = None if first == NEVER else first, run.steps.train_step(first)
            overviews.append(TensorOverview(latest[name], count, step, train_step, trends.of(code)))
    return sorted(overviews, key=lambda overview: _natural_order(overview.latest["name"]))


def _summarised(
    run: Run, subset: Subset, summaries: Mapping[str, Summary], source: Source
) -> Iterator[tuple[Column, Column]]:
    """For each summary, the subset's cells, and before them their names' numbers in `source`."""
    wanted = None if subset.names is None else set(subset.names)
    for id, summary in summaries.items():
        if subset.worker in (None, run.writers[id].start.worker):
            labels, cells = summary.labels or [], summary.unpacked_cells()
            chosen = [
                at
                for at, (name, kind, mode) in enumerate(labels)
                if kind != STATE
                and (wanted is None or name in wanted)
                and subset.mode.name in ("GLOBAL", mode)
            ]
            codes = np.full(len(labels), -1)
            names = pa.chunked_array([[labels[at][0] for at in chosen]], pa.string())
            codes[chosen] = source.labels["name"].codes(names)
            cells = cells[codes[cells["label"]] >= 0]
            yield codes[cells["label"]], cells


def _rows_at(run: Run, subset: Subset, step_of: dict[str, int]) -> Iterator[dict[str, Any]]:
    """The row that answers for each name at its own step. A step of -1 means none."""
    distinct = np.array(sorted(set(step_of.values()) - {-1}))
    gaps = np.diff(distinct)
    widest = np.argsort(-gaps)[: _MOST_SCANS_FOR_LATEST - 1]
    for steps in filter(len, np.split(distinct, np.sort(widest[gaps[widest] > 1]) + 1)):
        found = []
        for rows in subset.scan(run, _DESCRIBED_COLUMNS, (steps[0], steps[-1])):
            rows = rows.take(rows["step"] == rows.map("name", step_of.get, int))
            rows = rows.sorted(rows["seq"])
            shown = rows.where(rows.source.describes_batch)
            shown[rows.groups("writer", "name")[1]] = True  # any other may repeat without bound
            found.append(rows.take(shown).arrow())
        if found:
            rows = Source(run.reader).rows_of(found[0]).followed_by(*found[1:])
            yield from described(rows.answers("step", joins=subset.worker is None))


def history(run: Run, subset: Subset, steps: Steps = ALL_STEPS) -> Iterator[dict[str, Any]]:
    """Every row of the subset's one name, described, by step, worker and order of capture.

    A step's micro-batches become one row. So do shards that cover their tensor, unless the subset
    has a worker.
    """
    rows = subset.read(run, _DESCRIBED_COLUMNS, steps)
    rows = rows.sorted(rows["step"], rows.ranks("worker"), rows["seq"])
    if subset.worker or not rows["part"].any():
        return described(with_batches_pooled(rows))
    joined = rows.answers("step", joins=True)
    joined = joined.take(joined["worker"] == 0)
    replaced = np.isin(rows["step"], joined["step"])
    replaced &= np.isin(rows["row"], rows.unreplaced()["row"])
    both = described(with_batches_pooled(rows.take(~replaced))), described(joined)
    return heapq.merge(*both, key=operator.itemgetter("step"))


def with_batches_pooled(rows: Rows) -> Rows:
    """Unlike `Rows.pooled`, this keeps each repeat of any other tensor."""
    is_batch = rows.where(rows.source.describes_batch) & rows["counted"]
    rows = rows.replacing({"apart": np.where(is_batch, -1, rows["row"])})
    return rows.merged("step", "writer", "name", "apart") if is_batch.any() else rows


def summary(run: Run, subset: Subset, steps: Steps) -> dict[str, Any]:
    """The subset's one name as `Tensor.series` has it, at a step or those of a train step."""
    rows = subset.read(run, _DESCRIBED_COLUMNS, steps).answers("step", subset.worker is None)
    if (rows.where(pools_across_steps) & rows["counted"]).all():
        rows = rows.merged("name")
    return next(described(rows.last_of_each("name")))


def described(all_rows: Rows) -> Iterator[dict[str, Any]]:
    """Rows as dicts, with statistics as `Tensor` answers them, and None for what is not known.

    "batches" is the number of batches that the statistics cover; the shape is that of the last.
    """
    for start in range(0, len(all_rows), _DESCRIBED_AT_ONCE):
        rows = all_rows.take(np.arange(start, min(start + _DESCRIBED_AT_ONCE, len(all_rows))))
        table = rows.arrow(*_LABELS, *_COUNTS)
        for name in STATISTICS:
            values, known = tracked(rows, name)
            table = table.append_column(name, pa.array(values, mask=~known))
        for at, record in enumerate(table.to_pylist()):
            record["batches"] = int(rows["rows"][at])
            if record["batches"] > 1:
                record.update({count: int(rows[count][at]) for count in _COUNTS})
            if rows["worker"][at] == 0:  # joined shards
                record.update(worker="all", shape=record["shard"]["global_shape"], shard=None)
                record["batches"] = 1 if record["numel"] == math.prod(record["shape"]) else None
            if record["numel"] < 0:  # smdebug did not save the shape
                record["shape"] = record["numel"] = None
            yield record


def tensors_line(tensors: Sequence[TensorOverview]) -> str:
    line = f"{len(tensors):,}, in {counted(sum(tensor.rows for tensor in tensors), 'row')}"
    if spoilt := [tensor for tensor in tensors if tensor.first_nonfinite_step is not None]:
        first = min(spoilt, key=operator.attrgetter("first_nonfinite_step"))
        line += f"; {len(spoilt):,} with NaN or Inf, first at {first.first_nonfinite()}"
    return line


def _natural_order(name: str) -> list[tuple[str, int, str]]:
    """A sort key that puts `layer2` before `layer10`."""
    return [(text, len(digits), digits) for text, digits in re.findall(r"(\D*)(\d*)", name)]
