"""A sparse tensor gives the row of the dense one."""

import numpy as np
import pytest

from tests.core.reference import assert_within_bound
from tests.core.rows import Rig
from tevent._core.extras import EXTRA_REDUCTIONS
from tevent._core.recorder import Request, row_of_parts
from tevent._core.sparse import Sparse
from tevent.exceptions import SMDebugValueError

EXTRAS = tuple(sorted(EXTRA_REDUCTIONS))


def sparse_of(dense):
    rows = np.flatnonzero(dense.any(axis=1))
    return Sparse(dense.shape, lambda: (rows, np.asfortranarray(dense[rows])))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"digest": True}, {"keep": True}], ids=repr)
@pytest.mark.parametrize("share", [0, 0.1, 0.6, 1])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((0, 2), "f4"), ((9, 3), "i2"), ((50_000, 7), "f4"), ((3, 140_001), "f8")]
)
def test_the_row_is_that_of_the_dense_tensor(rng, options, share, shape, dtype):
    dense = (rng.standard_normal(shape) * 4 + 3).astype(dtype)
    dense[rng.random(len(dense)) >= share] = 0
    rig, options = Rig(), {"histogram": True, **options}
    row = rig.row_of(sparse_of(dense), **options)
    expected = rig.row_of(dense, "dense", **options)
    assert_within_bound(row, dense)
    for column in ("dtype", "shape", "histogram", "digest"):
        assert row[column] == expected[column]
    assert rig.bytes_of(row) == rig.bytes_of(expected)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("zeros", [0, 1, 2, 3, 50])
@pytest.mark.parametrize("values", [[], [2, 3, 7], [-5, -1], [-2, 4, 6], [1, np.nan], [np.inf]])
def test_extras_count_the_zeros(values, zeros, keep):
    rig, dense = Rig(), np.array([0.0] * zeros + values).reshape(-1, 1)
    found, expected = (
        dict(rig.row_of(source, reductions=EXTRAS, keep=keep)["extra"])
        for source in (sparse_of(dense), dense)
    )
    assert found == {k: v and pytest.approx(v, rel=1e-12) for k, v in expected.items()}


def test_a_tensor_that_no_memory_could_hold_has_an_exact_mean():
    sparse = Sparse((10**15,), lambda: (np.array([5, 10**14]), np.array([3.0, 4.0])))
    row = Rig().row_of(sparse, reductions=("median",))
    assert (row["zero_count"], row["min"], row["extra"]) == (10**15 - 2, 0, [("median", 0)])
    assert (row["mean"], row["l2"]) == pytest.approx((7e-15, 5), rel=1e-12, abs=0)


def test_a_devices_parts_gain_the_zeros():
    parts = np.array([[1, 0, 0, 0, 2, 6, 2, 2, 1, 1, 1, 2, 4]], float)
    rig, request = Rig(), Request("t", "custom", dense_shape=(2, 3))
    rig.recorder.add(row_of_parts(request, "float32", (3,), parts, 0))
    (row,) = rig.rows()
    assert row["shape"] == [2, 3]
    assert_within_bound(row, np.array([np.nan, 2, 6, 0, 0, 0]))


@pytest.mark.parametrize("keep", [False, True])
def test_a_non_finite_one_is_reported_as_itself(keep):
    rig, seen, sparse = Rig(), [], sparse_of(np.array([[0], [np.nan]]))
    rig.recorder.on_nonfinite = lambda request, *rest: seen.append(rest)
    assert rig.row_of(sparse, loss=True, due=False, keep=keep)["zero_count"] == 1
    assert seen == [(sparse, 1, 0, 0)]


@pytest.mark.parametrize("blocks", [[-1, 0], [0, 4], [1, 1], [2, 1], [0, 1, 2], []], ids=str)
def test_wrong_indices_are_refused(blocks):
    with pytest.raises(SMDebugValueError, match="sparse indices"):
        Rig().record(Sparse((4, 2), lambda: (np.array(blocks), np.ones(4))), keep=True)
