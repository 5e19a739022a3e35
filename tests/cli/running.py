"""Runs the command, in this process or in one of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

import tevent
from tevent.cli import main


def invoke(*arguments, code=0, charset="utf-8"):
    result = CliRunner(charset=charset).invoke(
        main, list(map(str, arguments)), catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return result


def lines_of(*arguments, **options):
    return invoke(*arguments, **options).stdout.splitlines()


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def json_of(*arguments):
    return strict_json(invoke(*arguments, "--json").stdout)


def error_of(*arguments):
    result = invoke(*arguments, code=2)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line


def start(*arguments, env=None, python=("-m", "tevent"), **streams):
    search_path = str(Path(tevent.__file__).parent.parent)
    return subprocess.Popen(
        [sys.executable, *python, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": search_path, **(env or {})},
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
    )
