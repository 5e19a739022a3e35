from libc.stdint cimport int64_t

from tevent._core.native cimport te_dl_exchange, te_dl_tensor, te_dtype, te_view

ctypedef union Number:
    double real
    int64_t integer


cdef class DType:
    cdef readonly str name
    cdef te_dtype native
    cdef double table[256]
    cdef bint has_table


cdef class View:
    cdef te_view native
    cdef readonly DType dtype
    cdef object owner
    cdef Py_buffer buffer
    cdef Number number

    cdef tuple shape(self)
    cdef int set_dtype(self, DType dtype, int ndim) except -1
    cdef int finish(self, bint has_strides) except -1
    cdef bint find_span(self, size_t *start, size_t *end) noexcept
    cdef int from_number(self, number) except -1
    cdef int from_buffer(self, source) except -1
    cdef int from_capsule(self, capsule) except -1
    cdef int from_host_description(self, const te_dl_tensor *tensor) except -1
    cdef int from_description(self, const te_dl_tensor *tensor) except -1
    cdef int set_element_strides(self, const int64_t *strides) except -1


cdef class Lender:
    cdef public tuple types
    cdef object storage_of, is_negated
    cdef te_dl_exchange *api

    cpdef View view(self, tensor)
    cdef View view_on(self, tensor, int device_type, int *index)
    cdef View cuda_view(self, tensor, int *index)
    cdef size_t cuda_stream(self, int index) except? 0


cdef View view_without_memory(str dtype, tuple shape)
cpdef View view_of(source)
