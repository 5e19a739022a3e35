"""A sparse tensor is reduced on its device, unless its dense bytes are needed."""

import numpy as np
import pytest

import tevent
from tests.core.reference import assert_within_bound
from tests.devices.simulated import SimulatedDevice, SimulatedHook
from tests.runs import every_step
from tevent.adapter import Request
from tevent.adapter.gpu import Sparse


@pytest.mark.parametrize("in_batch", [False, True])
@pytest.mark.parametrize("option", ["replaces", "histogram", "digest", "keep"])
def test_the_row_counts_the_zeros(out_dir, option, in_batch):
    dense, reads = np.array([[0.0, 0], [1, 5], [0, 0]]), []
    with every_step(out_dir, SimulatedHook, on_error="raise") as hook:
        sink, request = hook.session.sink, Request("x", "custom", **{option: True})
        stored = sink.source(SimulatedDevice().array(dense[1]))
        sparse = Sparse((3, 2), lambda: reads.append(1) or ([1], dense[1]), lambda: stored)
        hook.begin_step()
        sink.record_many([request], [sparse]) if in_batch else sink.record(request, sparse)
    (row,) = tevent.create_trial(out_dir).events().to_pylist()
    assert_within_bound(row, dense)
    assert (row["shape"], bool(reads)) == ([3, 2], option in ("digest", "keep"))
