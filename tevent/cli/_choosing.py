"""The options that choose tensors, steps and workers, and their checks against a run."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tevent.cli._output import CannotRun, print_notice
from tevent.config._modes import ALLOWED_MODE_NAMES, ModeKeys
from tevent.config._spelling import did_you_mean

if TYPE_CHECKING:
    from tevent.trials._run import Run, Subset
    from tevent.trials.trial import Trial

# The statistics columns, listed here so that --help need not load the core.
STATISTICS = click.Choice(["mean", "std", "min", "max", "abs_mean", "abs_min", "abs_max", "l2"])

regex_option = click.option(
    "-r", "--regex", multiple=True, metavar="PATTERN", help="Only names that match. Repeatable."
)
collection_option = click.option(
    "-c", "--collection", metavar="NAME", help="Only this collection's tensors."
)
worker_option = click.option("--worker", metavar="NAME", help="Only this worker, such as worker_1.")
mode_option = click.option(
    "--mode",
    type=click.Choice(ALLOWED_MODE_NAMES, case_sensitive=False),
    default="GLOBAL",
    callback=lambda _context, _option, name: ModeKeys[name],
    help="Only this mode.",
)

AXES = click.Choice(["train_step", "step"])


def at_most_one(**options: object) -> None:
    """Refuses several of these options, whose names are given with _ for -."""
    given = [f"--{name.replace('_', '-')}" for name, value in options.items() if value is not None]
    if len(given) > 1:
        raise click.UsageError(f"give {given[0]} or {given[1]}, not both")


def chosen_subset(
    trial: Trial,
    mode: ModeKeys,
    worker: str | None,
    regex: Sequence[str] = (),
    collection: str | None = None,
) -> Subset:
    """The rows that the options choose. Raises `CannotRun` if the run has nothing like them."""
    from tevent.trials._run import Subset

    if worker is not None and worker not in trial.workers():
        raise CannotRun(f"the run has no worker {worker!r}{did_you_mean(worker, trial.workers())}")
    if mode is not ModeKeys.GLOBAL and mode not in trial.modes():
        raise CannotRun(f"the run has no step in mode {mode.name}")
    if not regex and collection is None:
        return Subset(None, mode, worker)
    if collection is not None:
        trial.collection(collection)  # raises if there is no such collection
    names = trial.tensor_names(regex=regex or None, collection=collection)
    if not names and regex:
        hint = did_you_mean(regex[0], trial.tensor_names())
        raise CannotRun(f"no tensor's name matches {' or '.join(map(repr, regex))}{hint}")
    if not names:
        raise CannotRun(f"collection {collection!r} holds no saved tensor")
    return Subset(names, mode, worker)


def chosen_step(
    wanted: int, saved: Sequence[int], what: str, mode: ModeKeys, noun: str = "step"
) -> int:
    """Checks that `wanted` is in the sorted list `saved`. A negative one counts from its end."""
    within = "" if mode is ModeKeys.GLOBAL else f" of mode {mode.name}"
    if not saved:
        raise CannotRun(f"{what} has no saved {noun}{within}")
    if -len(saved) <= wanted < 0:
        return saved[wanted]
    at = bisect.bisect_left(saved, wanted)
    if at < len(saved) and saved[at] == wanted:
        return wanted
    nearest = " and ".join(map(str, saved[max(at - 1, 0) : at + 1]))
    raise CannotRun(f"{what} was not saved at {noun} {wanted}{within}; nearest saved: {nearest}")


def require_train_steps(run: Run, instead: str) -> None:
    """Refuses a run that has steps, and no train step. `instead` names the options that work."""
    if len(steps := run.saved_steps()) and (run.steps.train_steps(steps) < 0).all():
        raise CannotRun(f"{run.url} was recorded without train steps; use {instead}")


def chosen_train_step(run: Run, subset: Subset, wanted: int, what: str) -> list[int]:
    """The global steps at which the subset was saved with that train step, in order.

    An evaluation shares its train step with the training step after it. The later mode is taken.
    """
    import numpy as np

    from tevent.trials._rows import MODES

    require_train_steps(run, "--step")
    columns, places = ("step", "mode", "train_step"), np.empty((3, 0), np.int64)
    for rows in subset.scan(run, columns):
        rows = rows.take(rows["train_step"] >= 0).last_of_each(*columns)
        places = np.hstack([places, [rows[column] for column in columns]])
    wanted = chosen_step(wanted, np.unique(places[2]).tolist(), what, subset.mode, "train step")
    steps, modes, _ = np.unique(places[:, places[2] == wanted], axis=1)
    for other in (MODES[code] for code in np.unique(modes[modes != modes[-1]])):
        option = "--step" if other is ModeKeys.GLOBAL else f"--mode {other.name.lower()}"
        print_notice(f"Train step {wanted} also has steps of mode {other.name}; see {option}")
    return list(steps[modes == modes[-1]].tolist())
