"""`tevent compact`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

import tevent
from tevent.cli._output import json_option, print_result, progress
from tevent.config import _retention

if TYPE_CHECKING:
    from tevent._retention.compaction import Compaction


@click.command("compact")
@click.argument("run")
@click.option("--size", metavar="SIZE", help="The most that the run may take, such as 10GB.")
@click.option("--age", metavar="AGE", help="How much of its end stays whole, such as 7d or 12h.")
@click.option(
    "--value-steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="Keep each tensor's values only for the last N steps that have them.",
)
@click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
@json_option
def command(
    run: str,
    size: str | None,
    age: str | None,
    value_steps: int | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Join a run's small files, and thin its older steps if a limit is given.

    Without a limit no row is removed. The job may still be running. Exits with 1 if the size could
    not be met, and 2 if it could not run.
    """
    limits = _retention.Retention(
        None if size is None else _retention.size(size, "--size"),
        None if age is None else _retention.age(age, "--age"),
        value_steps,
    )
    with progress("Compacting"):
        done = tevent.compact(run, limits, dry_run)
    print_result(as_json, done, [*_lines(done, dry_run), *done.left])
    raise SystemExit(1 if done.left else 0)


def _lines(done: Compaction, dry_run: bool) -> Iterator[str]:
    from tevent.trials._descriptions import counted, size, some

    if not (done.replaced or done.removed):
        yield f"nothing to do: the run takes {size(done.bytes_after)}"
        return
    remove, rewrite = ("would remove", "would rewrite") if dry_run else ("removed", "rewrote")
    if done.rows_removed:
        yield (
            f"{remove} {counted(done.rows_removed, 'row')} from before step "
            f"{done.thinned_before:,}; each name keeps its extremes in every {done.window:,} steps"
        )
    if done.values_removed or done.removed:
        files = f", and {counted(len(done.removed), 'file')} of tensors/" if done.removed else ""
        rows = counted(done.values_removed, "row")
        yield f"{remove} the values of {rows}{files}"
    if done.whole:
        yield f"steps that stay whole: {some([f'{first} to {last}' for first, last in done.whole])}"
    yield f"{rewrite} {counted(len(done.replaced), 'event file')}"
    yield f"{size(done.bytes_before)} before, {'about ' * dry_run}{size(done.bytes_after)} after"
