"""What the rows around the first non-finite tensor say of where it came from."""

from __future__ import annotations

import itertools

import numpy as np

from tevent.analysis import _names
from tevent.analysis._loss_scaler import BAD_GRADIENT, GRADIENT
from tevent.analysis._order import Row
from tevent.analysis._survey import Survey
from tevent.analysis._thinned import sequel
from tevent.config import _naming

HISTORY_STEPS = 10

_Origin = tuple[str, list[str]]


class Suspect:
    """The first non-finite row, among the other rows of its step.

    `culprits` is that row, then the same tensor on the workers that tie with it.
    """

    def __init__(self, survey: Survey, workers: dict[str, list[Row]], culprits: list[Row]) -> None:
        self._survey, self._workers, self._words = survey, workers, survey.run.step_words
        self._culprits = culprits
        self._row = row = culprits[0]
        self._rows = workers[row["worker"]]
        self.before = list(itertools.takewhile(lambda other: other is not row, self._rows))
        layers = {_names.layer_of(r["name"]) for r in self._rows if r["kind"] in _names.LAYER_KINDS}
        self.module = _names.module_of(row["name"], row["kind"], filter(None, layers))
        self.module = self.module or survey.run.layers().get(row["name"], [None])[0] or None
        self._inputs = self._inputs_of_call()
        self.inputs_finite: bool | None = None
        if row["kind"] == "input":
            self.inputs_finite = False
        elif self._inputs:
            self.inputs_finite = True  # else one of them would have been the first
        self._last_seen: int | None = None
        self.history = self._history()

    def _is_own(self, row: Row, *kinds: str) -> bool:
        return row["kind"] in kinds and _names.layer_of(row["name"]) == self.module

    def _inputs_of_call(self) -> list[Row]:
        """The module's inputs: of the same call for an output, and else of all calls so far."""
        if self.module is None:
            return []
        earlier = self.before[::-1]
        if self._row["kind"] in ("output", "loss"):
            past_siblings = itertools.dropwhile(
                lambda r: self._is_own(r, "output", "loss"), earlier
            )
            earlier = list(
                itertools.takewhile(lambda r: not self._is_own(r, "output", "loss"), past_siblings)
            )
        return [row for row in earlier if self._is_own(row, "input")]

    def _history(self) -> tuple[tuple[int, float], ...]:
        row = self._row
        columns = ["step", "worker", "mode", "abs_max"]
        rows = self._survey.run.read(columns, [row["name"]], (self._survey.start, row["step"] - 1))
        steps, sizes = rows["step"], rows["abs_max"]
        own = rows.map("worker", row["worker"].__eq__)
        self._last_seen = int(steps[own].max()) if own.any() else None
        alike = own & ~np.isnan(sizes)
        if (same_mode := alike & rows.map("mode", row["mode"].__eq__)).any():
            alike = same_mode
        recent = np.unique(steps[alike])[-HISTORY_STEPS:].tolist()
        return tuple((step, float(sizes[alike & (steps == step)].max())) for step in recent)

    def growth(self) -> list[str]:
        """Notes on how the tensor's magnitude moved before."""
        notes = []
        if len(self.history) > 1:
            (first_step, first), (last_step, last) = self.history[0], self.history[-1]
            trend = "grew" if last > 2 * first else "fell" if last < first / 2 else "went"
            notes.append(
                f"Its largest magnitude {trend} from {first:.3g} at {self._words(first_step)} "
                f"to {last:.3g} at {self._words(last_step)}."
            )
        if self._last_seen is not None and self._last_seen < self._row["step"] - 1:
            notes.append(
                f"It was last recorded at {self._words(self._last_seen)}, and not in between."
            )
        return notes

    def origin(self) -> _Origin:
        """`NonFinite.origin`, and the notes that give the reason."""
        kind = self._row["kind"]
        if kind == "input":
            return self._of_input()
        if kind in ("output", "loss"):
            return self._of_output()
        if kind in _naming.GRADIENT_KINDS:
            return self._of_gradient()
        if kind in ("parameter", "update", "optimizer_state"):
            return self._of_update()
        if kind == "buffer":
            return "unknown", ["It was non-finite as the step began, so an earlier step wrote it."]
        return "unknown", []

    def _of_input(self) -> _Origin:
        layers = [row for row in self._rows if row["kind"] in _names.LAYER_KINDS]
        call = list(itertools.takewhile(lambda r: not self._is_own(r, "output", "loss"), layers))
        # An inner block's layers are named after it, and a whole model's are not.
        inner = [row["name"] for row in call if not self._is_own(row, "input")]
        is_model = self._is_own(layers[0], "input") and (
            any(not name.startswith(f"{self.module}.") for name in inner)
            or any(
                row["kind"] == "parameter" and row["name"].startswith(f"{self.module}_")
                for row in self._rows
            )
        )
        if is_model:
            return "data", [f"It came in with the data, as an input of {self.module}."]
        outputs = [row["name"] for row in self.before if row["kind"] == "output"]
        after = f", after {outputs[-1]}" if outputs else ""
        return "unknown", [
            f"It was non-finite when it reached {self.module}, so it comes from the data or from "
            f"code between the recorded modules{after}."
        ]

    def _of_output(self) -> _Origin:
        run, step, worker = self._survey.run, self._row["step"], self._row["worker"]
        if not self._inputs and run.thinned(["output"], np.array([step]), worker)[0]:
            notes = sequel(self._survey, step, worker)
            if any(row["kind"] == "parameter" for row in self.before):
                cause = "so it came with the data or a buffer, or arose in this forward pass"
                notes.insert(0, f"The recorded parameters were finite, {cause}.")
            return "unknown", notes
        if not self._inputs:
            return "unknown", [
                f"The inputs of {self.module or 'its module'} were not recorded at this step, so "
                "it may have begun earlier; save_all=True records them."
            ]
        masked = [row["name"] for row in self._inputs if row["maybe_mask"]]
        but = f" but for the mask in {', '.join(masked)}" if masked else ""
        notes = [f"The inputs of {self.module} were finite{but}, so it arose in its forward pass."]
        if masked:
            notes.append(
                "One possible cause is a row that is masked throughout, or a masked target."
            )
        if self._row["kind"] == "output" and not any(r["kind"] == "parameter" for r in self._rows):
            notes.append("No parameter was recorded at this step, and one may have caused it.")
        return "forward", notes

    def _of_gradient(self) -> _Origin:
        if not any(_naming.is_loss(row["name"], row["kind"]) for row in self.before):
            return "unknown", [
                "No loss was recorded at this step, so it may have begun in the forward pass."
            ]
        notes = ["The loss was finite, so it arose in the backward pass."]
        gradients = [row["name"] for row in self.before if row["kind"] == self._row["kind"]]
        if gradients:
            notes.append(f"The gradient computed before it, {gradients[-1]}, was finite.")
        writers = self._survey.run.writers.values()
        world_size = max(
            w.start.world_size for w in writers if w.start.attempt == self._row["attempt"]
        )
        with_loss = sum(  # a rank may have stored only its shards
            any(_naming.is_loss(row["name"], row["kind"]) for row in rows)
            for rows in self._workers.values()
        )
        if world_size > with_loss:
            return "unknown", [
                f"This worker's loss was finite, but only {with_loss} of {world_size} "
                "workers recorded a loss, and averaging spreads one worker's NaN to all; "
                'include_workers="all" records each.'
            ]
        if len(self._culprits) > 1:
            notes.append(
                f"It is also the first on {len(self._culprits) - 1} more of the workers; averaged "
                "gradients do not show on which one it began."
            )
        return "backward", notes

    def _of_update(self) -> _Origin:
        step = self._row["step"]
        if self._row["name"].startswith(_naming.FINAL):
            return "unknown", [
                "That is how the job left it. No loss was recorded, which would show when it began."
            ]
        if any(row["kind"] == "gradient" for row in self.before):
            return "optimizer", ["The gradients were finite, so it arose in the optimizer."]
        if self._row["kind"] != "parameter":
            return "unknown", ["No gradient was recorded at this step, and one may have caused it."]
        if self._last_seen is None:
            record = "its first record" + (" since the seam" if self._survey.start else "")
            return "unknown", [f"This is {record}: check how it was initialised or loaded."]
        gradients = self._survey.flags[step - 1] & (GRADIENT | BAD_GRADIENT)
        if self._last_seen == step - 1 and gradients == GRADIENT:
            return "optimizer", [
                f"It and the gradients were finite at {self._words(step - 1)}, so it arose in "
                "the optimizer, or in other code that changed it between the steps."
            ]
        return "unknown", ["It was non-finite as the step began, so the cause lies before."]
