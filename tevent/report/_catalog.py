"""A first pass over a run: which series it has, and at which steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tevent.config import _naming
from tevent.trials._fold import NEVER, Fold
from tevent.trials._rows import MODES, Column, Rows, Source
from tevent.trials._run import Run


@dataclass
class Series:
    """The rows of one name in one mode, from every worker."""

    number: int
    """What `Catalog.scan` gives for its rows."""
    name: str
    mode: str
    kind: str
    is_loss: bool
    is_curve: bool
    rows: int
    first_step: int


def is_curve(name: str, kind: str) -> bool:
    """Losses and scalars, which are few and get more detail."""
    return kind == "scalar" or _naming.is_loss(name, kind)


class Catalog:
    """The series to draw: the losses, and those whose names are chosen."""

    def __init__(self, run: Run, is_chosen: Callable[[str], bool]) -> None:
        self._run, self._is_chosen, self._source = run, is_chosen, Source(run.reader)
        self.steps = {True: np.empty(0, np.int64), False: np.empty(0, np.int64)}
        """The steps that hold a curve (True), and those that hold another tensor."""
        sizes, firsts = Fold(np.add, 0), Fold(np.minimum, NEVER)
        for rows, numbers in self.scan([]):
            sizes.add(numbers, 1)
            firsts.add(numbers, rows["step"])
            curves = rows.where(is_curve)
            for curve, steps in self.steps.items():
                self.steps[curve] = np.union1d(steps, rows["step"][curves == curve])

        self.numbers = len(self._source.names) * len(MODES)
        """Every series' number is below this."""
        self.series: list[Series] = []
        for number in np.flatnonzero(sizes.first(self.numbers)).tolist():
            code, mode = divmod(number, len(MODES))
            name, kind = self._source.names[code], self._source.kinds[code]
            is_loss = _naming.is_loss(name, kind)
            if kind == "custom":
                kind = "loss" if is_loss else "gradient" if _naming.names_a_gradient(name) else kind
            size, first = (int(fold.first(self.numbers)[number]) for fold in (sizes, firsts))
            labels = name, MODES[mode].name, kind, is_loss, is_curve(name, kind)
            self.series.append(Series(number, *labels, size, first))

    def scan(self, columns: Sequence[str]) -> Iterator[tuple[Rows, Column]]:
        """The rows to draw in pieces, each with the number of every row's series."""
        for rows in self._run.scan(["name", "kind", "mode", "step", *columns], source=self._source):
            chosen = rows.map("name", self._is_chosen) | rows.where(_naming.is_loss)
            rows = rows.take(chosen).without_captures()
            yield rows, rows["name"] * len(MODES) + rows["mode"]
