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
    "strings": (np.ma.array(["a", "?"], mask=[0, 1]), ["a"]),
    "in a list": ([READINGS, np.zeros(3)], [1.0, 3, 0, 0, 0]),
    "scalars in lists": ([[1, np.ma.masked], (2, 3)], [1, 2, 3]),
    "arrow": (pa.chunked_array([[1.0, None], [np.nan]]), [1, np.nan]),
}


@pytest.mark.parametrize("case", MASKED)
def test_the_elements_that_are_present_are_stored(out_dir, case):
    value, expected = MASKED[case]
    found, expected = stored(out_dir, value).value(0), np.array(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(found, expected)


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
