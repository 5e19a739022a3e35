"""Runs the examples and the manual's code in this process, since frameworks are slow to import."""

import runpy
import sys
from unittest import mock

from tests.conftest import ROOT
from tests.test_docs import examples


def run_example(name, *arguments):
    path = str(ROOT / "examples" / name)
    with mock.patch.object(sys, "argv", [path, *map(str, arguments)]):
        runpy.run_path(str(path), run_name="__main__")


def run_page(name, **variables):
    """Its files go to the working directory."""
    exec(compile(examples(f"docs/{name}"), name, "exec"), {"__name__": "__main__", **variables})
