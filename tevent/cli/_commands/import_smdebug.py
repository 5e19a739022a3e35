"""`tevent import-smdebug`."""

from __future__ import annotations

import click

from tevent.cli._output import json_option, print_result, progress


@click.command("import-smdebug")
@click.argument("src")
@click.argument("dst")
@json_option
def command(src: str, dst: str, as_json: bool) -> None:
    """Convert SRC, a folder that smdebug wrote, into the new run DST. Either may be a URL.

    All that is sound is imported. Exits with 0 if that was everything, 1 if something was damaged
    or missing, and 2 if it could not run.
    """
    from tevent._smdebug_import.convert import convert
    from tevent.trials._descriptions import counted

    with progress("Importing") as advance:
        done = convert(src, dst, advance)
    lines = [f"{old} is now {new}" for old, new in done.workers.items() if old != new]
    if not done.has_end_marker:
        lines.append("smdebug did not mark this job as ended, so it may have more steps")
    lines += [f"problem: {problem}" for problem in done.problems]
    rows = f"{done.rows} rows ({done.rows_with_values} with values)"
    lines += [f"imported {rows} of {done.steps} steps and {counted(len(done.workers), 'worker')}"]
    print_result(as_json, done, lines)
    raise SystemExit(1 if done.problems else 0)
