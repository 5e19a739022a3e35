"""Adds up the time that a script spends in the hook."""

cimport cython
from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from functools import partial


cdef inline int64_t now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * <int64_t>1_000_000_000 + time.tv_nsec


@cython.final
cdef class Stopwatch:
    """Runs while any thread is in a timed call, so calls that nest or overlap count once."""

    cdef int64_t calls, since, nanoseconds

    @property
    def seconds(self):
        """The total so far, with the calls that are under way."""
        return (self.nanoseconds + (now() - self.since if self.calls else 0)) / 1e9

    def timed(self, function):
        """Returns `function`, with the stopwatch running during each call of it."""
        return partial(self._call, function)

    cpdef start(self):
        if not self.calls:
            self.since = now()
        self.calls += 1

    cpdef stop(self):
        self.calls -= 1
        if not self.calls:
            self.nanoseconds += now() - self.since

    def _call(self, function, /, *args, **kwargs):
        self.start()
        try:
            return function(*args, **kwargs)
        finally:
            self.stop()
