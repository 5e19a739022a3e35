"""What goes into save_tensor and save_scalar comes back."""

import collections
import dataclasses
import datetime

import ml_dtypes
import numpy as np
import pytest

import tevent
from tests.runs import every_step, stored
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning

DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
]


@pytest.mark.slow
@pytest.mark.parametrize("columns", [3, 40_000], ids=["inline", "chunked"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_d8_every_bit_pattern_comes_back_in_its_dtype(out_dir, rng, dtype, columns):
    size = np.dtype(dtype).itemsize
    value = rng.integers(0, 256, (5, columns * size), np.uint8).view(dtype).T
    read = stored(out_dir, value).value(0)
    assert (read.dtype, read.shape) == (value.dtype, value.shape)
    assert read.tobytes() == value.tobytes()
    assert read.flags.writeable


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (3, np.array([3])),
        (2.5, np.array([2.5])),
        (True, np.array([True])),
        (2**63, np.array([2**63], np.uint64)),
        (np.float32(2), np.array([2], np.float32)),
        (np.array(7), np.array(7)),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        (np.empty((0, 3), np.float32), np.empty((0, 3), np.float32)),
        (np.array([1, 2], ">i4"), np.array([1, 2], "<i4")),
        ("naïve", np.array(["naïve"])),
        ([["a", '"'], ["猫", ""]], np.array([["a", '"'], ["猫", ""]])),
        (np.array([b"ab"]), np.array(["ab"])),
        (["word"] * 5000, np.array(["word"] * 5000)),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_numbers_lists_and_strings(out_dir, value, expected):
    read = stored(out_dir, value).value(0)
    assert (read.dtype, read.shape) == (expected.dtype, expected.shape)
    assert np.array_equal(read, expected)


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["zstd", "lz4", "snappy", "gzip"])
def test_compression_shrinks_the_files_and_keeps_the_values(out_dir, compression):
    value = np.arange(500_000) % 7
    assert np.array_equal(stored(out_dir, value, compression=compression).value(0), value)
    assert sum(file.stat().st_size for file in out_dir.glob("tensors/*")) < value.nbytes / 4


NAMES = ["../x", "/etc/x", "a\"b'c", "two\nlines", "重み/слой", "", " ", "a\0b", "x" * 10_000, "(["]


def test_names_are_data_and_never_reach_a_path(tmp_path, out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step()
        for index, name in enumerate(NAMES):
            hook.save_tensor(name, np.full(5000, index), name or "default")
            hook.save_scalar(name, index)
    trial = tevent.create_trial(out_dir)
    assert trial.tensor_names() == sorted(NAMES + [f"scalar/{name}" for name in NAMES])
    for index, name in enumerate(NAMES):
        assert trial.tensor(name).value(0)[-1] == trial.tensor(f"scalar/{name}").value(0) == index
        assert trial.tensor_names(collection=name or "default") == [name]
    assert list(tmp_path.iterdir()) == [out_dir]
    files = [path.stem for path in out_dir.rglob("*") if path.is_file()]
    assert set("".join(files)) <= set("0123456789abcdef-")


@pytest.mark.parametrize(
    ("name", "error"),
    [(3, SMDebugTypeError), ([], SMDebugTypeError), ("\ud800", SMDebugValueError)],
)
def test_a_name_that_is_no_text_is_refused(out_dir, name, error):
    hook = every_step(out_dir)
    for save in (hook.save_tensor, hook.save_scalar):
        with pytest.raises(error, match="name"):
            save(name, 1.0)


UNUSABLE = [np.array([{}, None]), np.zeros(2, "M8[s]"), {"a": 1}, object(), None]


@pytest.mark.parametrize("value", UNUSABLE, ids=lambda value: type(value).__name__)
def test_an_unusable_value_is_skipped_with_one_warning(out_dir, value):
    with every_step(out_dir) as hook, pytest.warns(TeventWarning, match="'bad' is not") as caught:
        for _ in range(3):
            hook.begin_step()
            hook.save_tensor("bad", value)
            hook.save_tensor("good", 1)
    assert len(caught) == 1
    trial = tevent.create_trial(out_dir)
    assert (trial.tensor_names(), trial.steps()) == (["good"], [0, 1, 2])


def test_d5_an_error_in_one_hook_stops_neither_it_nor_another(tmp_path):
    strict, other = every_step(tmp_path / "a", on_error="raise"), every_step(tmp_path / "b")
    with pytest.raises(SMDebugTypeError, match="'bad'.*object"):
        strict.save_tensor("bad", np.array([None]))
    for hook in (strict, other):
        hook.save_tensor("good", 1)
        assert tevent.create_trial(hook.out_dir).tensor_names() == ["good"]


def test_save_tensors_names_the_leaves_by_their_paths(out_dir):
    @dataclasses.dataclass
    class State:
        moment: object
        missing: object = None

    pair = collections.namedtuple("pair", "left right")
    with every_step(out_dir) as hook:
        hook.save_tensors({"a": {"b": [np.ones(2), 5]}, 7: State(pair(1.0, np.zeros(1)))}, "state")
        with pytest.raises(SMDebugTypeError, match="save_tensor takes one"):
            hook.save_tensors(np.ones(2))
    trial = tevent.create_trial(out_dir)
    names = ["7.moment.left", "7.moment.right", "a.b.0", "a.b.1"]
    assert trial.tensor_names() == trial.tensor_names(collection="state") == names
    assert trial.tensor("a.b.1").value(0) == 5


def test_d1_every_scalar_is_kept_under_its_step_and_mode(out_dir):
    with tevent.Hook(out_dir, save_config=tevent.SaveConfig(save_interval=3)) as hook:
        for step in range(8):
            hook.set_mode(tevent.modes.TRAIN if step < 6 else tevent.modes.EVAL)
            hook.begin_step()
            hook.save_scalar("loss", step / 2)
    loss = tevent.create_trial(out_dir).tensor("scalar/loss")
    assert {step: value.tolist() for step, value in loss.values().items()} == {
        step: [step / 2] for step in range(8)
    }
    assert loss.steps(tevent.modes.EVAL) == [0, 1]


def test_d1_a_hook_that_never_steps_closes_with_its_scalars_at_step_0(out_dir):
    with tevent.Hook(out_dir) as hook:
        hook.save_scalar("number", 2)
        hook.save_scalar("zero_d", np.array(3.0), timestamp=86400.5)
        assert hook.step == -1
    trial = tevent.create_trial(out_dir)
    assert trial.steps() == [0]
    assert trial.tensor("scalar/number").value(0).shape == (1,)
    assert trial.tensor("scalar/zero_d").value(0).shape == ()
    assert trial.events(regex="zero_d")["time"][0].as_py() == datetime.datetime(
        1970, 1, 2, 0, 0, 0, 500_000, datetime.timezone.utc
    )


@pytest.mark.parametrize("value", [[1, 2], np.empty(0), "5", None], ids=repr)
def test_a_scalar_must_be_one_number(out_dir, value):
    with pytest.raises(SMDebugTypeError, match="scalar 'lr' must be one number"):
        tevent.Hook(out_dir).save_scalar("lr", value)


def test_a_repeated_name_keeps_every_row_and_the_last_answers_unless_it_is_a_loss(out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step()
        for value in (1.0, 2.0, 3.0):
            hook.save_scalar("loss", value)
            hook.save_scalar("rate", value)
    trial = tevent.create_trial(out_dir)
    assert trial.events("loss")["mean"].to_pylist() == [1, 2, 3]
    assert trial.tensor("scalar/loss").value(0) == 3
    assert trial.tensor("scalar/loss").series()[1].tolist() == [2]
    assert trial.tensor("scalar/rate").series()[1].tolist() == [3]


@pytest.mark.parametrize("size", [2, 500_000])
def test_d2_a_tensor_is_copied_at_once_and_filed_under_the_current_step(out_dir, size):
    value = np.zeros(size)
    with tevent.Hook(out_dir, save_config=tevent.SaveConfig(save_interval=2)) as hook:
        for step in range(5):
            hook.begin_step()
            value[:] = step
            hook.save_tensor("x", value)
            value[:] = -1
    values = tevent.create_trial(out_dir).tensor("x").values()
    assert {step: set(value) for step, value in values.items()} == {0: {0}, 2: {2}, 4: {4}}


def test_d2_every_named_collection_counts_even_a_new_one(out_dir):
    with every_step(out_dir, reduction_config=tevent.ReductionConfig(["max"])) as hook:
        hook.begin_step()
        hook.save_tensor("reduced", np.arange(3))
        hook.get_collection("raw").reduction_config = tevent.ReductionConfig(save_raw_tensor=True)
        hook.save_tensor("both", np.arange(3), ["raw", "brand_new"])
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("reduced").reduction_values(0) == {("max", False): 2}
    assert trial.tensor("both").reduction_values(0) == {("max", False): 2}
    assert trial.tensor("both").value(0).tolist() == [0, 1, 2]
    assert trial.tensor_names(collection="raw") == trial.tensor_names(collection="brand_new")
    assert trial.tensor_names(collection="raw") == ["both"]
