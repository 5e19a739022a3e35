import numpy as np
import pytest

import tevent
from tests.analysis.runs import FINE, NAN, write, write_workers
from tests.runs import every_step
from tevent.analysis import compare_runs, first_divergence
from tevent.exceptions import TeventWarning


@pytest.fixture
def pair(tmp_path):
    def both(a, b, digest=True):
        return write(tmp_path / "a", a, digest=digest), write(tmp_path / "b", b, digest=digest)

    return both


def run_of(*values, name="x", kind="custom"):
    return [[(name, kind, value)] for value in values]


def place(found):
    return found and (found.step, found.name, found.column)


def test_a_digest_sees_what_statistics_cannot(pair):
    a, b = pair(run_of(FINE, FINE, FINE), run_of(FINE, FINE[::-1], NAN))
    assert place(first_divergence(a, b)) == (1, "x", "digest")
    assert place(first_divergence(a, b, rtol=0)) == (2, "x", "nan_count")
    assert first_divergence(a, a) is None


def test_without_digests_no_equality_is_claimed(pair):
    a, b = pair(run_of(FINE, FINE), run_of(FINE, FINE[::-1]), digest=False)
    with pytest.warns(TeventWarning, match=r"2 of the 2 rows.*digest=True"):
        assert first_divergence(a, b) is None


def test_without_digests_one_unit_in_the_last_place_of_an_extreme_shows(pair):
    nudged = [1, np.nextafter(np.float32(2), np.float32(3))]
    found = first_divergence(*pair(run_of(FINE, FINE), run_of(FINE, nudged), digest=False))
    assert (place(found), found.a, found.b) == ((1, "x", "max"), 2, nudged[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tolerance", "step"),
    [({"rtol": 1e-6}, 1), ({"rtol": 1e-3}, 2), ({"atol": 1e-3}, 2), ({"rtol": 0.5}, None)],
)
def test_tolerances_hold_for_a_mean_near_zero(pair, tolerance, step):
    a, b = pair(run_of(*[[-1, 1]] * 3), run_of([-1, 1], [-1, 1.0001], [-1, 1.1]))
    found = first_divergence(a, b, **tolerance)
    assert (found and found.step) == step


def test_only_what_both_runs_recorded_is_compared_and_the_rest_is_counted(pair):
    a = {step: [("x", "custom", [step]), ("only", "custom", FINE)] for step in range(0, 12, 2)}
    b = {step: [("x", "custom", [step + (step > 0)])] for step in range(0, 12, 3)}
    found = compare_runs(*pair(a, b))
    assert place(found.divergence) == (6, "x", "mean")
    assert (found.by_digest, found.only_in_a, found.only_in_b) == (2, 6, 1)
    assert (found.names_only_in_a, found.names_only_in_b) == (["only"], [])


@pytest.mark.parametrize("other", [run_of(FINE, name="y"), {5: run_of(FINE)[0]}])
def test_runs_with_nothing_in_common_are_an_error(pair, other):
    with pytest.raises(ValueError, match="nothing to compare"):
        first_divergence(*pair(run_of(FINE), other))


def test_names_can_be_chosen_and_ignored(pair):
    a, b = pair(*([[("time", "custom", [n]), ("x", "custom", FINE)]] for n in (1, 2)))
    assert first_divergence(a, b).name == "time"
    assert first_divergence(a, b, ignore="^time") is first_divergence(a, b, regex="x") is None
    with pytest.raises(ValueError, match="no chosen tensor"):
        first_divergence(a, b, regex="y")


def test_repeated_names_are_paired_in_turn_but_only_the_last_gradient_counts(pair):
    def step(first, *gradients):
        losses = [("loss", "loss", first), ("loss", "loss", 2)]
        return [*losses, *(("g", "gradient", value) for value in gradients)]

    a, b = pair([step(1, NAN, FINE), step(1, FINE)], [step(1, FINE), step(3, FINE)])
    assert place(first_divergence(a, b)) == (1, "loss", "mean")


def test_the_worker_whose_data_differs_is_named_before_the_averaged_gradient(tmp_path, monkeypatch):
    def steps(data, gradient):
        return [[("Net_input_0", "input", [data]), ("gradient/w", "gradient", [gradient])]]

    a = write_workers(tmp_path / "a", monkeypatch, steps(1, 3), steps(2, 3))
    b = write_workers(tmp_path / "b", monkeypatch, steps(1, 4), steps(3, 4))
    found = first_divergence(a, b)
    assert (found.name, found.worker) == ("Net_input_0", "worker_1")


def test_shards_that_were_cut_differently_are_not_compared(pair):
    def steps(values):
        return [[("w", "parameter", values, ((4,), (0,))), ("loss", "loss", 1)]]

    found = compare_runs(*pair(steps([1, 2]), steps([1, 2, 3, 4])))
    assert (found.divergence, found.names_only_in_a) == (None, ["w"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "exactly", "roughly"),
    [
        ((np.ones(2), np.ones((2, 1))), "shape", "shape"),
        ((np.ones(2), np.ones(2, np.float16)), "dtype", None),
        (("cat", "dog"), "digest", "digest"),
        ((np.ones(0), np.ones(0)), None, None),
        ((np.array(NAN), np.array(NAN)), None, None),
    ],
)
def test_shapes_dtypes_and_strings(tmp_path, values, exactly, roughly):
    for folder, value in zip("ab", values, strict=True):
        with every_step(tmp_path / folder) as hook:
            hook.save_tensor("x", value)
    a, b = (tevent.create_trial(tmp_path / folder) for folder in "ab")
    found = first_divergence(a, b), first_divergence(a, b, rtol=1e-3)
    assert [each and each.column for each in found] == [exactly, roughly]


def test_a_long_run_is_read_in_windows_and_only_as_far_as_needed(pair, monkeypatch):
    a, b = pair(run_of(*[FINE] * 60), run_of(*[FINE] * 31, *[NAN] * 29))
    monkeypatch.setattr("tevent.trials._run.WINDOW_ROWS", 10)
    sizes, table = [], a._run.reader.table
    monkeypatch.setattr(
        a._run.reader, "table", lambda *a, **k: sizes.append(len(t := table(*a, **k))) or t
    )
    found = compare_runs(a, b)
    assert (found.divergence.step, found.by_digest, sizes) == (31, 32, [5] * 7)


@pytest.mark.parametrize("rtol", [-1, float("nan"), "0.1"])
def test_a_bad_tolerance_is_refused(pair, rtol):
    with pytest.raises(ValueError, match="rtol"):
        first_divergence(*pair(run_of(FINE), run_of(FINE)), rtol=rtol)


def test_equal_bytes_are_within_any_tolerance_however_they_were_summed(tmp_path, rng):
    values = rng.normal(size=100_000).astype(np.float32)
    for name, digest in (("a", True), ("b", False)):
        config = tevent.ReductionConfig(digest=digest)
        with tevent.Hook(tmp_path / name, reduction_config=config) as hook:
            hook.save_tensor("x", values)
    a, b = (tevent.create_trial(tmp_path / name) for name in "ab")
    assert first_divergence(a, b, atol=1e-15) is None


def test_a_nan_in_one_run_is_not_laid_to_dropout(tmp_path):
    a, b = (write(tmp_path / str(x), [[("y", "output", x)]]) for x in (1, np.nan))
    assert "tevent explain" in str(first_divergence(a, b))
