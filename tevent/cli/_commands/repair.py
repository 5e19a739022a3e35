"""`tevent repair`."""

from __future__ import annotations

import dataclasses

import click

import tevent
from tevent.cli._output import json_option, print_json, print_lines, progress


@click.command("repair")
@click.argument("run")
@click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
@json_option
def command(run: str, dry_run: bool, as_json: bool) -> None:
    """Publish what dead writers left behind, and remove orphans.

    Refuses a run that is still being written. Exits with 1 if something could not be mended, and
    2 if it could not run.
    """
    with progress("Repairing"):
        done = tevent.repair(run, dry_run)
    if as_json:
        print_json(dataclasses.asdict(done))
    else:
        verbs = (
            ("would send", "would publish", "would remove")
            if dry_run
            else ("sent", "published", "removed")
        )
        actions = zip(verbs, (done.sent, done.published, done.removed), strict=True)
        lines = [f"{verb} {path}" for verb, paths in actions for path in paths]
        print_lines([*(lines or ["nothing to do"]), *(f"cannot mend: {why}" for why in done.left)])
    raise SystemExit(1 if done.left else 0)
