from libc.stdint cimport int64_t

from tevent._core.native cimport te_pool
from tevent._core.scan cimport Scan


cdef class Segment:
    cdef readonly str file
    cdef readonly object memory
    cdef readonly list blobs, dtypes, offsets, bounds, group_starts
    cdef char *start
    cdef int64_t used, group_bytes


cdef class Blob:
    cdef str key
    cdef int64_t digest
    cdef tuple signature
    cdef list parts
    cdef int64_t holders


cdef class Known:
    cdef dict by_signature, latest
    cdef list replaced
    cdef int64_t step

    cdef int hold(self, str name, Blob blob, int64_t step) except -1
    cdef int release(self, Blob blob) except -1


cdef class Staging:
    cdef readonly int64_t segment_bytes, sealed_count
    cdef readonly double waited_seconds  # in all, for the store to free a segment
    cdef double copied_at
    cdef int64_t recycled_count, allocated, unallocated, blob_count, shared_group_bytes
    cdef str key_prefix
    cdef object file_name, sealed, vacancies, producer_lock, segment_lock
    cdef list free
    cdef bytearray slab
    cdef dict resident
    cdef Known known
    cdef Segment open
    cdef bint stopped, has_turn

    cdef Blob keep(self, str name, str dtype, Scan scan, int64_t step, te_pool pool)
    cdef int copy_chunk(self, Blob blob, str dtype, Scan scan, hasher, te_pool pool) except -1
    cdef int open_segment(self) except -1
    cdef int copy_elements(self, Scan scan, int64_t size, hasher, char *target, te_pool pool) except -1
    cdef object take_memory(self)
    cdef int await_vacancy(self, seconds) except -1
    cdef int shrink(self) except -1
    cdef int seal_open(self) except -1
