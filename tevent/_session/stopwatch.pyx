"""Adds up the time that a script spends in the hook."""

cimport cython

from functools import partial


@cython.final
cdef class Stopwatch:
    """Runs while any thread is in a timed call, so calls that nest or overlap count once.

    Attributes:
        catch_up: None, or what brings the session up to date. Each timed call begins with it.
    """

    @property
    def seconds(self):
        """The total so far, with the calls that are under way."""
        return (self.nanoseconds + (now() - self.since if self.calls else 0)) / 1e9

    def add(self, double seconds):
        """For work that is done on a framework's own thread or, if negative, that is the script's."""
        self.nanoseconds += <int64_t>(seconds * 1e9)

    def timed(self, function):
        """Returns `function`, with the stopwatch running during each call of it."""
        return partial(self._call, function)

    def _call(self, function, /, *args, **kwargs):
        if not self.calls:
            self.since = now()
        self.calls += 1
        try:
            if self.catch_up is not None:
                self.catch_up()
            return function(*args, **kwargs)
        finally:
            self.calls -= 1
            if not self.calls:
                self.nanoseconds += now() - self.since
