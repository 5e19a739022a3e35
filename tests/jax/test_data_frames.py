"""A NumPy script's columns. This folder's environment has pandas and Polars."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import tevent
from tests.runs import every_step
from tevent.exceptions import TeventWarning


@pytest.mark.slow
def test_missing_values_of_data_frames_are_no_nans(out_dir):
    counts = pd.array([1, None, 3], "Int16")
    cases = {
        "array": (counts, np.int16([1, 3])),
        "series": (pd.Series([True, None], dtype="boolean"), np.array([True])),
        "arrow": (pd.Series([0.5, None], dtype="float32[pyarrow]"), np.float32([0.5])),
        "plain": (pd.Series([1, np.nan]), np.array([1, np.nan])),
        "frame": (pd.DataFrame({"a": counts, "b": [4.0, 5, 6]}), np.array([1.0, 4, 5, 3, 6])),
        "list": ([2, pd.NA], np.array([2])),
        "polars": (pl.Series([1.0, None]), np.array([1.0])),
    }
    with every_step(out_dir) as hook:
        for name, (value, _) in cases.items():
            hook.save_tensor(name, value)
        with pytest.warns(TeventWarning, match="'scalar/loss' .* mask hides"):
            hook.save_scalar("loss", pd.NA)
    trial = tevent.create_trial(out_dir)
    for name, (_, expected) in cases.items():
        np.testing.assert_array_equal(trial.tensor(name).value(0), expected, name, strict=True)
