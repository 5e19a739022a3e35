"""The `tevent` command. Each subcommand is the `command` of a module, imported when it is run."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

import tevent
from tevent.cli._output import CannotRun, print_notice
from tevent.exceptions import SMDebugError

__all__ = ["main"]

_COMMANDS = {
    "run": "Run a training script, and record it.",
    "ls": "List a run's tensors, with their latest statistics.",
    "show": "Show one tensor's statistics by step, or one value.",
    "tail": "Follow a job as it runs.",
    "check": "Evaluate rules on a run.",
    "explain": "Say where a run went wrong.",
    "diff": "Find where two runs diverge.",
    "report": "Write an HTML report of one run or several.",
    "export": "Write a step's values as .npz, or a run for TensorBoard.",
    "import-smdebug": "Convert a folder that smdebug wrote.",
    "verify": "Check every file, row and kept value of a run.",
    "repair": "Publish what dead writers left behind.",
    "compact": "Join small files, and bound a run by size or age.",
    "bench": "Measure whether a folder or a bucket can keep up.",
    "doctor": "Check this installation and its GPU support.",
}

# The exit codes that a shell gives for SIGINT and SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if ctx.resilient_parsing:
                return None
            from tevent.config._spelling import did_you_mean  # --help need not load config

            ctx.fail(f"there is no command {cmd_name!r}{did_you_mean(cmd_name, _COMMANDS)}")
        module = importlib.import_module(f"{__name__}._commands.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        # click would exit with 1 for these errors, but 1 means that a command found something.
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: print_notice(f"Warning: {message}")
                return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:
            # Python flushes stdout once more as it exits, which must not fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_PIPE_CLOSED)
        except (SMDebugError, OSError, ImportError, ValueError) as error:
            raise CannotRun(str(error)) from None

    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> NoReturn:
        for stream in ("stdout", "stderr"):
            if getattr(sys, stream) is None:  # closed by the shell, as with 2>&-
                setattr(sys, stream, open(os.devnull, "w"))  # noqa: SIM115
        try:
            code = super().main(args, *rest, **{**options, "standalone_mode": False})
        except click.Abort:
            code = _INTERRUPTED
        except click.ClickException as error:
            message = error.format_message().replace("\n\t", " ")
            if isinstance(error, click.UsageError) and error.ctx:
                message += f" (see '{error.ctx.command_path} --help')"
            print_notice(f"Error: {message}")
            code = error.exit_code
        sys.exit(code or 0)


@click.group(
    cls=_Commands,
    name="tevent",
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(tevent.__version__, prog_name="tevent")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Record, read and look after runs. RUN is a path or a URL such as s3://bucket/prefix."""
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())
