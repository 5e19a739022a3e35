"""Rows are small, and what is rounded to make them so stays within the documented bound."""

import duckdb
import fastparquet
import ml_dtypes
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tevent
from benchmarks.workloads import size
from tests.runs import every_step, record_steps
from tevent._core.scan import STATISTICS, summarize
from tevent._store.parquet.columns import with_column
from tevent._store.parquet.event_files import write_events
from tevent._store.records import FileRecord

VALUES = np.random.default_rng(0).normal(size=1001)


@pytest.mark.parametrize("model", ["small", "small-bf16"])
def test_a_row_of_real_training_takes_at_most_40_bytes(tmp_path, model):
    taken, rows = size.measure(model, 150, str(tmp_path), budget=None)
    assert rows > 4000
    assert taken <= 40


@pytest.mark.parametrize("largest", [2**26, 2**40])
def test_every_engine_reads_steps_that_lie_far_apart(out_dir, tmp_path, largest):
    record_steps(every_step(out_dir), 150).close()
    rows, file = pq.read_table(out_dir / "events"), str(tmp_path / "rows.parquet")
    steps = np.random.default_rng(0).integers(largest, size=len(rows))
    for column in ("step", "train_step"):
        rows = with_column(rows, column, pa.array(steps))
    with pa.OSFile(file, "w") as sink:
        write_events(sink, [rows], FileRecord(0, {}), None)
    with open(file, "rb") as stream:
        frames = [fastparquet.ParquetFile(stream).to_pandas()]
    for frame in [*frames, polars.read_parquet(file), duckdb.sql(f"FROM '{file}'").df()]:
        assert list(frame["step"]) == list(frame["train_step"]) == steps.tolist()


def stored(out_dir, name, value):
    with every_step(out_dir) as hook:
        hook.save_tensor(name, value)
    return pq.read_table(f"{out_dir}/events", columns=list(STATISTICS)).to_pylist()[0]


@pytest.mark.parametrize("scale", [1e-39, 1, 5e37])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_only_three_sums_are_rounded_and_by_little(out_dir, dtype, scale):
    value = (VALUES * scale).astype(dtype)
    row, whole = stored(out_dir, "x", value), summarize(value)
    for name, found in row.items():
        if name in ("std", "abs_mean", "l2"):
            assert abs(found - whole[name]) <= 2**-24 * whole[name]
            assert (np.frexp(found)[0] * 2**24).is_integer()
        else:
            assert found == whole[name]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", VALUES),
        ("x", (VALUES * 1e8).astype(np.int32)),
        ("x", VALUES > 0),
        ("x", np.full(7, 0.1, np.float32)),
        ("x", np.array([0.1])),
        ("loss", VALUES.astype(np.float32)),
    ],
)
def test_other_rows_keep_every_bit(out_dir, name, value):
    whole = summarize(value)
    assert stored(out_dir, name, value) == {column: whole[column] for column in STATISTICS}


def test_a_parameters_norm_keeps_every_bit(out_dir):
    training = size.training_of("small")
    whole = summarize(training.model[0].weight.detach().numpy())
    with tevent.watch(training.model, out_dir=out_dir, budget=None):
        training.step()
    rows = pq.read_table(f"{out_dir}/events").to_pylist()
    (row,) = (row for row in rows if (row["kind"], row["shape"]) == ("parameter", [128, 64]))
    assert (row["mean"], row["l2"]) == (whole["mean"], whole["l2"])


@pytest.mark.parametrize("extras", [[], ["std"]])
def test_parts_with_a_large_mean_merge_within_the_bound(out_dir, extras):
    parts = (1e6 + VALUES.reshape(7, -1) + np.arange(7)[:, None] / 3).astype(np.float32)
    config = tevent.ReductionConfig(["mean"], abs_reductions=extras)
    with every_step(out_dir, reduction_config=config) as hook:
        for part in parts:
            hook.save_tensor("x", part, "outputs")
    tensor, all_values = tevent.create_trial(out_dir).tensor("x"), parts.astype(float).ravel()
    expected = {"mean": all_values.mean(), "std": all_values.std()}
    expected |= {"l2": np.linalg.norm(all_values)} | {f"abs_{e}": expected[e] for e in extras}
    for name, truth in expected.items():
        assert tensor.reduction_value(0, name) == pytest.approx(truth, rel=1e-6)
