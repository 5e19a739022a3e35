"""The documented API stays, and what the docs and docstrings say of it is true."""

import click
import pytest

import tevent
from tests.api import calls, docstrings, released
from tests.api.suite import PublicNames
from tevent.cli import main


@pytest.mark.slow  # it imports every framework
class TestPublicNames(PublicNames):
    environment = "main"


@pytest.mark.parametrize("name", released.COMMANDS)
def test_released_commands_and_flags_remain(name):
    context = click.Context(main, **main.context_settings)
    options = main.get_command(context, name).get_params(context)
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    assert set(released.COMMANDS[name]) <= flags


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("tevent:mend", "is gone"),
        ("tevent:repair(run, dry_run=False)", "has lost run"),
        ("tevent:repair(path, storage_options=None)", "has moved storage_options"),
        ("tevent:repair(path, dry_run=True)", "has changed the default of dry_run"),
        ("tevent:repair(path=None)", "has changed the default of path"),
    ],
)
def test_a_break_is_noticed(line, fault):
    [found] = released.line_breaks(line)
    assert found.endswith(fault)


@pytest.mark.parametrize(
    "text",
    [
        "Call `repair(run, dry=True)`.",
        "| `tevent.repair(run)` | Mends |",
        "| `repair(dry_run, path)` | Mends |",
        "## `repair(path, dry_run=True)`",
    ],
)
def test_an_untrue_call_is_noticed(text):
    assert len([*calls.untrue_calls(text, [("tevent.repair", tevent.repair)])]) == 1


def test_an_argument_that_a_docstring_omits_is_noticed():
    def scale(values, factor):
        """Scales the values."""

    assert docstrings.lacks(scale) == ["factor"]
