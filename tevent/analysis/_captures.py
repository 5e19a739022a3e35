"""Reads what `capture_on_nonfinite` left in a run.

The hook also looks at steps that save nothing, so a capture may be the only record of a fault.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tevent._modes import step_words
from tevent.analysis._names import layer_of
from tevent.trials._rows import Rows, Source
from tevent.trials._run import CAPTURE, Run

_CAUSE, _OFFENDER = f"{CAPTURE}/cause", f"{CAPTURE}/offender"
_CALL = re.compile(rf"{CAPTURE}/[^/]+/call")


@dataclass(frozen=True)
class Capture:
    step: int
    worker: str
    tensor: str | None
    """The tensor that set the capture off."""
    replayable: bool
    train_step: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        made = f"{self.worker} captured {step_words(self.step, self.train_step)}"
        made += f", for NaN or Inf in {self.tensor}" if self.tensor else ""
        if self.replayable:
            return f"{made}; tevent.pytorch.replay(trial, model) repeats its forward pass."
        return f"{made}, without a model's call to replay; its rows are named {CAPTURE}/..."


class Captures:
    """A run's captures. The `offenders` get the `columns`, which include name, kind and step."""

    def __init__(self, run: Run, columns: Sequence[str]) -> None:
        self.made: list[Capture] = []
        self.uncounted: list[Capture] = []
        """The captures whose tensor has no row at all, as on a GPU."""
        self.offenders: list[Rows] = []
        """The row of each captured tensor that was not saved, under its own name."""
        causes = run.read(["step", "worker", "writer", "seq", "name", "digest"], [_CAUSE])
        for at, stored_at in enumerate(causes["step"].tolist()):
            said = {} if (cause := causes.value(at)) is None else json.loads(cause.item())
            step, tensor = said.get("step", stored_at), said.get("tensor")
            rows = run.read([*columns, "writer"], steps=(step, stored_at))
            rows = rows.take(rows.map("writer", causes.text("writer", at).__eq__))
            names = rows.distinct("name")
            replayable = any(map(_CALL.fullmatch, names))
            worker, train_step = causes.text("worker", at), run.steps.train_step(step)
            self.made.append(Capture(step, worker, tensor, replayable, train_step))
            if tensor is None or tensor in names or not layer_of(tensor):
                continue
            if kept := rows.named(_OFFENDER):
                kind = "loss" if "loss" in tensor.lower() else "output"
                row = kept.arrow().slice(0, 1).drop_columns(["name", "kind"])
                row = row.append_column("name", [[tensor]]).append_column("kind", [[kind]])
                self.offenders.append(Source(run.reader).rows_of(row))
            else:
                self.uncounted.append(self.made[-1])
        self.made.sort(key=lambda capture: (capture.step, capture.worker))
