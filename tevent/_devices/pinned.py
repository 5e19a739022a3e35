"""The host buffers through which a device's values travel."""

from __future__ import annotations

import threading
import weakref
from collections import deque

from tevent._core.staging import Staging
from tevent._devices.device import Bytes, Device

SMALL_RING_BYTES = 1 << 20
ALIGNMENT = 64


def _power_of_two_within(size: int) -> int:
    """The largest power of two up to `size`. PyTorch rounds pinned memory up to one."""
    return 1 << size.bit_length() - 1


class _Ring:
    """A ring buffer of pinned memory, whose parts are released in the order of their taking."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._memory: Bytes | None = None
        self._taken: deque[tuple[int, int, weakref.ref[Bytes]]] = deque()

    def take(self, size: int, device: Device) -> Bytes | None:
        taken = self._taken
        while taken and taken[0][2]() is None:
            taken.popleft()
        start, limit = 0, self.size
        if taken:
            oldest, start = taken[0][0], taken[-1][1]
            if start <= oldest:
                limit = oldest
            elif start + size > limit:
                start, limit = 0, oldest
        if start + size > limit:
            return None
        if self._memory is None:
            self._memory = device.pin(self.size)
        buffer = self._memory[start : start + size]
        taken.append((start, start + size + -size % ALIGNMENT, weakref.ref(buffer)))
        return buffer


class PinnedBuffers:
    """Takes up to half of the staging's cap. The large ring is pinned only once the small one does
    not suffice, so a run that keeps a few scalars pins little."""

    def __init__(self, staging: Staging) -> None:
        half = staging.capacity // 2
        small = min(SMALL_RING_BYTES, _power_of_two_within(half // 16))
        self.largest = _power_of_two_within(half - small)
        self._rings = _Ring(small), _Ring(self.largest)
        self._staging: Staging | None = staging
        self._lock = threading.Lock()

    def take(self, size: int, device: Device) -> Bytes | None:
        """A buffer, or None if there is no room now. It is in use while that very array lives."""
        # A signal handler may have interrupted the lock's holder.
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self._staging:
                self._staging.give_up(sum(ring.size for ring in self._rings))
                self._staging = None
            for ring in self._rings:
                if (buffer := ring.take(size, device)) is not None:
                    return buffer
            return None
        finally:
            self._lock.release()
