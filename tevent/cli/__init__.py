"""The `tevent` command."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator

import click

import tevent
from tevent.exceptions import SMDebugError

_json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class _CannotRun(click.ClickException):
    exit_code = 2


def _printable(text: str) -> str:
    """Names in a run are data, and must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(_printable(line))


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (SMDebugError, OSError, ImportError, ValueError) as error:
        raise _CannotRun(_printable(str(error))) from None


@click.group()
@click.version_option(tevent.__version__, prog_name="tevent")
def main() -> None:
    """Looks after recorded runs. RUN is a path or a URL such as s3://bucket/prefix."""


@main.command()
@click.argument("run")
@_json_option
def verify(run: str, as_json: bool) -> None:
    """Check every file, row and kept value of a run.

    Exits with 0 if all is sound, 1 if there are problems, and 2 if it could not check.
    """
    with _one_line_errors():
        found = tevent.verify(run)
    if as_json:
        click.echo(json.dumps({**dataclasses.asdict(found), "ok": found.ok}))
    else:
        verdict = "sound" if found.ok else f"{len(found.problems)} problems"
        counts = f"{found.files} files, {found.rows} rows, {found.blobs} blobs"
        _print([*found.problems, f"{found.status} run, {counts}: {verdict}"])
    raise SystemExit(0 if found.ok else 1)


@main.command()
@click.argument("run")
@click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
@_json_option
def repair(run: str, dry_run: bool, as_json: bool) -> None:
    """Publish what dead writers left behind, and remove orphans.

    Refuses a run that is still being written. Exits with 1 if something could not be mended, and
    2 if it could not run.
    """
    with _one_line_errors():
        done = tevent.repair(run, dry_run)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(done)))
    else:
        verbs = (
            ("would send", "would publish", "would remove")
            if dry_run
            else ("sent", "published", "removed")
        )
        actions = zip(verbs, (done.sent, done.published, done.removed), strict=True)
        lines = [f"{verb} {path}" for verb, paths in actions for path in paths]
        _print([*(lines or ["nothing to do"]), *(f"cannot mend: {why}" for why in done.left)])
    raise SystemExit(1 if done.left else 0)
