from tevent._core.native cimport te_statistics


cdef class Oddities:
    cdef public bint is_odd, has_nonfinite_loss
    cdef set nonfinite
    cdef dict losses
    cdef object norm
    cdef double squares

    cdef int see(self, str name, str kind, bint is_loss, str mode, const te_statistics *found) except -1
    cdef int end_step(self) except -1
