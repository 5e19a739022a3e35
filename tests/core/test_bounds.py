"""A source that misdescribes its memory is refused before anything reads it."""

import ctypes
import mmap
import types

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import tevent
from tests.core.dlpack import HandBuilt
from tevent._core.scan import widen
from tevent._core.view import checked_view_of, locate
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning

VALUES = np.arange(24, dtype="f4")
VALUES.flags.writeable = False


def interface(address):
    description = {"version": 3, "shape": (4,), "typestr": "<f4", "data": (address, True)}
    return types.SimpleNamespace(__array_interface__=description)


def outlived():
    owner = np.ones(1 << 20)
    view = owner[9:]
    owner.resize(2, refcheck=False)
    return view


FALSE = {
    "one element too many": lambda: as_strided(VALUES, (25,), (4,)),
    "before the start": lambda: as_strided(VALUES[1:], (3,), (-4,)),
    "strides that wrap around": lambda: as_strided(VALUES, (5,), (1 << 62,)),
    "a view of a false one": lambda: as_strided(VALUES, (1 << 20,), (4,))[100:],
    "a view whose owner shrank": outlived,
    "null plus an offset": lambda: HandBuilt(VALUES, True, data=4000),
    "a capsule that is too long": lambda: HandBuilt(VALUES, False, shape=[1 << 44]),
    "an array interface": lambda: np.asarray(interface(4000)),
    "a buffer": lambda: (ctypes.c_float * 4).from_address(4000),
}


@pytest.mark.parametrize("case", FALSE)
def test_a_false_description_is_refused(case):
    with pytest.raises(SMDebugValueError, match="reach outside its memory"):
        checked_view_of(FALSE[case]())


@pytest.mark.parametrize(
    "values",
    [
        *(VALUES, VALUES[::-1], VALUES[23:], VALUES[24:], VALUES.reshape(4, 6).T[::-2]),
        *(sliding_window_view(VALUES, 5), np.broadcast_to(VALUES, (3, 24))),
        np.frombuffer(VALUES.tobytes(), "f4")[::-1],
        np.asfortranarray(VALUES.reshape(4, 6))[1:, 1:],
        np.zeros(3, "M8[s]").view("i8"),
        np.ones(3, "i1, f4")["f1"],
    ],
)
def test_a_true_one_is_read(values):
    assert widen(checked_view_of(values)).tolist() == values.ravel().tolist()


def test_memory_that_is_mapped_but_cannot_be_read(tmp_path):
    """As a GPU's is, and the end of a file that has been cut short."""
    with pytest.raises(SMDebugValueError, match="reach outside"):
        checked_view_of(mmap.mmap(-1, 1 << 16, prot=0))
    mapped = np.memmap(tmp_path / "file", "u1", "w+", shape=1 << 20)
    assert checked_view_of(mapped).numel == 1 << 20
    (tmp_path / "file").write_bytes(b"short")
    with pytest.raises(SMDebugValueError, match="reach outside"):
        checked_view_of(mapped)


def test_a_host_pointer_is_not_taken_for_a_gpus():
    exporter = HandBuilt(VALUES, True)
    with pytest.raises(SMDebugTypeError, match="type 1, not a CUDA device"):
        locate(exporter.__dlpack__(), on_cuda=True)


@pytest.mark.parametrize("make", [outlived, lambda: [outlived()], lambda: [interface(4000)]])
def test_the_hook_skips_it(out_dir, make):
    with pytest.warns(TeventWarning, match="'x' is not recorded: its pointer"):
        tevent.Hook(out_dir).save_tensor("x", make())
