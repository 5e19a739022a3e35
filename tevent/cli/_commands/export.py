"""`tevent export`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from tevent._default_names import default_board, default_file, stamp_of
from tevent._extras import require
from tevent.cli import _choosing
from tevent.cli._opening import open_snapshot
from tevent.cli._output import (
    CannotRun,
    json_option,
    print_json,
    print_lines,
    print_notice,
    progress,
)
from tevent.config._modes import ModeKeys
from tevent.exceptions import ShardsMissing, StepNotYetAvailable, TensorUnavailableForStep

if TYPE_CHECKING:
    from tevent.trials._run import Subset
    from tevent.trials.trial import Trial

_HOW_TO_KEEP = "ReductionConfig(save_raw_tensor=True) keeps them beside the statistics"

Result = tuple[dict[str, Any], list[str]]
"""What was written, as JSON and as lines."""


@click.command("export")
@click.argument("run")
@click.argument("out", required=False)
@click.option("--step", type=int, help="By default, the last that kept a tensor's values.")
@_choosing.regex_option
@_choosing.collection_option
@_choosing.mode_option
@_choosing.worker_option
@click.option("--tensorboard", is_flag=True, help="Convert the whole run, into the folder OUT.")
@click.option(
    "--statistic",
    "statistics",
    type=_choosing.STATISTICS,
    multiple=True,
    help="With --tensorboard: chart this for every tensor too. Repeatable.",
)
@json_option
def command(
    run: str,
    out: str | None,
    step: int | None,
    regex: tuple[str, ...],
    collection: str | None,
    mode: ModeKeys,
    worker: str | None,
    tensorboard: bool,
    statistics: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write the values kept at one step as a .npz file, or the whole run for TensorBoard.

    OUT is by default named after the run, in the current folder, with a number if that name is
    another run's. With --mode, steps are counted as that mode counts them.
    """
    if tensorboard:
        if step is not None or regex or collection or worker or mode is not ModeKeys.GLOBAL:
            raise click.UsageError("--tensorboard converts every step, tensor, mode and worker")
        trial = open_snapshot(run)
        unnamed = default_board(f"{_file_stem(trial)}-tensorboard", trial)
        with contextlib.nullcontext(out) if out else unnamed as folder:
            document, lines = _for_tensorboard(trial, folder, statistics)
    else:
        if statistics:
            raise click.UsageError("--statistic needs --tensorboard")
        with progress("Reading"):
            trial = open_snapshot(run)
            subset = _choosing.chosen_subset(trial, mode, worker, regex, collection)
            step = _step_to_export(trial, subset, step)
        document, lines = _as_npz(trial, subset, step, out)
    if as_json:
        print_json(document)
    else:
        print_lines(lines)


def _file_stem(trial: Trial) -> str:
    return re.sub(r"[^\w.-]", "_", trial.name).lstrip(".-")[:50] or "run"


def _step_to_export(trial: Trial, subset: Subset, wanted: int | None) -> int:
    from tevent.trials.trial import run_of

    if wanted is not None:
        saved = trial.steps(subset.mode, show_incomplete_steps=True)
        return _choosing.chosen_step(wanted, saved, "the run", subset.mode)
    column = subset.step_column
    # Scalars and losses are kept at many steps that hold nothing else.
    last = {True: -1, False: -1}
    for rows in subset.scan(run_of(trial), [column, "kind", "data", "blob"]):
        inline, blob = (c.is_valid().to_numpy() for c in rows.arrow("data", "blob").columns)
        kept = rows.take(inline | blob)
        for is_minor in last:
            steps = kept[column][kept.of_kind("scalar", "loss") == is_minor]
            last[is_minor] = int(steps.max(initial=last[is_minor]))
    if max(last.values()) < 0:
        raise CannotRun(f"there are no values to export; {_HOW_TO_KEEP}")
    return last[False] if last[False] >= 0 else last[True]


@contextlib.contextmanager
def _npz_path(out: str | None, default_stem: str, stamp: bytes) -> Iterator[str]:
    from tevent._store.files.folder import RunFolder
    from tevent._store.read.path_hints import enclosing_run

    if out and "://" in out:
        raise CannotRun("a .npz file is written to a local path, not to a URL")
    out = os.path.expanduser(out or "")
    is_named = bool(out) and not os.path.isdir(out)
    stem = os.path.join(out, default_stem)
    path = out if is_named else f"{stem}.npz"
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise CannotRun(f"cannot write {path}: there is no folder {folder}")
    if is_named and os.path.exists(path) and not os.path.isfile(path):
        raise CannotRun(f"cannot write {path}: it is not a regular file")
    if run := enclosing_run(RunFolder(path)):
        raise CannotRun(f"cannot write {path}: that folder holds only the files of the run {run}")
    with contextlib.nullcontext(path) if is_named else default_file(stem, ".npz", stamp) as path:
        yield path


def _as_npz(trial: Trial, subset: Subset, step: int, out: str | None) -> Result:
    from tevent.cli._npz import in_numpy_dtype, key_of, new_archive
    from tevent.trials._descriptions import counted, size, some
    from tevent.trials.trial import run_of

    mode = subset.mode
    prefix = "" if mode is ModeKeys.GLOBAL else f"{mode.name.lower()}-"
    stem, stamp = f"{_file_stem(trial)}-{prefix}step-{step}", stamp_of([trial])
    at = trial.global_step(mode, step)
    assert at is not None
    run_of(trial).reader.steps = at, at  # or each tensor would index its whole history
    pieces = subset.scan(run_of(trial), ["name"])
    names = sorted({name for piece in pieces for name in piece.distinct("name")})
    if not names:
        raise CannotRun(f"none of those tensors was saved at step {step}")

    written, without_values, partial = [], [], []
    with (
        _npz_path(out, stem, stamp) as path,
        progress("Exporting", len(names)) as advance,
        new_archive(path, stamp) as add,
    ):
        for name in names:
            try:
                value = trial.tensor(name).value(step, mode, subset.worker)
            except (ShardsMissing, StepNotYetAvailable):
                partial.append(name)
            except TensorUnavailableForStep:
                without_values.append(name)
            else:
                add(name, value)
                stored = in_numpy_dtype(value.reshape(-1)[:0]).dtype
                written.append(
                    {
                        "name": name,
                        "key": key_of(name),
                        "shape": value.shape,
                        "dtype": "string" if stored.kind == "U" else value.dtype.name,
                        "widened": stored != value.dtype,
                    }
                )
            advance()
        if partial and not written:
            raise CannotRun(f"step {step} lacks shards of {some(partial)}; --worker exports one")
        if not written:
            raise CannotRun(f"step {step} has no values of {some(names)}; {_HOW_TO_KEEP}")
    if step not in trial.steps(mode):
        print_notice(f"Warning: step {step} has not ended, so it may lack tensors")

    amount = f"{counted(len(written), 'tensor')} of step {step}"
    notes = {
        "widened to float32, exactly": [
            f"{t['name']} ({t['dtype']})" for t in written if t["widened"]
        ],
        "renamed": [f"{t['name']} to {t['key']}" for t in written if t["key"] != t["name"]],
        "left out, since no values were kept": without_values,
        "left out, since shards are missing": partial,
    }
    lines = [f"wrote {amount} to {path} ({size(os.path.getsize(path))})"]
    lines += [f"{note}: {some(items)}" for note, items in notes.items() if items]
    left_out = {"without_values": without_values, "missing_shards": partial}
    return {"path": path, "step": step, "tensors": written, **left_out}, lines


def _for_tensorboard(trial: Trial, out: str, statistics: tuple[str, ...]) -> Result:
    require("tensorboard", extra="tensorboard")
    from tevent._store.files.folder import RunFolder
    from tevent._tensorboard import destination
    from tevent._tensorboard.conversion import Conversion, Tally
    from tevent.trials._descriptions import counted, some
    from tevent.trials.trial import run_of

    folder, reader, tally = destination(trial.path, True, out), run_of(trial).reader, Tally()
    assert folder is not None
    if trial.status == "running":
        print_notice("Warning: the run is still being written; this converts what it holds so far")
    with progress("Converting", sum(seq + 1 for seq in reader.visible.values())) as advance:
        for writer in reader.roster.writers:
            Conversion(reader, writer, folder, statistics, tally).catch_up(advance)

    shown, skipped = RunFolder(out).url, sorted(tally.statistics_only)
    amount = f"{counted(tally.scalars, 'scalar')} and {counted(tally.histograms, 'histogram')}"
    lines = [f"wrote {amount} to {shown}"]
    if skipped:
        hint = "" if statistics else "; --statistic charts their statistics"
        lines.append(f"no histogram, since only statistics were kept: {some(skipped)}{hint}")
    counts = {"scalars": tally.scalars, "histograms": tally.histograms}
    return {"path": shown, **counts, "without_values": skipped}, lines
