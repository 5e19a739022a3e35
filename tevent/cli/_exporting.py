"""The work of `tevent export`: a step's values as a .npz file, or a run for TensorBoard."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import tempfile
import urllib.parse
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent._default_names import default_board, default_file, stamp_of
from tevent._extras import require
from tevent._store.files.folder import RunFolder
from tevent._store.read.path_hints import enclosing_run
from tevent._store.read.values import has_value
from tevent._tensorboard import destination
from tevent.cli._choosing import chosen_step, chosen_train_step
from tevent.cli._output import CannotRun, print_notice, progress
from tevent.cli._stored_values import Parts, batches_by_name, in_pieces, sizes_by_name
from tevent.config._modes import ModeKeys
from tevent.trials._descriptions import counted, size, some
from tevent.trials._run import Run, Subset
from tevent.trials.trial import Trial, run_of

Result = tuple[dict[str, Any], list[str]]
"""What was written, as JSON and as lines."""

_HOW_TO_KEEP = "ReductionConfig(save_raw_tensor=True) keeps them beside the statistics"
_LONGEST_NAME_BYTES = 0xFFFF
_WRITE_ELEMENTS = 1 << 18
# Characters that could lead out of a folder when the file is unzipped, the dot of a final ".npy",
# which numpy.load would strip from the key, and the # that marks an earlier batch.
_UNSAFE = re.compile(
    r"[%\\]|^/|(?<=/)/|/\Z|(?:^|(?<=/))\.(?=\.?(?:/|\Z))|(?<=^[A-Za-z]):|\.(?=npy\Z)|#(?=\d+\Z)"
)


def in_numpy_dtype(value: NDArray[Any]) -> NDArray[Any]:
    """bfloat16 and the 8-bit floats become float32, which holds each of their values exactly."""
    return value if value.dtype.type.__module__ == "numpy" else value.astype(np.float32)


def _file_stem(trial: Trial) -> str:
    return re.sub(r"[^\w.-]", "_", trial.name).lstrip(".-")[:50] or "run"


def steps_to_export(
    trial: Trial, subset: Subset, step: int | None, train_step: int | None
) -> list[int]:
    """The global steps that an option chooses, or else the last step with values, preferably of
    more than losses and scalars."""
    run = run_of(trial)
    if train_step is not None:
        return chosen_train_step(run, subset, train_step, "the run")
    if step is not None:
        own, saved = (steps.tolist() for steps in run.steps.of_mode(subset.mode))
        return [saved[own.index(chosen_step(step, own, "the run", subset.mode))]]
    last, last_tensor = -1, -1
    earlier, count = run.saved_steps(subset.mode), 1
    while len(earlier) and last_tensor < 0:  # back from the end, in ever longer stretches
        bounds = int(earlier[-count:][0]), int(earlier[-1])
        for rows in subset.scan(run, ["step", "kind", "data", "blob"], bounds):
            inline, blob = (c.is_valid().to_numpy() for c in rows.arrow("data", "blob").columns)
            kept = rows.take(inline | blob)
            last = int(kept["step"].max(initial=last))
            tensors = kept["step"][~kept.of_kind("scalar", "loss")]
            last_tensor = int(tensors.max(initial=last_tensor))
        earlier, count = earlier[:-count], 4 * count
    if last < 0:
        raise CannotRun(f"there are no values to export; {_HOW_TO_KEEP}")
    return [last_tensor if last_tensor >= 0 else last]


@contextlib.contextmanager
def _npz_path(out: str | None, default_stem: str, stamp: bytes) -> Iterator[str]:
    """Gives the file that `out` names, or else a default name in the folder `out`."""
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


@contextlib.contextmanager
def _new_archive(path: str, comment: bytes) -> Iterator[zipfile.ZipFile]:
    """Gives a zip file that appears whole at `path`, unless the block raises."""
    path = os.path.realpath(path)
    with tempfile.TemporaryDirectory(".tmp", ".tevent-", os.path.dirname(path)) as staging:
        with zipfile.ZipFile(f"{staging}/archive", "x") as archive:
            archive.comment = comment
            yield archive
        os.replace(f"{staging}/archive", path)


def _add_array(
    archive: zipfile.ZipFile, run: Run, parts: Parts, batch: int | None = None
) -> dict[str, Any]:
    """Stores an array so that plain NumPy loads it. Returns what `--json` says of it."""
    shape, pieces = in_pieces(run, parts, os.path.dirname(archive.filename or ""))
    name, value = parts[0]["name"], next(pieces)
    key = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)
    key = "".join(c if c.isprintable() else urllib.parse.quote(c) for c in key)
    key += "" if batch is None else f"#{batch}"
    member, stored = zipfile.ZipInfo(f"{key}.npy"), in_numpy_dtype(value[:0])
    if len(member.filename.encode()) > _LONGEST_NAME_BYTES:
        raise CannotRun(f"the name {name[:40]!r}... is too long for a .npz file; use --regex")
    member.comment, member.external_attr = value.dtype.name.encode(), 0o644 << 16
    with archive.open(member, "w", force_zip64=True) as file:
        header = np.lib.format.header_data_from_array_1_0(stored) | {"shape": tuple(shape)}
        np.lib.format.write_array_header_1_0(file, header)
        for piece in itertools.chain([value], pieces):
            for at in range(0, len(piece), _WRITE_ELEMENTS):
                file.write(in_numpy_dtype(piece[at : at + _WRITE_ELEMENTS]).tobytes())
    dtype = "string" if stored.dtype.kind == "U" else value.dtype.name
    widened = stored.dtype != value.dtype
    return {"name": name, "key": key, "shape": shape, "dtype": dtype, "widened": widened}


def _add_tensor(archive: zipfile.ZipFile, run: Run, batches: list[Parts]) -> dict[str, Any]:
    """Stores one name's last value, and those of the earlier batches that its statistics cover."""
    *earlier, last = batches
    written = _add_array(archive, run, last)
    keys = [
        _add_array(archive, run, parts, batch)["key"]
        for batch, parts in enumerate(earlier)
        if all(map(has_value, parts))
    ]
    labels = {column: last[0][column] for column in ("train_step", "layer", "layer_type")}
    return {**written, **labels, "earlier_batches": keys}


def export_step(trial: Trial, subset: Subset, steps: list[int], out: str | None) -> Result:
    """Writes the values of one step, or of the global steps that make one train step, as a .npz
    file."""
    run, mode = run_of(trial), subset.mode
    step = steps[-1] if mode is ModeKeys.GLOBAL else run.steps.mode_and_step(steps[-1])[1]
    prefix = "" if mode is ModeKeys.GLOBAL else f"{mode.name.lower()}-"
    stem, stamp = f"{_file_stem(trial)}-{prefix}step-{step}", stamp_of([trial])
    where, train_step = run.step_words(steps[-1]), run.steps.train_step(steps[-1])
    if len(steps) > 1:
        where = f"train step {train_step} (global steps {steps[0]} to {steps[-1]})"
    if not (sizes := sizes_by_name(run, subset, steps)):
        raise CannotRun(f"none of those tensors was saved at {where}")

    written, without_values, partial = [], [], []
    with (
        _npz_path(out, stem, stamp) as path,
        progress("Exporting", len(sizes)) as advance,
        _new_archive(path, stamp) as archive,
    ):
        for name, batches in batches_by_name(run, subset, steps, sizes):
            if not all(batches):
                partial.append(name)
            elif all(map(has_value, batches[-1])):
                written.append(_add_tensor(archive, run, batches))
            else:
                without_values.append(name)
            advance()
        if partial and not written:
            raise CannotRun(f"{where} lacks shards of {some(partial)}; --worker exports one")
        if not written:
            raise CannotRun(f"{where} has no values of {some(list(sizes))}; {_HOW_TO_KEEP}")
    if step not in trial.steps(mode):
        print_notice(f"Warning: {where} has not ended, so it may lack tensors")

    amount = f"{counted(len(written), 'tensor')} of {where}"
    widened = [f"{t['name']} ({t['dtype']})" for t in written if t["widened"]]
    batched = [t["name"] for t in written if t["earlier_batches"]]
    notes = {
        "with earlier batches, as NAME#0, NAME#1 and so on": batched,
        "widened to float32, exactly": widened,
        "renamed": [f"{t['name']} to {t['key']}" for t in written if t["key"] != t["name"]],
        "left out, since no values were kept": without_values,
        "left out, since shards are missing": partial,
    }
    lines = [f"wrote {amount} to {path} ({size(os.path.getsize(path))})"]
    lines += [f"{note}: {some(items)}" for note, items in notes.items() if items]
    place = {"path": path, "train_step": train_step, "step": step}
    left_out = {"without_values": without_values, "missing_shards": partial}
    return {**place, "tensors": written, **left_out}, lines


def export_board(trial: Trial, statistics: Sequence[str], axis: str, out: str | None) -> Result:
    """Converts a whole run, into `out` or else a folder named after the run."""
    require("tensorboard", extra="tensorboard")
    from tevent._tensorboard.conversion import Conversion, Tally
    from tevent._tensorboard.tags import Roles

    reader, tally, roles = run_of(trial).reader, Tally(), Roles(run_of(trial))
    if axis == "train_step" and not run_of(trial).steps.has_train_steps:
        raise CannotRun(f"{trial.path} has steps without a train step; leave out --axis")
    if trial.status == "running":
        print_notice("Warning: the run is still being written; this converts what it holds so far")
    unnamed = default_board(f"{_file_stem(trial)}-tensorboard", trial)
    with contextlib.nullcontext(out) if out else unnamed as out:
        folder = destination(trial.path, True, out)
        assert folder is not None
        with progress("Converting", sum(seq + 1 for seq in reader.visible.values())) as advance:
            for writer in reader.roster.writers:
                Conversion(reader, writer, folder, statistics, tally, axis, roles).catch_up(advance)

    shown, skipped = RunFolder(out).url, sorted(tally.statistics_only)
    amount = f"{counted(tally.scalars, 'scalar')} and {counted(tally.histograms, 'histogram')}"
    lines = [f"wrote {amount} to {shown}"]
    if skipped:
        hint = "" if statistics else "; --statistic charts their statistics"
        lines.append(f"no histogram, since only statistics were kept: {some(skipped)}{hint}")
    counts = {"scalars": tally.scalars, "histograms": tally.histograms}
    return {"path": shown, **counts, "without_values": skipped}, lines
