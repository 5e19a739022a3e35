import collections
import ctypes.util
import json
import math
import time
from datetime import datetime, timezone

import numpy as np
import pyarrow as pa
import pytest

from tests.core.reference import DTYPES, as_float64, assert_within_bound, random_bits
from tests.core.rows import KIB, Rig, digest_of, validated
from tevent._core.recorder import Recorder, Request
from tevent._core.scan import COUNTS, STATISTICS, summarize
from tevent.exceptions import SMDebugValueError


@pytest.fixture
def rig():
    return Rig()


def list_of(kind):
    return pa.list_(pa.field("element", kind))


def test_schema(rig):
    part = [
        ("file", pa.string()),
        ("row_group", pa.int32()),
        ("first_row", pa.int32()),
        ("rows", pa.int32()),
    ]
    shard = [("global_shape", list_of(pa.int64())), ("offsets", list_of(pa.int64()))]
    assert [(f.name, f.type, f.nullable) for f in validated(rig.recorder.take()).schema] == [
        ("worker", pa.string(), False),
        ("attempt", pa.int32(), False),
        ("writer", pa.string(), False),
        ("seq", pa.int64(), False),
        ("step", pa.int64(), False),
        ("mode", pa.string(), False),
        ("mode_step", pa.int64(), False),
        ("time", pa.timestamp("us", "UTC"), False),
        ("name", pa.string(), False),
        ("kind", pa.string(), False),
        ("dtype", pa.string(), False),
        ("shape", list_of(pa.int64()), False),
        ("numel", pa.int64(), False),
        ("nan_count", pa.int64(), True),
        ("posinf_count", pa.int64(), True),
        ("neginf_count", pa.int64(), True),
        ("zero_count", pa.int64(), True),
        ("min", pa.float64(), True),
        ("max", pa.float64(), True),
        ("mean", pa.float64(), True),
        ("std", pa.float64(), True),
        ("abs_min", pa.float64(), True),
        ("abs_max", pa.float64(), True),
        ("abs_mean", pa.float64(), True),
        ("l2", pa.float64(), True),
        ("reductions", list_of(pa.string()), False),
        ("extra", pa.map_(pa.string(), pa.float64()), True),
        ("histogram", pa.map_(pa.int32(), pa.int64()), True),
        ("digest", pa.int64(), True),
        ("shard", pa.struct(shard), True),
        ("data", pa.binary(), True),
        ("blob", pa.string(), True),
        ("blob_parts", list_of(pa.struct(part)), True),
        ("train_step", pa.int64(), True),
        ("layer", pa.string(), True),
        ("layer_type", pa.string(), True),
    ]


def test_every_cell_of_a_row(rig):
    rig.recorder.move_to(2**40, "EVAL", 7)
    values = np.array([[-1, 7, 1, -7, np.nan], [np.nan, np.nan, np.inf, np.inf, -np.inf]], "f4")
    request = Request("fc.weight", "parameter", reductions=("abs_max", "l2"))
    rig.recorder.record(request, values, 1_000_001)
    assert rig.rows() == [
        {"worker": "worker_3", "attempt": 2, "writer": "w", "seq": 0}
        | {"step": 2**40, "mode": "EVAL", "mode_step": 7}
        | {"time": datetime(1970, 1, 1, 0, 0, 1, 1, timezone.utc)}
        | {"name": "fc.weight", "kind": "parameter", "dtype": "float32", "shape": [2, 5]}
        | {"numel": 10, "nan_count": 3, "posinf_count": 2, "neginf_count": 1, "zero_count": 0}
        | {"min": -7, "max": 7, "mean": 0, "std": 5}
        | {"abs_min": 1, "abs_max": 7, "abs_mean": 4, "l2": 10, "reductions": ["abs_max", "l2"]}
        | dict.fromkeys(["extra", "histogram", "digest", "shard", "data", "blob", "blob_parts"])
        | dict.fromkeys(["train_step", "layer", "layer_type"])
    ]


def test_a_row_knows_its_iteration_and_its_layer(rig):
    rig.recorder.start_mirror()
    rig.recorder.move_to(9, "EVAL", 2, train_step=0)
    request = Request("t", "output", layer="层.0", layer_type="ReLU")
    rig.recorder.record(request, 1.0)
    rig.recorder.record(request.changed(layer=""), 1.0)  # the model itself
    rig.recorder.record(request.changed(layer=None), 1.0)  # a loss module
    rig.recorder.record_strings(request, ["text"], (1,))
    rig.recorder.move_to(10, "TRAIN", 7, 2**40)
    rig.record(1.0)
    for batch in (rig.recorder.take(), rig.recorder.take_mirror()):
        assert validated(batch).select(["train_step", "layer", "layer_type"]).to_pydict() == {
            "train_step": [0, 0, 0, 0, 2**40],
            "layer": ["层.0", "", None, "层.0", None],
            "layer_type": [*["ReLU"] * 4, None],
        }


def test_time_is_that_of_the_capture(rig):
    before = time.time_ns() // 1000
    rig.record(1.0)
    after = time.time_ns() // 1000
    assert before <= validated(rig.recorder.take())["time"][0].value <= after


def test_rows_of_a_mixed_batch_equal_those_recorded_alone(rig, rng):
    alone = Rig()
    for length in (0, 1, 7, 8, 9, 200):  # on both sides of a byte of validity bits
        expected = []
        for index in range(length):
            values = random_bits(rng, rng.choice(DTYPES), rng.integers(0, 14, rng.integers(4)))
            options = {key: rng.random() < 0.5 for key in ("keep", "digest", "histogram")}
            options["reductions"] = ("min", "median", "abs_std")[: rng.integers(4)]
            rig.record(values, f"t{index}", **options)
            expected.append(alone.row_of(values, f"t{index}", **options) | {"time": None})
        assert [row | {"time": None} for row in rig.rows()] == expected


def test_batch_outlives_its_recorder_and_is_imported_once():
    rig = Rig()
    rig.record(b"abc", keep=True)
    batch = rig.recorder.take()
    rig.record(b"xyz", keep=True)
    del rig
    column = validated(batch)["data"]
    with pytest.raises(pa.ArrowInvalid, match="released"):
        pa.record_batch(batch)
    del batch
    assert column.to_pylist() == [b"abc"]


@pytest.mark.parametrize("name", ["", "../x", "a\0b", "\"'\n", "层.权重🙂", "x" * 70_000], ids=len)
def test_name_is_only_data(rig, name):
    row = rig.row_of(np.ones(2000), name, keep=True)
    assert (row["name"], row["blob"], row["blob_parts"][0]["file"]) == (name, "w-0", "file0")


def test_impossible_requests_are_refused():
    with pytest.raises(SMDebugValueError, match="not valid Unicode"):
        Request("\udc80", "custom")
    with pytest.raises(SMDebugValueError, match="more than 32 reductions"):
        Request("t", "custom", reductions=("min",) * 33)


@pytest.mark.parametrize("dtype", DTYPES)
def test_kept_values_are_bit_for_bit_and_inline_up_to_4_kib(rig, rng, dtype):
    limit = 4 * KIB // random_bits(rng, dtype, 1).itemsize
    for size in (0, 1, limit, limit + 1):
        values = random_bits(rng, dtype, size)
        row = rig.row_of(values, keep=True)
        nulls = [row[column] is None for column in ("data", "blob", "blob_parts")]
        assert nulls == [size > limit, size <= limit, size <= limit]
        assert rig.bytes_of(row) == values.tobytes()
        assert row["digest"] == digest_of(values.tobytes())


@pytest.mark.parametrize("repeats", [1, 5000])
@pytest.mark.parametrize("step", [1, -2])
def test_signalling_nans_and_negative_zero_are_kept_as_they_were(rig, repeats, step):
    bits = np.repeat(np.array([0x7F800001, 0xFFC12345, 0x80000000, 1], "u4"), 2 * repeats)[::step]
    content = bits.tobytes()
    rig.record(bits.view("f4"), keep=True)
    bits[:] = 0  # the copy is made by the time the call returns
    assert rig.bytes_of(rig.rows()[0]) == content


@pytest.mark.parametrize("size", [0, 1, 240, 241, 256 * KIB - 1, 256 * KIB, 512 * KIB + 1])
def test_digest_alone_keeps_nothing(rig, rng, size):
    values = random_bits(rng, "uint8", size)
    row = rig.row_of(values, digest=True)
    assert (row["digest"], row["data"], row["blob"]) == (digest_of(values.tobytes()), None, None)
    assert_within_bound(row, values)


def test_histogram_keys(rig):
    largest = np.finfo(float).max
    values = np.array([-largest, -1, -0.0, 0, 5e-324, 0.99, 1, 1.99, 2, largest, np.nan, np.inf])
    expected = [(-2098, 1), (-1075, 1), (0, 2), (1, 1), (1074, 1), (1075, 2), (1076, 1), (2098, 1)]
    assert rig.row_of(values, histogram=True)["histogram"] == expected
    assert rig.row_of(math.nan, histogram=True)["histogram"] == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [name for name in DTYPES if "complex" not in name])
def test_histogram_counts_each_finite_element_once(rig, rng, dtype):
    values = random_bits(rng, dtype, 9000)
    for change in (False, False, True):  # a changed tensor is scanned twice
        if change:
            values = np.concatenate([values[:-100], random_bits(rng, dtype, 100)])
        x = as_float64(values)
        x = x[np.isfinite(x)]
        keys = np.sign(x).astype(int) * (np.frexp(x)[1] + 1074)
        row = rig.row_of(values, histogram=True, keep=True)
        assert row["histogram"] == sorted(collections.Counter(keys.tolist()).items())
        assert_within_bound(row, values)


@pytest.mark.parametrize(
    "values", [[-3, 1, 2, 8], [5], [0, 2], [1, np.nan], [1, 2, np.inf], [0, -np.inf]], ids=str
)
def test_extras_answer_as_numpy_does_and_hold_no_nan(rig, values):
    x = np.array(values, float)
    with np.errstate(invalid="ignore"):
        expected = {"prod": x.prod(), "median": np.median(x), "abs_prod": abs(x).prod()}
        expected |= {"abs_median": np.median(abs(x)), "abs_std": abs(x).std()}
        expected |= {"abs_variance": abs(x).var()}
    row = rig.row_of(x.astype("f2"), reductions=("mean", *expected))
    assert row["reductions"] == ["mean", *expected]
    assert row["extra"] == [
        (name, None if np.isnan(value) else pytest.approx(value, rel=1e-12))
        for name, value in expected.items()
    ]


def test_extras_of_nothing(rig):
    row = rig.row_of(np.zeros(0), reductions=("prod", "median", "abs_std"))
    assert row["extra"] == [("prod", 1), ("median", None), ("abs_std", None)]


@pytest.mark.parametrize(
    "strings",
    [[], ["", 'a"\n\0'], ["层🙂"] * 2000, ["file\udc80", "\\\udc80"]],
    ids=lambda x: len(x),
)
def test_strings_are_kept_as_json_without_statistics(rig, strings):
    request = Request("text", "custom", reductions=("median",), histogram=True)
    rig.recorder.record_strings(request, strings, (1, len(strings)))
    (row,) = rig.rows()
    content = rig.bytes_of(row)
    assert json.loads(content.decode()) == strings
    assert (row["dtype"], row["shape"], row["numel"]) == ("string", [1, len(strings)], len(strings))
    assert row["digest"] == digest_of(content)
    assert {row[name] for name in (*COUNTS, *STATISTICS, "extra", "histogram")} == {None}


def test_later_capture_of_a_step_supersedes_the_earlier(rig):
    for name in "abab":
        rig.record(1.0, name, replaces=True)
    rig.record(1.0, "a")
    batch = rig.recorder.take()
    assert (batch.length, batch.superseded, batch.open_from) == (5, [0, 1], 2)

    before = time.monotonic()
    rig.recorder.record_strings(Request("a", "custom", replaces=True), ["x"], (1,))
    batch = rig.recorder.take()
    assert (batch.length, batch.superseded, batch.open_from) == (1, [2], 3)
    assert batch.open_since <= before  # that of "b", the oldest row that is still open
    assert validated(batch)["seq"].to_pylist() == [5]

    rig.recorder.move_to(1, "TRAIN", 1)
    assert rig.recorder.take().open_from is None
    rig.record(1.0, "a", replaces=True)
    batch = rig.recorder.take()
    assert (batch.superseded, batch.open_from) == ([], 6)


GRADIENT = np.array([-4, -1, 0.5, 3], "f4")
SECOND_LOOKS = {  # with the values of `unless` under which the first look stands
    "the same": (GRADIENT, {"clamped", "clipped"}),
    "clamped": (GRADIENT.clip(-2, 2), {"clamped", "clipped"}),
    "scaled down": (GRADIENT * np.float32(0.3), {"clipped"}),
    "scaled up": (GRADIENT * 2, set()),
    "zeroed": (GRADIENT * 0, set()),
    "negated": (-GRADIENT, set()),
    "averaged": ((GRADIENT + np.float32([1, 2, 0, -1])) / 2, set()),
    "non-finite": (GRADIENT * np.float32([1, np.inf, 1, 1]), set()),
}


@pytest.mark.parametrize("unless", [None, "clamped", "clipped"])
@pytest.mark.parametrize("change", SECOND_LOOKS)
def test_a_second_look_replaces_the_first_unless_it_shows_only_clipping(rig, change, unless):
    values, ignored_under = SECOND_LOOKS[change]
    rig.record(GRADIENT, replaces=True)
    rig.record(values, replaces=True, unless=unless)
    batch, replaces = rig.recorder.take(), unless not in ignored_under
    assert (batch.length, batch.superseded) == ((2, [0]) if replaces else (1, []))
    assert rig.recorder.revisions == (replaces and unless is not None)


def test_a_second_look_never_hides_a_nan_and_stands_where_there_was_no_first(rig):
    rig.record(np.array([np.nan, 5.0]), replaces=True)
    rig.record(np.array([0.0, 7.0]), replaces=True, unless="clipped")
    assert [row["nan_count"] for row in rig.rows()] == [1]
    rig.recorder.move_to(1, "TRAIN", 1)
    rig.record(np.array([0.0, 7.0]), replaces=True, unless="clipped")
    assert [(row["step"], row["max"]) for row in rig.rows()] == [(1, 7)]


@pytest.mark.parametrize("size", [3, 3000])
def test_held_rows_are_filed_where_they_are_released(rig, size):
    values = np.arange(float(size))
    rig.recorder.hold(True)
    rig.record(values, "labels", keep=True, histogram=True, reductions=("median",))
    rig.recorder.hold(False)
    expected, values[:] = values.tobytes(), -1
    rig.record(1.0, "loss")
    assert [(row["name"], row["step"]) for row in rig.rows()] == [("loss", 0)]

    rig.recorder.hold(True)
    rig.record(2.0, "later")
    rig.recorder.move_to(1, "EVAL", 0, 1)
    rig.recorder.release()
    rig.record(3.0, "after")
    rig.recorder.release()
    rows = rig.rows()
    assert [(row["name"], row["seq"]) for row in rows] == [
        ("labels", 1),
        ("later", 2),
        ("after", 3),
    ]
    assert {(row["step"], row["mode"], row["train_step"]) for row in rows} == {(1, "EVAL", 1)}
    assert (rig.bytes_of(rows[0]), rows[0]["extra"]) == (expected, [("median", (size - 1) / 2)])


@pytest.mark.parametrize("keep_nonfinite", [True, False])
def test_held_gradients_can_be_dropped_while_other_rows_wait(rig, keep_nonfinite):
    rig.recorder.hold(True)
    for name, value in ("finite", 1.0), ("nan", math.nan):
        rig.recorder.record(Request(name, "gradient"), np.array([value]))
    rig.record(1.0, "labels")
    rig.recorder.release(keep=False, keep_nonfinite=keep_nonfinite)
    rig.record(1.0, "after")
    rig.recorder.release()
    expected = ["nan"] * keep_nonfinite + ["after", "labels"]
    assert [(row["seq"], row["name"]) for row in rig.rows()] == list(enumerate(expected))


def test_a_held_loss_that_is_not_due_is_stored_only_if_it_is_the_first_nan(rig):
    rig.recorder.hold(True)
    for value in (1.0, math.nan, math.nan):
        rig.record(value, loss=True, due=False)
    rig.recorder.release()
    assert [row["nan_count"] for row in rig.rows()] == [1]


def test_on_full_is_called_with_whole_rows_once_enough_bytes_wait():
    taken = []
    recorder = Recorder("worker_0", 0, "w", None, 10 * KIB, lambda: taken.append(recorder.take()))
    for _ in range(7):
        recorder.record(Request("t", "custom", keep=True), bytes(4 * KIB))
    assert [validated(batch).num_rows for batch in taken] == [3, 3]
    assert 4 * KIB < recorder.waiting_bytes < 5 * KIB


def test_failed_capture_leaves_no_trace():
    recorder = Recorder("worker_0", 0, "w", None, 1 << 40, None)
    request = Request("t", "custom", keep=True, reductions=("median",), replaces=True)
    with pytest.raises(SMDebugValueError, match="nowhere to keep"):
        recorder.record(request, np.ones(2000))
    recorder.record(request, 3.0)
    batch = recorder.take()
    (row,) = validated(batch).to_pylist()
    assert (row["seq"], row["extra"], batch.superseded) == (0, [("median", 3.0)], [])


def test_an_openmp_pool_gives_the_result_of_one_thread(rng):
    runtime = ctypes.CDLL(ctypes.util.find_library("gomp") or ctypes.util.find_library("omp"))
    values = rng.standard_normal(300_001).astype(np.float32) + 1e3
    values[[5, 200_000]] = np.inf, np.nan
    recorder = Recorder("worker_0", 0, "w", None, 1 << 40, None)
    for threads in (1, 2, 7):
        recorder.use_threads(ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p).value, threads)
        recorder.record(Request("t", "custom"), values)
    expected = summarize(values)
    expected |= {name: float(np.float32(expected[name])) for name in ("std", "abs_mean", "l2")}
    assert validated(recorder.take()).select(list(expected)).to_pylist() == [expected] * 3
