"""What an array's mask hides is no data."""

import numpy as np
import pyarrow as pa
import pytest

import tevent
from tests.runs import every_step, stored
from tevent.exceptions import TeventWarning

READINGS = np.ma.masked_equal([1.0, -1000.0, 3.0], -1000.0)
MASKED = {
    "array": (READINGS, [1.0, 3.0]),
    "hidden NaN": (np.ma.masked_invalid(np.float32([[1, np.nan], [2, 3]])), np.float32([1, 2, 3])),
    "nothing hidden": (np.ma.ones((2, 2)), np.ones((2, 2))),
    "scalar": (np.ma.array(2.0), np.array(2.0)),
    "strings": (np.ma.masked_equal(["a", "?"], "?"), ["a"]),
    "in a list": ([READINGS, np.zeros(3)], [1.0, 3, 0, 0, 0]),
    "scalars in lists": ([[1, np.ma.masked], (2, 3)], [1, 2, 3]),
    "arrow": (pa.chunked_array([[1.0, None], [np.nan]]), [1, np.nan]),
}


@pytest.mark.parametrize("case", MASKED)
def test_the_elements_that_are_present_are_stored(out_dir, case):
    value, expected = MASKED[case]
    np.testing.assert_array_equal(stored(out_dir, value).value(0), np.array(expected), strict=True)


@pytest.mark.slow
def test_missing_values_of_data_frames_are_no_nans(out_dir):
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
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


@pytest.mark.parametrize("method", ["save_scalar", "save_tensor"])
@pytest.mark.parametrize("value", [np.ma.masked, READINGS[1:2], [np.ma.masked]], ids=repr)
def test_a_value_that_is_wholly_masked_is_left_out_and_said_to_be(out_dir, method, value):
    with every_step(out_dir) as hook:
        with pytest.warns(TeventWarning, match="loss' is not recorded: .*mask hides every element"):
            getattr(hook, method)("loss", value)
        hook.begin_step()
        hook.begin_step()
        getattr(hook, method)("loss", READINGS.mean())
    rows = tevent.create_trial(out_dir).events(columns=["step", "mean"])
    assert rows.to_pylist() == [{"step": 1, "mean": 2}]
