"""Reads what `tevent.watch` has stored, for the tests of MXNet and MindSpore."""

import numpy as np

import tevent
from tevent._session.budget import FULL_STEPS

TINY = 1e-9
"""With the fixture `long_strides`, this budget thins every step after the first `FULL_STEPS`."""
FULL = list(range(FULL_STEPS))


def finished(hook):
    hook.close()
    return tevent.create_trial(hook.out_dir)


def rows_of(trial, name):
    return [row for row in trial.events().to_pylist() if row["name"] == name]


def column(trial, name, field):
    return [row[field] for row in rows_of(trial, name)]


def states(trial, mode="TRAIN"):
    rows = trial.events().to_pylist()
    return {r["name"]: r["mean"] for r in rows if r["kind"] == "state" and r["mode"] == mode}


def assert_norms(trial, name, arrays):
    expected = [np.linalg.norm(np.asarray(array, float)) for array in arrays]
    np.testing.assert_allclose(column(trial, name, "l2"), expected, rtol=1e-5, err_msg=name)


def assert_holds_careful_record(watched, careful):
    """The inputs of inner layers and of losses repeat some output, and `watch` leaves them out."""

    def figures(trial):
        fields = "name", "step", "mode", "train_step", "layer", "shape", "min", "max", "l2"
        rows = trial.events().to_pylist()
        kept = (r for r in rows if r["kind"] != "input" or r["layer"] == "")
        return {tuple(str(row[field]) for field in fields) for row in kept}

    missing = sorted(figures(careful) - figures(watched))
    assert figures(careful) and not missing, missing
