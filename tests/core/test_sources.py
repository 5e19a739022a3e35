import array
import ctypes
import mmap
import sys

import ml_dtypes
import numpy as np
import pytest

from tests.core.dlpack import HandBuilt
from tests.core.reference import DTYPES, FLOAT8_DTYPES, dtype_of, random_bits
from tests.core.rows import Rig
from tevent._core.scan import summarize, widen
from tevent._core.view import view_of
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

both_capsules = pytest.mark.parametrize("versioned", [False, True], ids=["legacy", "versioned"])


def assert_reads_as(source, values):
    row = Rig().row_of(source, keep=True)
    expected = values.dtype.name, list(values.shape), values.tobytes()
    assert (row["dtype"], row["shape"], row["data"]) == expected


@pytest.mark.parametrize("code", "bBhHiIlLqQfd")
def test_array_module(code):
    assert_reads_as(array.array(code, [1, 0, 100]), np.array([1, 0, 100], code))


def test_bytes_and_memoryviews():
    values = np.arange(24, dtype="f4")
    assert_reads_as(b"\x01\xff", np.array([1, 255], "u1"))
    assert_reads_as(bytearray(), np.zeros(0, "u1"))
    assert_reads_as(mmap.mmap(-1, 10), np.zeros(10, "u1"))
    assert_reads_as(memoryview(values.tobytes()).cast("f", (4, 6)), values.reshape(4, 6))
    assert_reads_as(memoryview(values)[::-5], values[::-5])


def test_ctypes():
    assert_reads_as((ctypes.c_float * 2 * 2)((1, 2), (3, 4)), np.array([[1, 2], [3, 4]], "f4"))
    assert_reads_as((ctypes.c_int32.__ctype_be__ * 2)(1, -2), np.array([1, -2], "i4"))
    assert_reads_as((ctypes.c_long * 1)(-7), np.array([-7], "l"))
    assert_reads_as((ctypes.c_bool * 2)(True, False), np.array([True, False]))
    assert_reads_as(ctypes.c_double(2.5), np.array(2.5))


@pytest.mark.parametrize("number", [2.5, float("nan"), -(2**63), 7, True, False])
def test_python_number_has_one_axis(number):
    assert_reads_as(number, np.array([number]))


def test_integer_beyond_int64_is_refused():
    with pytest.raises(SMDebugValueError, match=f"{2**63} does not fit int64"):
        view_of(2**63)


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_scalar_has_no_axes(dtype):
    values = np.ones((), dtype_of(dtype))
    assert_reads_as(values[()], values)


class Union(ctypes.Union):
    _fields_ = (("real", ctypes.c_float), ("integer", ctypes.c_int32))


REFUSED = {
    "object": np.array([1.0, None]),
    "datetime64": np.zeros(2, "M8[s]"),
    "timedelta64": np.zeros(2, "m8[s]"),
    "('a', '<f4')": np.zeros(2, [("a", "f4")]),
    "V4": np.zeros(2, "V4"),
    "S1": np.array([b"a"]),
    "U1": np.array(["a"]),
    "int4": np.zeros(2, ml_dtypes.int4),
    "float4": np.zeros(2, ml_dtypes.float4_e2m1fn),
    **{
        np.dtype(wide).name: np.zeros(2, wide)
        for wide in (np.longdouble, np.clongdouble)
        if np.dtype(np.longdouble).itemsize > 8
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_unsupported_dtype_is_named(name):
    values = REFUSED[name]
    for source in [values] if name == "object" else [values, values[0]]:
        with pytest.raises(SMDebugTypeError, match="is not supported; tevent takes") as error:
            view_of(source)
        assert name in str(error.value)


@pytest.mark.parametrize("element", [Union, ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p])
def test_ctypes_of_no_number_is_refused(element):
    with pytest.raises(SMDebugTypeError, match="is not supported"):
        view_of((element * 2)())


@pytest.mark.parametrize("source", [None, "text", [1.0], {}])
def test_what_is_no_tensor_is_refused(source):
    with pytest.raises(SMDebugTypeError, match=f"a {type(source).__name__} is neither"):
        view_of(source)


def test_buffer_at_null_is_refused():
    with pytest.raises(SMDebugValueError, match="NULL"):
        summarize((ctypes.c_float * 4).from_address(0))


def test_view_holds_its_buffer_until_it_dies():
    memory = bytearray(b"abc")
    view = view_of(memory)
    assert view_of(view) is view
    with pytest.raises(BufferError):
        memory.clear()
    del view
    memory.clear()


class OldExporter:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self):
        return self.values.__dlpack__()


class Exporter(OldExporter):
    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


@pytest.mark.parametrize("export", [np.ndarray.__dlpack__, OldExporter, Exporter])
def test_numpy_through_dlpack_is_freed_once(rng, export):
    values = random_bits(rng, "float32", (6, 8)).T[::-2]
    references = sys.getrefcount(values)
    view = view_of(export(values))
    assert sys.getrefcount(values) == references + 1
    assert_reads_as(view, values)
    del view
    assert sys.getrefcount(values) == references


def test_capsule_that_another_consumer_took_is_refused():
    capsule = np.ones(3).__dlpack__()
    np.from_dlpack(type("Once", (), {"__dlpack__": lambda self, **options: capsule})())
    with pytest.raises(SMDebugTypeError, match="not an unused DLPack capsule"):
        view_of(capsule)


@both_capsules
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"shape": [2, 3, 4]}, lambda x: x.reshape(2, 3, 4)),
        ({"shape": [6, 4], "strides": [1, 6]}, lambda x: x.reshape(4, 6).T),
        ({"shape": [5], "byte_offset": 12}, lambda x: x[3:8]),
        ({"shape": [12], "strides": [-2], "byte_offset": 92}, lambda x: x[::-2]),
        ({"shape": [1, 24], "strides": [-(2**63), 1]}, lambda x: x[None]),
        ({"shape": None, "byte_offset": 4}, lambda x: x[1, ...]),
        ({"shape": [3, 0], "data": None}, lambda x: x[:0].reshape(3, 0)),
        ({"shape": [3, 0], "strides": [2**62, 1]}, lambda x: x[:0].reshape(3, 0)),
        ({"device_type": 3}, lambda x: x),
        ({"device_type": 11}, lambda x: x),
    ],
)
def test_hand_built_capsule(versioned, fields, expected):
    values = np.arange(24, dtype="f4")
    assert_reads_as(HandBuilt(values, versioned, **fields), expected(values))


@pytest.mark.parametrize("dtype", DTYPES)
def test_dlpack_type_codes(rng, dtype):
    codes = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
    codes |= {name: code for code, name in enumerate(FLOAT8_DTYPES, 7)}
    code = codes[dtype if dtype in codes else dtype.rstrip("0123456789")]
    values = random_bits(rng, dtype, 5)
    assert_reads_as(HandBuilt(values, True, code=code, bits=8 * values.itemsize), values)


def test_mxnet_spells_bool_as_one_unsigned_bit():
    values = np.array([True, False, True])
    assert_reads_as(HandBuilt(values, False, code=1, bits=1), values)


@both_capsules
@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"data": None}, SMDebugValueError, "data pointer is NULL"),
        ({"data": None, "byte_offset": 64}, SMDebugValueError, "data pointer is NULL"),
        ({"data": None, "shape": []}, SMDebugValueError, "data pointer is NULL"),
        ({"shape": None, "ndim": 2}, SMDebugValueError, "shape pointer is NULL"),
        ({"ndim": -1}, SMDebugValueError, "0 to 64 dimensions, not -1"),
        ({"shape": [1] * 65}, SMDebugValueError, "0 to 64 dimensions, not 65"),
        ({"shape": [2, -2]}, SMDebugValueError, r"shape \(2, -2\) is not possible"),
        ({"shape": [-1, 0]}, SMDebugValueError, "is not possible"),
        ({"shape": [2**31, 2**31]}, SMDebugValueError, "is not possible"),
        ({"strides": [2**60]}, SMDebugValueError, "strides"),
        ({"strides": [-(2**61)]}, SMDebugValueError, "strides"),
        ({"strides": [2**62]}, SMDebugValueError, "strides"),
        ({"device_type": 2}, SMDebugTypeError, "device type 2, not the CPU"),
        ({"lanes": 4}, SMDebugTypeError, "code 2, 4 x 32 bits"),
        ({"bits": 128}, SMDebugTypeError, "code 2, 1 x 128 bits"),
        ({"code": 3, "bits": 64}, SMDebugTypeError, "code 3"),
        ({"name": b"used_dltensor"}, SMDebugTypeError, "not an unused DLPack capsule"),
        ({"name": b"arrow_array"}, SMDebugTypeError, "not an unused DLPack capsule"),
    ],
)
def test_bad_capsule_is_refused(versioned, fields, error, message):
    with pytest.raises(error, match=message):
        view_of(HandBuilt(np.ones(4, "f4"), versioned, **fields))


def test_newer_dlpack_is_refused():
    with pytest.raises(SMDebugTypeError, match="DLPack version 2"):
        widen(HandBuilt(np.ones(4, "f4"), True, major=2))
