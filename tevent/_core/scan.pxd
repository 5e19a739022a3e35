from libc.stdint cimport int64_t

from tevent._core.native cimport te_cursor, te_dtype, te_part, te_pool, te_statistics, te_summary
from tevent._core.view cimport View

cdef extern from "summary.h" nogil:
    ctypedef struct te_keys:
        int lowest, highest

    te_keys te_keys_of(const te_dtype *)
    void te_histogram_clear(int64_t *histogram, te_keys)

cdef enum:
    MOST_SCANS = 64  # in one call of `reduce_together`


cdef class Scan:
    cdef View view
    cdef te_cursor cursor
    cdef te_summary summary
    cdef te_statistics statistics
    cdef int64_t *histogram
    cdef te_keys keys
    cdef object read_piece
    cdef View piece
    cdef int64_t end

    cdef void rewind(self, bint any_order) noexcept
    cdef bint more(self) except -1
    cdef void advance(self, int64_t count, char *copy) noexcept
    cdef void advance_nogil(self, int64_t count, char *copy) noexcept nogil
    cdef void reduce(self, te_pool pool) noexcept
    cdef int64_t reduce_and_hash(self) except? -1
    cdef int64_t hash_of_start(self) except? -1
    cdef int add_parts(self, const double[:, ::1] parts) except -1
    cdef int take_parts(self, const te_part *parts, Py_ssize_t count) except -1
    cdef const te_statistics *finish(self) noexcept
    cdef object widened(self)


cdef void add_dense(te_summary *, const te_dtype *, const char *data, int64_t count, te_pool) noexcept nogil
cdef Scan scan_of(View view, bint histogram)
cdef dict summary_of(Scan scan)
cdef bint are_alike(View left, View right) noexcept
cdef bint can_subtract(View left, View right) noexcept
cdef int reduce_together(list scans, te_pool pool) except -1
cdef int64_t hash_of(const char *data, Py_ssize_t size) except? -1
