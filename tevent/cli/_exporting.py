"""The work of `tevent export`: a step's values as a .npz file, or a run for TensorBoard."""

from __future__ import annotations

import contextlib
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
from tevent._tensorboard import destination
from tevent.cli._choosing import chosen_step
from tevent.cli._output import CannotRun, print_notice, progress
from tevent.config._modes import ModeKeys
from tevent.exceptions import ShardsMissing, StepNotYetAvailable, TensorUnavailableForStep
from tevent.trials._descriptions import counted, size, some
from tevent.trials._run import Subset
from tevent.trials.trial import Trial, run_of

Result = tuple[dict[str, Any], list[str]]
"""What was written, as JSON and as lines."""

_HOW_TO_KEEP = "ReductionConfig(save_raw_tensor=True) keeps them beside the statistics"
_LONGEST_NAME_BYTES = 0xFFFF
# Characters that could lead out of a folder when the file is unzipped, and the dot of a final
# ".npy", which numpy.load would strip from the key.
_UNSAFE = re.compile(
    r"[%\\]|^/|(?<=/)/|/\Z|(?:^|(?<=/))\.(?=\.?(?:/|\Z))|(?<=^[A-Za-z]):|\.(?=npy\Z)"
)


def in_numpy_dtype(value: NDArray[Any]) -> NDArray[Any]:
    """bfloat16 and the 8-bit floats become float32, which holds each of their values exactly."""
    return value if value.dtype.type.__module__ == "numpy" else value.astype(np.float32)


def _file_stem(trial: Trial) -> str:
    return re.sub(r"[^\w.-]", "_", trial.name).lstrip(".-")[:50] or "run"


def step_to_export(trial: Trial, subset: Subset, wanted: int | None) -> int:
    """`wanted`, or else the last step with values, preferably of more than losses and scalars."""
    if wanted is not None:
        saved = trial.steps(subset.mode, show_incomplete_steps=True)
        return chosen_step(wanted, saved, "the run", subset.mode)
    column, last, last_tensor = subset.step_column, -1, -1
    for rows in subset.scan(run_of(trial), [column, "kind", "data", "blob"]):
        inline, blob = (c.is_valid().to_numpy() for c in rows.arrow("data", "blob").columns)
        kept = rows.take(inline | blob)
        last = int(kept[column].max(initial=last))
        last_tensor = int(kept[column][~kept.of_kind("scalar", "loss")].max(initial=last_tensor))
    if last < 0:
        raise CannotRun(f"there are no values to export; {_HOW_TO_KEEP}")
    return last_tensor if last_tensor >= 0 else last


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


def _add_array(archive: zipfile.ZipFile, name: str, value: NDArray[Any]) -> dict[str, Any]:
    """Stores an array so that plain NumPy loads it. Returns what `--json` says of it."""
    key = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)
    key = "".join(c if c.isprintable() else urllib.parse.quote(c) for c in key)
    member, stored = zipfile.ZipInfo(f"{key}.npy"), in_numpy_dtype(value)
    if len(member.filename.encode()) > _LONGEST_NAME_BYTES:
        raise CannotRun(f"the name {name[:40]!r}... is too long for a .npz file; use --regex")
    member.comment, member.external_attr = value.dtype.name.encode(), 0o644 << 16
    with archive.open(member, "w", force_zip64=True) as file:
        np.lib.format.write_array(file, stored, allow_pickle=False)
    dtype = "string" if stored.dtype.kind == "U" else value.dtype.name
    widened = stored.dtype != value.dtype
    return {"name": name, "key": key, "shape": value.shape, "dtype": dtype, "widened": widened}


def export_step(trial: Trial, subset: Subset, step: int, out: str | None) -> Result:
    """Writes the values of one step as a .npz file, holding one tensor in memory at a time."""
    mode = subset.mode
    prefix = "" if mode is ModeKeys.GLOBAL else f"{mode.name.lower()}-"
    stem, stamp = f"{_file_stem(trial)}-{prefix}step-{step}", stamp_of([trial])
    at = trial.global_step(mode, step)
    assert at is not None
    run_of(trial).reader.steps = at, at  # otherwise each tensor would index its whole history
    pieces = subset.scan(run_of(trial), ["name"])
    names = sorted({name for piece in pieces for name in piece.distinct("name")})
    if not names:
        raise CannotRun(f"none of those tensors was saved at step {step}")

    written, without_values, partial = [], [], []
    with (
        _npz_path(out, stem, stamp) as path,
        progress("Exporting", len(names)) as advance,
        _new_archive(path, stamp) as archive,
    ):
        for name in names:
            try:
                value = trial.tensor(name).value(step, mode, subset.worker)
                written.append(_add_array(archive, name, value))
            except (ShardsMissing, StepNotYetAvailable):
                partial.append(name)
            except TensorUnavailableForStep:
                without_values.append(name)
            advance()
        if partial and not written:
            raise CannotRun(f"step {step} lacks shards of {some(partial)}; --worker exports one")
        if not written:
            raise CannotRun(f"step {step} has no values of {some(names)}; {_HOW_TO_KEEP}")
    if step not in trial.steps(mode):
        print_notice(f"Warning: step {step} has not ended, so it may lack tensors")

    amount = f"{counted(len(written), 'tensor')} of step {step}"
    widened = [f"{t['name']} ({t['dtype']})" for t in written if t["widened"]]
    notes = {
        "widened to float32, exactly": widened,
        "renamed": [f"{t['name']} to {t['key']}" for t in written if t["key"] != t["name"]],
        "left out, since no values were kept": without_values,
        "left out, since shards are missing": partial,
    }
    lines = [f"wrote {amount} to {path} ({size(os.path.getsize(path))})"]
    lines += [f"{note}: {some(items)}" for note, items in notes.items() if items]
    left_out = {"without_values": without_values, "missing_shards": partial}
    return {"path": path, "step": step, "tensors": written, **left_out}, lines


def export_board(trial: Trial, statistics: Sequence[str], out: str | None) -> Result:
    """Converts a whole run, into `out` or else a folder named after the run."""
    require("tensorboard", extra="tensorboard")
    from tevent._tensorboard.conversion import Conversion, Tally

    reader, tally = run_of(trial).reader, Tally()
    if trial.status == "running":
        print_notice("Warning: the run is still being written; this converts what it holds so far")
    unnamed = default_board(f"{_file_stem(trial)}-tensorboard", trial)
    with contextlib.nullcontext(out) if out else unnamed as out:
        folder = destination(trial.path, True, out)
        assert folder is not None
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
