"""Where the first NaN or Inf of a run appeared."""

from __future__ import annotations

import itertools
import math
import warnings
from dataclasses import dataclass

from tevent._modes import step_words
from tevent.analysis._captures import Capture, Captures
from tevent.analysis._loss_scaler import PERSISTENT, STUCK, LossScaler, first_fault
from tevent.analysis._masks import is_gradient
from tevent.analysis._names import LOSS_SCALE, STEP_SKIPPED
from tevent.analysis._order import ORDER_COLUMNS, Row, by_worker, earliest
from tevent.analysis._origins import Suspect
from tevent.analysis._survey import SURVEYED_COLUMNS, Signs, Survey
from tevent.analysis._thinned import reblame_parameters, unseen
from tevent.exceptions import TeventWarning
from tevent.trials import Trial, _descriptions
from tevent.trials._rows import NONFINITE_COUNTS, Rows
from tevent.trials._run import Patterns, Run, chooser
from tevent.trials.trial import run_of

_ROW_FIELDS = ("step", "name", "worker", "kind", "mode", "mode_step", "numel", *NONFINITE_COUNTS)
_COLUMNS = (*_ROW_FIELDS, *ORDER_COLUMNS, *SURVEYED_COLUMNS)
_TO_SEE_MORE = (
    "watch(budget=None) records every step, and capture_on_nonfinite=True keeps one to replay."
)


@dataclass(frozen=True)
class NonFinite:
    """The first tensor that held NaN or Inf, from `first_nonfinite`. `str()` tells it in words.

    Attributes:
        step: The global step.
        name: The tensor's name.
        worker: The worker that recorded it.
        kind: Its kind, such as `output` or `gradient`.
        mode: The step's mode, such as `TRAIN`.
        mode_step: The step, as that mode counts.
        numel: How many elements the tensor has.
        nan_count: How many of them are NaN.
        posinf_count: How many are +Inf.
        neginf_count: How many are -Inf.
        origin: `data`, `forward`, `backward`, `optimizer`, or `unknown`.
        module: The layer that the tensor belongs to, or None.
        inputs_finite: Whether that layer's inputs were finite, masks aside. None if none was
            recorded before the tensor.
        history: `(global step, abs_max)` at up to 10 earlier records of it, since the last seam.
        notes: Sentences on where it came from, and on what the record leaves open.
        train_step: The training iterations that were complete when the step began. None in a run
            from before that was recorded.
    """

    step: int
    name: str
    worker: str
    kind: str
    mode: str
    mode_step: int
    numel: int
    nan_count: int
    posinf_count: int
    neginf_count: int
    origin: str
    module: str | None
    inputs_finite: bool | None
    history: tuple[tuple[int, float], ...]
    notes: tuple[str, ...]
    train_step: int | None = None

    @property
    def headline(self) -> str:
        """One sentence that says which tensor held what, and where."""
        values = _descriptions.counted(self.numel, "value")
        held = f"{_descriptions.nonfinite(vars(self))} among {values}"
        step = step_words(self.step, self.train_step)
        return f"{self.name} held {held} at {step} on {self.worker}."

    def __str__(self) -> str:
        return " ".join([self.headline, *self.notes])


@dataclass
class Examination:
    """The first fault, and the non-finite values before it that are not blamed."""

    first: NonFinite | None = None
    masks: tuple[str, ...] = ()
    overflow_steps: tuple[int, ...] = ()
    uncounted_rows: int = 0
    """Rows of numbers that have no counts, as some that were imported from smdebug."""
    unrecorded: tuple[str, ...] = ()
    """Signs of a fault before `first`, of which no tensor was recorded."""
    captures: tuple[Capture, ...] = ()
    unsettled: tuple[str, ...] = ()
    """What was seen at the end of the record, and may or may not be a fault."""

    def remarks(self, run: Run) -> list[str]:
        remarks = list(self.unrecorded)
        if self.masks:
            remarks.append(
                f"Not blamed: -inf that acts as a mask, in {_descriptions.some(self.masks)}."
            )
        if self.overflow_steps:
            where = run.steps_words(self.overflow_steps)
            remarks.append(f"Not blamed: gradients that overflowed and did no harm, at {where}.")
        return remarks


def first_nonfinite(trial: Trial, *, ignore: Patterns = None) -> NonFinite | None:
    """The first recorded tensor, in order of execution on any worker, that held NaN or Inf.

    Deliberate -inf masks and the overflows that a loss scaler absorbs are passed over. Signs of a
    fault that have no tensor to blame, and rows that could not be examined, give a `TeventWarning`.

    Args:
        trial: The run.
        ignore: Patterns of names that may be non-finite, such as a best score that starts at Inf.

    Returns:
        The tensor and what is known of its origin, or None if there is none to blame.

    Example:
        >>> with tevent.Hook("runs/nan") as hook:
        ...     hook.save_tensor("logits", np.array([1.0, np.nan]))
        >>> first_nonfinite(tevent.create_trial("runs/nan")).headline
        'logits held 1 NaN among 2 values at step 0 on worker_0.'
    """
    found = examine(trial, ignore)
    uncounted = (
        f"{found.uncounted_rows:,} rows have no counts of NaN and Inf, and were not examined."
    )
    for sign in [uncounted] * bool(found.uncounted_rows) + [*found.unrecorded, *found.unsettled]:
        warnings.warn(sign, TeventWarning, stacklevel=2)
    return found.first


def examine(trial: Trial, ignore: Patterns = None, since: int = 0) -> Examination:
    """Examines each stretch between seams by itself, up to the first with a tensor to blame.
    `since` is 0, or the seam at which to begin."""
    run, is_chosen = run_of(trial).refresh(), chooser(ignore=ignore)
    captures = Captures(run, _COLUMNS)
    found = Examination(captures=tuple(captures.made))
    scaler_names = list(filter(is_chosen, (STEP_SKIPPED, LOSS_SCALE)))
    for start, end in itertools.pairwise([since, *(s for s in run.seams() if s > since), math.inf]):
        stretch = start, end - 1
        scaler_rows = run.read(["step", "name", "max"], scaler_names, stretch)
        # Most runs hold nothing non-finite, and three columns are enough to show that.
        pieces = run.scan(NONFINITE_COUNTS, steps=stretch)
        if any(rows.nonfinite().any() or not rows["counted"].all() for rows in pieces):
            unsaved = [row for row in captures.offenders if start <= row["step"][0] < end]
            _judge(found, Survey(run, unsaved, is_chosen, stretch), scaler_rows)

        before = found.first.step if found.first else end
        found.unrecorded += tuple(
            f"{made.tensor} held NaN or Inf at {run.step_words(made.step)}, at which it was not "
            "recorded."
            for made in captures.uncounted
            if start <= made.step < before and is_chosen(made.tensor or "")
        )
        _note_last_skips(found, run, scaler_rows, before)
        if found.first:
            break
    return found


def _note_last_skips(found: Examination, run: Run, scaler_rows: Rows, before: float) -> None:
    """Adds a sentence if the stretch ends in skipped updates that began before that step."""
    scaler = LossScaler()
    for step in scaler.read(scaler_rows):
        scaler.follow(step)
    if len(skips := scaler.skips) < PERSISTENT or skips[0] >= before:
        return
    since = run.step_words(skips[0])
    if scaler.is_stuck():
        began = f"That began at {since}, whose non-finite gradients were not recorded."
        found.unrecorded += (f"{STUCK.format(len(skips))} {began}",)
    else:
        found.unsettled += (
            f"Not blamed: the loss scaler skipped its last {len(skips)} updates, from {since} "
            "on. The record ends before it shows whether the scaler recovers.",
        )


def _judge(found: Examination, survey: Survey, scaler_rows: Rows) -> None:
    """Adds the stretch's first fault, if it has one, and what was passed over before it."""
    fault = first_fault(survey.flags, scaler_rows, survey.suggests_scaler)
    fault_step = math.inf if fault.step is None else fault.step
    stray = survey.first_stray_step(fault_step)
    step = fault_step if stray is None else stray
    masked = {name for name, onset in survey.masks.first_masked.items() if onset < step}
    found.overflow_steps += tuple(overflow for overflow in fault.overflows if overflow < step)
    found.uncounted_rows += survey.uncounted_rows
    if step < math.inf:
        workers = _judged_rows(survey, step, fault_step)
        blamed = [row for rows in workers.values() for row in rows if row["blamed"]]
        # Gradients that the scaler threw away matter only if nothing else is wrong with the step.
        skipped = scaler_rows.named(STEP_SKIPPED)
        discarded = step in fault.overflows or step in skipped["step"][skipped["max"] > 0]
        if discarded and not all(row["gradient"] for row in blamed):
            for row in blamed:
                row["blamed"] = not row["gradient"]
        culprits = earliest(workers, "blamed")
        worker, reason = culprits[0]["worker"], None
        if reblamed := reblame_parameters(survey, workers[worker], culprits[0]):
            culprits, reason = [reblamed[0]], reblamed[1]
        suspect = Suspect(survey, workers, culprits)
        origin, notes = ("unknown", [reason]) if reason else suspect.origin()
        if hidden := unseen([survey.run], int(step), worker):
            notes += [*hidden, _TO_SEE_MORE]
        if fault.remark and culprits[0]["gradient"]:
            notes.append(fault.remark)
        masked.update(row["name"] for row in suspect.before if row["maybe_mask"])
        found.first = NonFinite(
            **{field: culprits[0][field] for field in _ROW_FIELDS},
            origin=origin,
            module=None if culprits[0].get("of_no_layer") else suspect.module,
            inputs_finite=suspect.inputs_finite,
            history=suspect.history,
            notes=(*notes, *suspect.growth()),
            train_step=survey.run.steps.train_step(int(step)),
        )
    found.masks = tuple(sorted({*found.masks, *masked}))


def _judged_rows(survey: Survey, step: float, fault_step: float) -> dict[str, list[Row]]:
    """The rows of one step by worker, each with its signs and whether it is `blamed`."""
    unsaved = (row.arrow() for row in survey.unsaved if row["step"][0] == step)
    table = survey.run.read(_COLUMNS, steps=(step, step)).followed_by(*unsaved).without_captures()
    table = table.take(table.map("name", survey.is_chosen))
    signs = {"gradient": table.where(is_gradient), **vars(Signs(table))}
    workers = by_worker(table, _ROW_FIELDS, bool(survey.run.strides()), **signs)

    doubtful = {
        row["name"]
        for rows in workers.values()
        for row in rows
        if row["doubtful"] or (row["maybe_mask"] and survey.was_plain(row["name"], step))
    }
    strays = {name for name in doubtful if not survey.is_mask(name, fault_step)}
    for rows in workers.values():
        for at, row in enumerate(rows):
            row["blamed"] = row["nonfinite"] and not row["maybe_mask"]
            if row["maybe_mask"] and row["name"] in strays:
                has_no_past = survey.masks.first_seen[row["name"]] == step == fault_step
                row["blamed"] = not (has_no_past and _is_absorbed(row, rows[at + 1 :]))
    return workers


def _is_absorbed(row: Row, later: list[Row]) -> bool:
    """Whether a -inf in a tensor's first record did no harm: a later layer is finite again."""
    if row["kind"] == "parameter":
        return bool(row["additive_mask"])
    for other in later:
        if other["nonfinite"] and not other["maybe_mask"]:
            break
        if other["kind"] in ("output", "loss", "custom") and not other["nonfinite"]:
            return True
    return False
