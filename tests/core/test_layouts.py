import math

import numpy as np
import pytest

from tests.core.inputs import draw
from tests.core.reference import DTYPES, as_float64, assert_within_bound, random_bits
from tests.core.rows import Rig, digest_of
from tevent._core.scan import summarize, widen


def unaligned(values):
    memory = np.zeros(values.nbytes + 1, "u1")[1:]
    memory[:] = values.ravel().view("u1")
    return memory.view(values.dtype).reshape(values.shape)


def read_only(values):
    return np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape)


def swapped(values):
    """The same elements, big-endian."""
    unit = values.itemsize // (2 if values.dtype.kind == "c" else 1)
    units = values.view(f"u{unit}").byteswap()
    return units.view(values.dtype.newbyteorder(">"))


# Each takes a dense tensor of three axes.
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "channels_last": lambda x: x.transpose(1, 2, 0),
    "strided": lambda x: x[:, :, ::3],
    "cropped": lambda x: x[1:, 2:-1, 1:],
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "partly_reversed": lambda x: x[:, ::-2],
    "broadcast_outer": lambda x: np.broadcast_to(x[:1], x.shape),
    "broadcast_inner": lambda x: np.broadcast_to(x[:, :, :1], x.shape),
    "broadcast_all": lambda x: np.broadcast_to(x[:1, :1, :1], x.shape),
    "overlapping": lambda x: np.ndarray((x.size - 3, 3), x.dtype, x, strides=[x.itemsize] * 2),
    "axes_of_one": lambda x: x[None, :, None, :1, None],
    "empty": lambda x: x[:, :0],
    "empty_reversed": lambda x: x[::-1, :0].T,
    "no_dimensions": lambda x: x[1, 1, 1, ...],
    "unaligned": unaligned,
    "read_only": read_only,
}


def check(source, values):
    """`source` holds `values`, whichever way it is read."""
    rig, content = Rig(), values.tobytes()
    kept, hashed = rig.row_of(source, keep=True), rig.row_of(source, digest=True)
    for row in (kept, hashed, rig.row_of(source)):
        assert (row["dtype"], row["shape"]) == (values.dtype.name, list(values.shape))
        assert_within_bound(row, values)
    assert rig.bytes_of(kept) == content
    assert kept["digest"] == hashed["digest"] == digest_of(content)
    assert np.array_equal(widen(source), as_float64(values), equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(rng, layout):
    for dtype in ["int8", "bfloat16", "float32", "float64", "complex128"]:  # each element size
        for shape in [(3, 5, 4), (7, 41, 67)]:
            values = draw(rng, "one_nonfinite", dtype, math.prod(shape)).reshape(shape)
            check(LAYOUTS[layout](values), LAYOUTS[layout](values))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_big_endian_is_stored_little_endian(rng, dtype):
    values = draw(rng, "one_nonfinite", dtype, 9000).reshape(90, 100)
    check(swapped(values), values)
    check(swapped(values)[::-7, :3].T, values[::-7, :3].T)


@pytest.mark.slow
def test_random_views(rng):
    for _ in range(150):
        shape = rng.integers(1, 9, rng.integers(1, 7))
        values = random_bits(rng, rng.choice(["uint8", "float16", "float32", "int64"]), shape)
        values = values[tuple(slice(None, None, rng.choice([1, 1, 1, -1, 2, -3])) for _ in shape)]
        values = values.transpose(rng.permutation(len(shape)))
        check(values, values)


def test_field_of_a_packed_record_has_a_stride_of_no_whole_element(rng):
    records = np.zeros(5000, [("flag", "u1"), ("value", "f4")])
    records["value"] = rng.standard_normal(5000)
    check(records["value"], records["value"])


def test_many_dimensions(rng):
    values = random_bits(rng, "float32", [2] * 14 + [1] * 18).T
    check(values, values)
    deepest = memoryview(b"abcdefgh").cast("B", [2, 2, 2] + [1] * 61)
    row = Rig().row_of(deepest, keep=True)
    assert (row["shape"], row["data"]) == (list(deepest.shape), b"abcdefgh")


def test_strided_tensor_of_several_chunks(rng):
    values = random_bits(rng, "float32", (701, 1003)).T[::-1]
    check(values, values)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_more_than_2_to_the_31_elements(dtype):
    size = 2**31 + 10_007
    values = np.zeros(size, dtype)  # untouched pages take no memory
    values[[5, 2**31 + 9_000]] = -3, 100
    row = Rig().row_of(values)
    assert (row["shape"], row["numel"], row["zero_count"]) == ([size], size, size - 2)
    assert (row["min"], row["max"]) == (-3, 100)
    expected = {"mean": 97 / size, "abs_mean": 103 / size, "std": math.sqrt(10_009 / size)}
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.slow
def test_strides_of_more_than_2_to_the_32_bytes():
    memory = np.zeros(2**32 + 8, "i1")
    memory[[0, 2**32 + 7]] = 1, 2
    check(memory[:: -(2**32 + 7)], np.array([2, 1], "i1"))
    assert summarize(memory[:: 2**32 + 7])["max"] == 2
