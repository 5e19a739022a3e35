"""The options that choose tensors, steps and workers, and their checks against a run."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tevent.cli._output import CannotRun
from tevent.config._modes import ALLOWED_MODE_NAMES, ModeKeys
from tevent.config._spelling import did_you_mean

if TYPE_CHECKING:
    from tevent.trials._run import Subset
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


def chosen_step(wanted: int, saved: Sequence[int], what: str, mode: ModeKeys) -> int:
    """Checks that `wanted` is in the sorted list `saved`. A negative one counts from its end."""
    within = "" if mode is ModeKeys.GLOBAL else f" of mode {mode.name}"
    if not saved:
        raise CannotRun(f"{what} has no saved step{within}")
    if -len(saved) <= wanted < 0:
        return saved[wanted]
    at = bisect.bisect_left(saved, wanted)
    if at < len(saved) and saved[at] == wanted:
        return wanted
    nearest = " and ".join(map(str, saved[max(at - 1, 0) : at + 1]))
    raise CannotRun(f"{what} was not saved at step {wanted}{within}; nearest saved: {nearest}")
