"""What capture_on_nonfinite left. It also looks at steps that save nothing, so it may hold the only
record of a fault."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from tevent._store.format import CAPTURE, EVENTS_SCHEMA
from tevent._store.read.reader import RunReader
from tevent._store.read.values import VALUE_COLUMNS, has_value
from tevent.analysis._names import layer_of

_CAUSE, _OFFENDER = f"{CAPTURE}/cause", f"{CAPTURE}/offender"
_CALL = re.compile(rf"{CAPTURE}/[^/]+/call")


@dataclass(frozen=True)
class Capture:
    step: int
    worker: str
    tensor: str | None
    """The one that set it off."""
    replayable: bool

    def __str__(self) -> str:
        made = f"{self.worker} captured step {self.step}"
        made += f", for NaN or Inf in {self.tensor}" if self.tensor else ""
        if self.replayable:
            return f"{made}; tevent.pytorch.replay(trial, model) repeats its forward pass."
        return f"{made}, without a model's call to replay; its rows are named {CAPTURE}/..."


class Captures:
    def __init__(self, reader: RunReader) -> None:
        self.made: list[Capture] = []
        self.uncounted: list[Capture] = []
        """Those of a result that has no row at all, as on a GPU."""
        self._offenders: list[pa.Table] = []
        for cause in reader.table(
            ["step", "worker", "writer", *VALUE_COLUMNS], [_CAUSE]
        ).to_pylist():
            said = json.loads(reader.value(cause).item()) if has_value(cause) else {}
            step, tensor = said.get("step", cause["step"]), said.get("tensor")
            steps = step, cause["step"]
            rows = reader.table(["name", "writer"], steps=steps).to_pylist()
            names = {row["name"] for row in rows if row["writer"] == cause["writer"]}
            capture = Capture(step, cause["worker"], tensor, any(map(_CALL.fullmatch, names)))
            self.made.append(capture)
            if tensor is None or tensor in names or not layer_of(tensor):
                continue
            kind = "loss" if "loss" in tensor.lower() else "output"
            kept = reader.table(EVENTS_SCHEMA.names, [_OFFENDER], steps)
            for at, writer in enumerate(kept["writer"].to_pylist()):
                if writer == cause["writer"]:
                    row = kept.slice(at, 1).drop_columns(["name", "kind"])
                    self._offenders.append(
                        row.append_column("name", [[tensor]]).append_column("kind", [[kind]])
                    )
            if _OFFENDER not in names:
                self.uncounted.append(capture)
        self.made.sort(key=lambda capture: (capture.step, capture.worker))

    def unsaved_rows(self, columns: Sequence[str], steps: tuple[float, float]) -> list[pa.Table]:
        """Each offender that has no row of its own, under its own name and kind."""
        schema = pa.schema(map(EVENTS_SCHEMA.field, columns))
        within = (row for row in self._offenders if steps[0] <= row["step"][0].as_py() <= steps[1])
        return [row.select(columns).cast(schema) for row in within]
