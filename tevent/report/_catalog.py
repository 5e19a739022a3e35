"""A first pass over a run: which series it has, and at which steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tevent.config import _naming
from tevent.trials._fold import NEVER, Fold
from tevent.trials._rows import MODES, Rows, Source, rank_order
from tevent.trials._run import Run
from tevent.trials._shards import MERGED_COLUMNS

_KEYS = ("name", "kind", "mode", "step")


@dataclass
class Series:
    """The rows of one name in one mode, from every worker."""

    number: int
    """The "series" column of its rows, as `Catalog.scan` gives them."""
    name: str
    mode: str
    kind: str
    loss: bool
    curve: bool
    rows: int
    layer: str | None
    layer_type: str | None


def _is_curve(name: str, kind: str) -> bool:
    """Losses and scalars are few, so they are drawn in more detail than other tensors."""
    return kind == "scalar" or _naming.is_loss(name, kind)


class Catalog:
    """The series to draw, in order of execution: the losses, and those whose names are chosen.

    `axis` is the column, `train_step` or `step`, that places a row on the charts.
    """

    def __init__(self, run: Run, is_chosen: Callable[[str], bool], axis: str) -> None:
        self._axis, self._layers = axis, run.layers()
        self._run, self._is_chosen, self._source = run, is_chosen, Source(run.reader)
        self.steps = {True: np.empty(0, np.int64), False: np.empty(0, np.int64)}
        """The places on the axis that hold a curve (True), and those that hold another tensor."""
        sizes, first_steps = Fold(np.add, 0), Fold(np.minimum, NEVER)
        first_rows: dict[int, tuple[object, ...]] = {}
        for rows in self.scan(["worker", "seq"]):
            sizes.add(rows["series"], 1)
            first_steps.add(rows["series"], rows["step"])
            early = rows.take(rows["step"] == first_steps.results[rows["series"]])
            for at, (number, step, seq) in enumerate(early.tuples("series", "step", "seq")):
                place = step, rank_order(early.text("worker", at)), seq
                first_rows[number] = min(place, first_rows.get(number, place))
            for curve, steps in self.steps.items():
                self.steps[curve] = np.union1d(steps, rows["place"][rows.where(_is_curve) == curve])
        ordered = sorted(first_rows, key=first_rows.__getitem__)
        self.series = [self._series(number, int(sizes.results[number])) for number in ordered]

    def _series(self, number: int, rows: int) -> Series:
        code, mode = divmod(number, len(MODES))
        name, kind = self._source.names[code], self._source.kinds[code]
        is_loss = _naming.is_loss(name, kind)
        if kind == "custom":
            kind = "loss" if is_loss else "gradient" if _naming.names_a_gradient(name) else kind
        is_curve, layer = _is_curve(name, kind), self._layers.get(name, (None, None))
        return Series(number, name, MODES[mode].name, kind, is_loss, is_curve, rows, *layer)

    def scan(self, columns: Sequence[str]) -> Iterator[Rows]:
        """The rows to draw, in pieces. Their column "series" holds `Series.number`, and "place"
        their number on the axis."""
        for rows in self._run.scan([*_KEYS, self._axis, *columns], source=self._source):
            chosen = rows.map("name", self._is_chosen) | rows.where(_naming.is_loss)
            yield self._placed(rows.take(chosen))

    def points(self, columns: Sequence[str]) -> Iterator[Rows]:
        """As `scan`, but each worker's loss is pooled over the batches of one point, as in
        `Tensor.series`. Two data sets' evaluations are two points at one place."""
        losses = {series.name for series in self.series if series.loss}
        for rows in self.scan(columns):
            yield rows.take(~rows.map("name", losses.__contains__))
        if losses:
            needed = [*_KEYS, self._axis, "worker", *MERGED_COLUMNS]
            rows = self._source.rows_of(self._run.read(needed, sorted(losses)).arrow())
            rows = self._placed(rows.take(rows["counted"]))
            points = rows["step"] if self._axis == "step" else self._run.points.of_rows(rows)
            rows = rows.replacing({"point": points}).merged("series", "worker", "point")
            yield rows.replacing({"mean": np.where(rows.nonfinite() > 0, np.nan, rows["mean"])})

    def _placed(self, rows: Rows) -> Rows:
        rows = rows.without_captures()
        series = rows["name"] * len(MODES) + rows["mode"]
        return rows.replacing({"series": series, "place": rows[self._axis]})
