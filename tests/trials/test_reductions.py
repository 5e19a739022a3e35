"""A reduction has one answer, NumPy's, whether it was asked for, kept, or neither."""

import warnings

import numpy as np
import pytest

import tevent
from tests.runs import every_step, stored
from tevent.core.reductions import get_numpy_reduction
from tevent.exceptions import SMDebugTypeError, TensorUnavailableForStep

NUMPY = {
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "std": np.std,
    "variance": np.var,
    "sum": np.sum,
    "prod": np.prod,
    "median": np.median,
    "l1": lambda values: np.abs(values).sum(),
    "l2": lambda values: np.sqrt(np.square(values).sum()),
}
OPERATIONS, NORMS = list(NUMPY)[:-2], list(NUMPY)[-2:]
CONFIGS = {
    "reduced": tevent.ReductionConfig(OPERATIONS, OPERATIONS, NORMS, NORMS),
    "raw": None,
}
INF, NAN = np.inf, np.nan
VALUES = {
    "pair": np.array([-3.0, 1.0]),
    "0-d": np.array(-2.5, np.float32),
    "matrix": np.linspace(-1, 2, 20, dtype=np.float32).reshape(5, 4),
    "4-d": np.linspace(-3, 1, 24).reshape(1, 2, 3, 4),
    "int8": np.array([-128, 127, 5], np.int8),
    "bool": np.array([True, False, True]),
    "nan": np.array([1, NAN, INF]),
    "all nan": np.array([NAN, NAN]),
    "inf": np.array([1, INF, -2]),
    "-inf": np.array([1, -INF, 2]),
    "both infs": np.array([INF, -INF, 3]),
    "only inf": np.array([INF]),
    "only -inf": np.array([-INF]),
    "empty": np.empty((0, 2)),
}


def numpy_answer(name, values, absolute):
    values = values.astype(np.float64).ravel()
    if not values.size and name in ("min", "max"):
        return NAN
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return NUMPY[name](np.abs(values) if absolute else values)


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("case", VALUES)
def test_d10_d11_every_reduction_of_every_kind_of_tensor(out_dir, case, config):
    values = VALUES[case]
    tensor = stored(out_dir, values, reduction_config=CONFIGS[config])
    for name in NUMPY:
        for absolute in (False, True):
            expected = pytest.approx(numpy_answer(name, values, absolute), rel=1e-6, nan_ok=True)
            answer = tensor.reduction_value(0, name, abs=absolute)
            assert type(answer) is np.float64
            assert answer == expected, (name, absolute)
            assert tensor.series(f"abs_{name}" if absolute else name)[1][0] == expected
            assert get_numpy_reduction(name, values, absolute) == expected
    assert len(tensor.reduction_values(0)) == (20 if config == "reduced" else 0)


def test_a_sum_of_integers_is_whole(out_dir, rng):
    values = rng.integers(-1000, 1000, 100_003)
    tensor = stored(out_dir, values, reduction_config=tevent.ReductionConfig())
    assert tensor.reduction_value(0, "sum") == tensor.series("sum")[1][0] == values.sum()


def test_d18_a_reduction_that_needs_the_values_names_the_tensor(out_dir):
    tensor = stored(out_dir, np.ones((2, 2)), reduction_config=tevent.ReductionConfig(["max"]))
    assert (tensor.reduction_value(0, "l2"), tensor.shape(0)) == (2, (2, 2))
    with pytest.raises(TensorUnavailableForStep, match="'x'") as raised:
        tensor.reduction_value(0, "median")
    assert (raised.value.tname, raised.value.has_reductions) == ("x", True)


def test_columns_cover_the_finite_elements_and_never_hold_nan(out_dir):
    with every_step(out_dir, reduction_config=tevent.ReductionConfig(["prod"])) as hook:
        hook.save_tensors({"some": np.array([NAN, 0, 4, -INF]), "none": np.array([NAN])})
    trial = tevent.create_trial(out_dir)
    assert trial.events(columns=["nan_count", "neginf_count", "mean", "extra"]).to_pydict() == {
        "nan_count": [1, 1],
        "neginf_count": [1, 0],
        "mean": [2, None],
        "extra": [[("prod", None)], [("prod", None)]],
    }
    assert trial.tensor("some").series("zero_count")[1].tolist() == [1]


def test_strings_have_no_statistics(out_dir):
    tensor = stored(out_dir, ["a"], reduction_config=tevent.ReductionConfig(["max"]))
    assert (tensor.value(0).tolist(), tensor.reduction_values(0)) == (["a"], {})
    for query in (tensor.series, lambda: tensor.reduction_value(0, "max")):
        with pytest.raises(SMDebugTypeError, match="strings"):
            query()
