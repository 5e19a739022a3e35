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

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The variables that the page's blocks leave, and the Trial of its run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sql"))
        runs = "name=resnet/step=100/runs/"  # as a sweep names its folders
        with every_step(f"{runs}other") as hook:
            for loss in (3.0, 0.01, 2.0):
                hook.begin_step()
                hook.save_scalar("loss", loss)
        variables = {}
        exec(examples("docs/sql.md").replace("runs/", runs), variables)
        return {**variables, "trial": tevent.create_trial(f"{runs}sql")}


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


def test_polars(page):
    norms = by_name(page["trial"], "l2")
    assert sorted(page["peaks"].rows()) == [(n, max(l2), np.argmax(l2)) for n, l2 in norms.items()]


def test_pandas(page):
    assert page["sizes"].index.tolist() == page["trial"].steps()
    assert page["sizes"].to_dict("list") == by_name(page["trial"], "abs_mean")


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
        np.testing.assert_array_equal(value, expected, strict=True)
