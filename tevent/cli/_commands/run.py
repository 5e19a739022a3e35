"""`tevent run`."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
from typing import Any

import click

from tevent.cli._output import CannotRun


def _budget(context: click.Context, option: click.Parameter, text: str) -> float | None:
    try:
        return None if text.lower() == "none" else float(text.rstrip("%")) / (100 ** ("%" in text))
    except ValueError:
        raise click.BadParameter(f"{text!r} is none of 0.02, 2% and none") from None


def _python() -> list[str]:
    """This interpreter with its options, such as the -u that torchrun gives."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise CannotRun("tevent run needs a Python without -E, -I and -S")
    options = sys.orig_argv[1 : -len(sys.argv)]
    return [sys.executable, *(options[:-1] if options[-1:] in (["-m"], ["-c"]) else options)]


def _program(target: str, is_module: bool) -> list[str]:
    if is_module:
        return [*_python(), "-m", target]
    is_script = target.endswith((".py", ".pyc", ".pyz", ".zip"))
    if not is_script and (program := shutil.which(target)):
        return [program]
    if not os.path.exists(target):
        raise CannotRun(f"there is no script or command {target!r}")
    return [*_python(), target]


def _prepare(out_dir: str | None, options: dict[str, Any]) -> None:
    """Checks the options, and leaves them where each Python that starts from here finds them."""
    from tevent._autowatch import OPTIONS, SITE
    from tevent._autowatch.finding import is_disabled, settings

    named = settings(**options).arguments.get("out_dir")
    if is_disabled():
        return
    if out_dir := out_dir or named or os.environ.get("TEVENT_DIR"):  # the script may change folder
        absolute = os.path.abspath(os.path.expanduser(out_dir))
        os.environ["TEVENT_DIR"] = out_dir if "://" in out_dir else absolute
    os.environ[OPTIONS] = json.dumps({**options, "pid": os.getpid()})
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SITE, os.environ.get("PYTHONPATH")]))


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.option("--out-dir", help="The run's folder. By default a new one under ./tevent-runs.")
@click.option(
    "--budget",
    default="0.02",
    callback=_budget,
    help="The share of the training time that recording may take: 0.02, 2% or none.",
)
@click.option("--rule", "rules", multiple=True, help="A rule to run inside training. Repeatable.")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="A JSON or YAML file of the hook's arguments.",
)
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(
    is_module: bool, out_dir: str | None, script: str, arguments: tuple[str, ...], **options: Any
) -> None:
    """Run a training script, and record it as tevent.watch would.

    SCRIPT may also be a command that starts Python, such as torchrun. It takes this process's
    place, so the exit status, the signals and the terminal are its own.
    """
    program = _program(script, is_module)
    _prepare(out_dir, options)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores, and exec would pass on
        signal.signal(number, signal.SIG_DFL)
    os.execv(program[0], [*program, *arguments])
