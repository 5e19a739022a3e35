"""The examples in the docstrings of the reading side are true."""

import doctest
import importlib

import pytest

# In this order, since later examples use the runs and names that earlier ones made.
MODULES = [
    *("trials.trial", "trials._tensor", "trials._series", "trials._reductions"),
    *("analysis._histograms", "analysis._nonfinite", "analysis._divergence"),
    *("analysis._refreshing", "report._page"),
]


@pytest.mark.slow
def test_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, names = doctest.DocTestRunner(), {}
    for name in MODULES:
        module = importlib.import_module(f"tevent.{name}")
        names.update(vars(module))
        for example in doctest.DocTestFinder().find(module):
            example.globs = names
            runner.run(example, clear_globs=False)
    assert (runner.failures, runner.tries > 40) == (0, True)
