"""`tevent repair`."""

from __future__ import annotations

import click

import tevent
from tevent.cli._output import json_option, print_result, progress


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
    actions = [
        ("would send" if dry_run else "sent", done.sent),
        ("would publish" if dry_run else "published", done.published),
        ("would remove" if dry_run else "removed", done.removed),
    ]
    lines = [f"{verb} {path}" for verb, paths in actions for path in paths] or ["nothing to do"]
    print_result(as_json, done, [*lines, *(f"cannot mend: {why}" for why in done.left)])
    raise SystemExit(1 if done.left else 0)
