"""Notices, as rows are made, what is worth a closer look: a jump, or a first NaN or Inf."""

cimport cython
from libc.math cimport INFINITY, fabs, nextafter, sqrt

cdef enum:
    MEAN = 2  # places in te_statistics.statistics
    L2 = 7
    FEWEST_VALUES = 8


@cython.final
cdef class Trend:
    """A running mean of some number, and of its distance from that mean."""

    cdef double mean, distance
    cdef int count

    cdef double highest_usual(self) noexcept:
        """Above this, it has doubled, and risen by far more than it usually moves."""
        return self.mean + max(8 * self.distance, fabs(self.mean)) if self.count >= FEWEST_VALUES else INFINITY

    cdef bint jumps_to(self, double value) noexcept:
        cdef double rise = value - self.mean
        cdef bint jumps = value > self.highest_usual()
        if self.count:
            self.distance += (fabs(rise) - self.distance) / self.count
        self.count = min(self.count + 1, 32)
        self.mean += rise / self.count
        return jumps


cdef class Oddities:
    """A recorder shows it every row. Whoever acts on the two flags also clears them.

    Attributes:
        is_odd: Whether a loss or the gradients' norm has jumped, or a tensor has held its first NaN
            or +Inf. -Inf counts only in a loss, since masks are made of it.
        has_nonfinite_loss: Whether that tensor was a loss.
    """

    def __init__(self):
        self.nonfinite, self.losses, self.norm = set(), {}, Trend()

    def highest_usual(self, str name):
        """A training loss below this is no jump."""
        trend = self.losses.get((name, "TRAIN"))
        return INFINITY if trend is None else nextafter((<Trend>trend).highest_usual(), INFINITY)

    cdef int see(self, str name, str kind, bint is_loss, str mode, const te_statistics *found) except -1:
        if found.counts[0] or found.counts[1] or (is_loss and found.counts[2]):
            if (name, mode) not in self.nonfinite:
                self.nonfinite.add((name, mode))
                self.is_odd = True
                self.has_nonfinite_loss |= is_loss
        elif is_loss and found.has_finite:
            if (trend := self.losses.get((name, mode))) is None:
                trend = self.losses[name, mode] = Trend()
            self.is_odd |= (<Trend>trend).jumps_to(found.statistics[MEAN])
        elif found.has_finite and kind == "gradient":
            self.squares += found.statistics[L2] * found.statistics[L2]
        return 0

    cdef int end_step(self) except -1:
        if self.squares:
            self.is_odd |= (<Trend>self.norm).jumps_to(sqrt(self.squares))
            self.squares = 0
        return 0
