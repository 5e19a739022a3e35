from collections import deque

import pytest

from tests.core.rows import KIB, MIB, Rig
from tests.devices.simulated import SimulatedDevice
from tevent._devices.pinned import PinnedBuffers


@pytest.mark.parametrize("cap", [16 * KIB, 48 * KIB, 1000 * KIB, 5 * MIB])
def test_buffers_in_use_never_overlap_and_all_room_comes_back(rng, cap):
    staging, device, held = Rig(cap).staging, SimulatedDevice(), deque()
    pinned = PinnedBuffers(staging)
    for turn in range(1000):
        size = int(pinned.largest ** rng.uniform(0, 1))
        while (buffer := pinned.take(size, device)) is None:
            assert held, "there is no room, though nothing is in use"
            assert (held[0][0] == held[0][1]).all()
            held.popleft()
        buffer[:] = turn % 256
        held.append((buffer, turn % 256))
        assert buffer.size == size
        del buffer
    held.clear()
    assert pinned.take(pinned.largest, device) is not None
    assert sum(device.pinned) + staging.capacity <= cap
    assert staging.capacity >= 2 * staging.segment_bytes
