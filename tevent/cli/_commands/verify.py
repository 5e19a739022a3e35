"""`tevent verify`."""

from __future__ import annotations

import dataclasses

import click

import tevent
from tevent.cli._output import json_option, print_result, progress


@click.command("verify")
@click.argument("run")
@json_option
def command(run: str, as_json: bool) -> None:
    """Check every file, row and kept value of a run.

    Exits with 0 if all is sound, 1 if there are problems, and 2 if it could not check.
    """
    with progress("Verifying"):
        found = tevent.verify(run)
    verdict = "sound" if found.ok else f"{len(found.problems)} problems"
    counts = f"{found.files} files, {found.rows} rows, {found.blobs} blobs"
    notes = (f"note: {note}" for note in found.notes)
    lines = [*found.problems, *notes, f"{found.status} run, {counts}: {verdict}"]
    print_result(as_json, {**dataclasses.asdict(found), "ok": found.ok}, lines)
    raise SystemExit(0 if found.ok else 1)
