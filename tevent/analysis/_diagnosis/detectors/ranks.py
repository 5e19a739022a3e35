"""Workers that should be alike, and are not."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import lasting, median, noise
from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History, Unchecked
from tevent.analysis._diagnosis.tensors import PARAMETER
from tevent.analysis._replicas import Replicas
from tevent.trials._rows import Column, Rows

_ONE_RANK = 'no two ranks have recorded {}, which takes replicas and include_workers="all"'
_SPAN = 8  # steps, whose median stands for them


class ReplicaWatch:
    """Follows how long the workers' copies of the parameters have differed."""

    def __init__(self) -> None:
        self._has_compared, self._last_agreed, self._steps = False, -1, 0
        self._first: tuple[int, str, str, str] | None = None
        """The step, the name, the worker outside the majority, and one within it."""

    def add(self, rows: Rows) -> None:
        rows = rows.take(rows["role"] == PARAMETER)
        if len(rows.distinct("worker")) < 2:
            return
        rows = rows.sorted(rows["step"], rows.ranks("worker"), rows["seq"]).latest()
        group, _ = rows.groups("step", "name", "part")
        compared = np.unique(rows["step"][np.bincount(group)[group] > 1])
        self._has_compared |= bool(len(compared))
        differing = np.unique(rows["step"][Replicas(rows).differs])
        # Local SGD lets them part, and then brings them together again.
        if len(agreed := np.setdiff1d(compared, differing)):
            self._last_agreed, self._first, self._steps = int(agreed[-1]), None, 0
        self._steps += len(differing := differing[differing > self._last_agreed])
        if len(differing) and not self._first:
            rows = rows.take(rows["step"] == differing[0])
            at, usual, *_ = next(Replicas(rows).outliers())
            self._first = int(differing[0]), rows.text("name", at), rows.text("worker", at), usual

    def find(self, histories: list[History]) -> Iterator[Clue]:
        if not self._has_compared:
            raise Unchecked(_ONE_RANK.format("one parameter"))
        if not self._first or self._steps < 2:
            return
        step, name, worker, usual = self._first
        h = next((each for each in histories if each.worker == worker), histories[0])
        h = h if h.parameters.tensors else histories[0]
        column = next(k for k, tensor in enumerate(h.parameters.tensors) if tensor.name == name)
        yield Clue(
            "replicas_differ",
            at := h.moment(step, self._last_agreed + 1),
            f"From {at} on, {name} on {worker} differs from its replica on {usual}.",
            series(h, f"norm of the parameter on {h.worker}", h.parameters["l2"][:, column]),
            name,
            h.parameters.tensors[column].layer,
            worker=worker,
        )


def _compared(histories: list[History]) -> Iterator[tuple[str, str, list[tuple[Column, Column]]]]:
    """What every worker has: a name, words for it, and each worker's steps and values."""
    for tensor in histories[0].inputs.tensors:
        columns = [np.array([t.name == tensor.name for t in h.inputs.tensors]) for h in histories]
        if tensor.is_float and all(column.any() for column in columns):
            sizes = (
                h.inputs["rms"][:, c.argmax()] for h, c in zip(histories, columns, strict=True)
            )
            pairs = zip((h.steps for h in histories), sizes, strict=True)
            yield tensor.name, "input", [(s[~np.isnan(v)], v[~np.isnan(v)]) for s, v in pairs]
    for name in (loss.name for loss in histories[0].losses):
        curves = [loss for h in histories for loss in h.losses if loss.name == name]
        if len(curves) == len(histories):
            yield name, "loss", [(curve.steps, curve.values) for curve in curves]


def odd_rank(histories: list[History]) -> Iterator[Clue]:
    if len(histories) < 2 or not (compared := list(_compared(histories))):
        raise Unchecked(_ONE_RANK.format("one loss"))
    for name, what, curves in compared:
        steps = curves[0][0]
        for own, _ in curves[1:]:
            steps = np.intersect1d(steps, own)
        if len(steps) < _SPAN:
            continue
        values = np.stack([its[np.searchsorted(own, steps)] for own, its in curves], 1)
        usual = -median(-values, 1)  # of two, the lower
        wobble = min(map(noise, values.T))
        is_odd = np.abs(values - usual[:, None]) > np.maximum(0.3 * np.abs(usual), wobble)[:, None]
        is_odd &= (values > usual[:, None]) | (what == "input")
        since = lasting(is_odd, np.ones_like(is_odd), least=max(_SPAN, len(steps) // 10))
        if 0 < (since >= 0).sum() <= len(histories) / 2:
            h, row = histories[column := int((since >= 0).argmax())], since[since >= 0][0]
            own, others = median(values[row:, column]), median(usual[row:])
            yield Clue(
                "odd_rank",
                at := h.moment(steps[row], steps[row - _SPAN if row > 30 else 0]),
                f"From {at} on, the {what} {name} is about {own:.3g} on {h.worker}, and "
                f"{others:.3g} on the other ranks.",
                series(
                    h, f"{what} on {h.worker}", values[:, column], steps, own=own, others=others
                ),
                tensor=name,
                worker=h.worker,
            )
            return
