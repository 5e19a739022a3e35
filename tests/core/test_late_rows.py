"""Rows that are made at one time and added at another, as for a device."""

import numpy as np
import pytest

from tests.core.dlpack import HandBuilt
from tests.core.reference import assert_within_bound, random_bits
from tests.core.rows import KIB, Rig, digest_of
from tevent._core.recorder import Request, row_of_parts
from tevent._core.view import locate

OPTIONS = [{}, {"keep": True}, {"digest": True, "histogram": True, "reductions": ("median",)}]


def without(row, *names):
    return {name: value for name, value in row.items() if name not in names}


@pytest.mark.parametrize("options", OPTIONS, ids=repr)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4), (90, 70)])
def test_a_diverted_row_outlives_its_tensor(rng, options, shape):
    rig, rows, values = Rig(), [], random_bits(rng, "float32", shape)
    expected = rig.row_of(values, **options)
    rig.recorder.diverted(rows.append).record(Request("t", "custom", **options), values.copy())
    assert rig.rows() == []
    rig.recorder.move_to(7, "EVAL", 3)
    rig.recorder.add(rows.pop())
    (found,) = rig.rows()
    assert (found["step"], found["mode"], found["seq"]) == (7, "EVAL", 1)
    moved = "step", "mode", "mode_step", "seq", "time"
    assert without(found, *moved) == without(expected, *moved)


@pytest.mark.parametrize("options", OPTIONS, ids=repr)
@pytest.mark.parametrize(("size", "piece"), [(0, 1), (100, 7), (9000, 9000), (300_000, 70_001)])
def test_a_tensor_in_pieces_gives_the_same_row(rng, options, size, piece):
    rig, values = Rig(), rng.standard_normal(size)
    rig.recorder.diverted(rig.recorder.add).record_pieces(
        Request("t", "custom", **options),
        "float64",
        (size,),
        lambda first: values[first : first + piece].copy().view(np.uint8),
        5,
    )
    (found,), expected = rig.rows(), rig.row_of(values, "whole", **options)
    assert_within_bound(found, values)
    assert all(found[name] == expected[name] for name in ("digest", "histogram", "extra", "data"))
    if options.get("keep") and size > 100:
        assert digest_of(rig.bytes_of(found)) == found["digest"] == digest_of(values.tobytes())
        offsets, sizes = zip(*((c[2], len(c[3]) // 8) for c in rig.chunks_of(found)), strict=True)
        assert list(offsets) == np.cumsum([0, *sizes[:-1]]).tolist()


def test_a_piece_without_a_whole_element_is_an_error():
    recorder = Rig().recorder.diverted(print)
    with pytest.raises(ValueError, match="must hold an element"):
        recorder.record_pieces(Request("t", "custom"), "int64", (2,), lambda _: bytes(7), 0)


def test_parts_of_different_scales_are_merged():
    # Each is a te_part of summary.h.
    parts = [
        [1, 0, 0, 0, 2, 6, 2, 2, 1, 1, 1, 2, 4],
        [0, 1, 1, 0, *[np.nan] * 3, 0, *[np.nan] * 5],
        [0, 0, 0, 1, -8, 0, 0, 2, 3, -1, 0.5, 0.5, 1],
    ]
    rig = Rig()
    row = row_of_parts(Request("t", "custom"), "float32", (7,), np.array(parts, float), 0)
    assert row.nonfinite_counts == (1, 1, 1)
    rig.recorder.add(row)
    assert_within_bound(rig.rows()[0], np.array([np.nan, 2, 6, np.inf, -np.inf, -8, 0]))
    with pytest.raises(ValueError, match="13 fields"):
        row_of_parts(Request("t", "custom"), "float32", (7,), np.zeros((1, 12)), 0)


def test_staging_frees_what_it_gives_up(rng):
    rig = Rig(256 * KIB)
    rig.record(rng.bytes(250 * KIB), keep=True)
    rig.staging.give_up(100 * KIB)
    assert rig.staging.capacity == 128 * KIB
    rig.flush()
    (row,) = rig.rows()
    resident = [rig.staging.chunks(**part) is not None for part in row["blob_parts"]]
    assert resident == [False, False, True, True]
    with pytest.raises(ValueError, match="one segment must remain"):
        rig.staging.give_up(65 * KIB)


@pytest.mark.parametrize(
    ("strides", "in_order"), [(None, True), ([3, 99, 1], True), ([1, 1, 2], False)]
)
def test_a_device_tensor_is_located_without_being_read(strides, in_order):
    fields = {"data": 4096, "byte_offset": 8, "shape": [2, 1, 3], "strides": strides}
    exporter = HandBuilt(np.zeros(0), True, device_type=2, **fields)
    assert locate(exporter.__dlpack__()) == (4104, "float32", (2, 1, 3), in_order)
