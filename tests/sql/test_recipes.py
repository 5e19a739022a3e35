"""The recipes of docs/sql.md give Trial's answers."""

import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import tevent
from tests.conftest import ROOT
from tests.runs import every_step
from tests.test_docs import examples
from tevent._core.recorder import Request

pytestmark = pytest.mark.slow

RUNS = "name=resnet/step=100/runs/"  # as a sweep names its folders


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The variables that the page's blocks leave, and the Trial of its run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sql"))
        with every_step(f"{RUNS}other") as hook:
            for loss in (3.0, 0.01, 2.0):
                hook.begin_step()
                hook.save_scalar("loss", loss)
        variables = {}
        exec(examples("docs/sql.md").replace("runs/", RUNS), variables)
        trial, net = (tevent.create_trial(RUNS + name) for name in ("sql", "net"))
        return {**variables, "trial": trial, "net": net}


def by_name(trial, column):
    rows = trial.events(columns=["name", column]).to_pylist()
    return {
        name: [row[column] for row in rows if row["name"] == name] for name in trial.tensor_names()
    }


def test_duckdb(page):
    steps, counts = page["trial"].tensor("gradient/weight").series("posinf_count")
    assert page["first_nonfinite"] == [("gradient/weight", steps[counts > 0][0])]
    steps, losses = page["trial"].tensor("scalar/loss").series()
    assert page["best_losses"] == [("other", 0.01, 1), ("sql", losses.min(), losses.argmin())]


def test_validation_is_laid_over_training(page):
    loss = page["net"].tensor("MSELoss_output_0")
    training, validation = (
        dict(zip(*loss.series(mode=mode, axis="train_step"), strict=True))
        for mode in (tevent.modes.TRAIN, tevent.modes.EVAL)
    )
    assert (list(training), list(validation)) == (list(range(6)), [3, 6])
    assert page["curves"] == [
        pytest.approx((step, training.get(step), validation.get(step))) for step in range(7)
    ]


def test_a_batch_with_a_nan_spoils_its_point(page, out_dir):
    with every_step(out_dir) as hook:
        hook.set_mode(tevent.modes.TRAIN)
        hook.begin_step()
        for loss in (np.nan, 1.0):
            hook.session.sink.record(Request("L", "loss"), np.array(loss))
    connection = page["duckdb"].connect()
    connection.register("net", tevent.create_trial(out_dir).events())
    np.testing.assert_equal(connection.sql(page["CURVES"]).fetchall(), [(0, np.nan, None)])


def test_a_layers_weight_is_joined_to_its_output(page):
    expected = [
        (step, layer, "Linear", weight, output)
        for layer in ("0", "2")
        for (step, weight), output in zip(
            enumerate(largest(page["net"], f"Sequential_{layer}.weight")),
            largest(page["net"], f"{layer}_output_0"),
            strict=True,
        )
    ]
    assert len(expected) == 12 and page["layers"] == sorted(expected)


def largest(trial, name):
    return trial.tensor(name).series("abs_max", tevent.modes.TRAIN)[1].tolist()


def test_polars(page):
    norms = by_name(page["trial"], "l2")
    assert sorted(page["peaks"].rows()) == [(n, max(l2), np.argmax(l2)) for n, l2 in norms.items()]


def test_pandas(page):
    assert page["sizes"].index.tolist() == page["trial"].steps()
    expected = by_name(page["trial"], "abs_max")
    expected["gradient/weight"][7:] = [np.nan] * 3
    np.testing.assert_equal(page["sizes"].to_dict("list"), expected)


def test_all_three_take_the_table_of_a_trial(page):
    expected = list(zip(*page["trial"].tensor("scalar/loss").series(), strict=True))
    assert len(expected) == 10
    assert page["in_duckdb"].fetchall() == page["in_polars"].rows() == expected
    assert list(page["in_pandas"].itertuples(index=False)) == expected


def test_all_three_read_every_column(page):
    events = ROOT / "tests/fixtures/format-1/events"
    expected = tevent.create_trial(events.parent).events(steps=[3, 4]).sort_by("worker")
    order = ["worker", "seq"]
    tables = [
        page["duckdb"].sql(f"FROM '{events}/*.parquet' ORDER BY worker, seq").arrow().read_all(),
        page["pl"].read_parquet(events).sort(order).to_arrow(),
    ]
    frame = page["pd"].read_parquet(events, dtype_backend="pyarrow").sort_values(order)
    assert set(expected.to_pydict()["train_step"]) == {None}
    expected = expected.drop_columns(["train_step", "layer", "layer_type"])  # format 1 lacks them
    for found in [*(table.to_pylist() for table in tables), frame.to_dict("records")]:
        assert found == expected.to_pylist()


def test_a_tensor_is_decoded_with_only_pyarrow_and_numpy(page, tmp_path, rng, run_python):
    np.testing.assert_array_equal(page["weight"], page["trial"].tensor("weight").value(3))
    values = {
        "spanning": rng.normal(size=(3, 100_000)),
        "transposed": rng.integers(0, 2**64, (40, 30), np.uint64).T,
        "half": rng.normal(size=3000).astype(ml_dtypes.bfloat16),
        "complex": np.array([1 + 2j], np.complex64),
        "flag": np.array(True),
        "empty": np.zeros((0, 2), np.float16),
        "words": np.array([["a"], ["naïve" * 1000]]),
    }
    values["reshaped"] = values["spanning"].reshape(-1, 3)  # it shares that blob
    for compression in (None, "zstd"):
        out_dir = tmp_path / str(compression)
        with every_step(out_dir, compression=compression, max_buffer_bytes=4 << 20) as hook:
            for _ in range(2):  # so that step 1 points at the blobs of step 0
                hook.begin_step()
                hook.save_tensor("flag", np.array(False))
                for name, value in values.items():
                    hook.save_tensor(name, value)

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sql.md").read_text(), re.DOTALL)
    (recipe,) = (block for block in blocks if "def read_tensor" in block)
    script = f"""
import pickle, sys
sys.modules.update(dict.fromkeys(["tevent", "ml_dtypes", "xxhash", "fsspec"]))
{recipe.rpartition("weight =")[0]}
found = [(name, read_tensor(run, name, 1)) for run in ("None", "zstd") for name in {[*values]}]
open("found", "wb").write(pickle.dumps(found))
"""
    run_python(script)
    found = pickle.loads((tmp_path / "found").read_bytes())
    assert len(found) == 2 * len(values)
    for name, value in found:
        expected = values[name].astype(np.float32) if name == "half" else values[name]
        assert (value.dtype, value.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(value, expected)
