"""Writes a file from many buffers while giving up the GIL only once."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.errno cimport EINTR, errno
from libc.stdlib cimport calloc, free
from posix.uio cimport iovec, writev

import os

cdef enum:
    MOST_PIECES = 1024  # that one system call takes
    # Larger writes make Linux cache the file in huge pages, which a virtual machine is slow to supply.
    BYTES_PER_WRITE = 512 << 10
    SMALLEST_RESERVATION = 1 << 20


# Not posix_fallocate, which writes to each block where the filesystem cannot reserve them.
cdef extern from * nogil:
    """
    #include <fcntl.h>
    #ifdef FALLOC_FL_KEEP_SIZE
    #define reserve(descriptor, size) fallocate(descriptor, FALLOC_FL_KEEP_SIZE, 0, size)
    #else
    #define reserve(descriptor, size) 0
    #endif
    """
    int reserve(int descriptor, Py_ssize_t size)


cdef int write_all(int descriptor, iovec *pieces, Py_ssize_t count) noexcept nogil:
    """Returns 0 or an error number."""
    cdef Py_ssize_t batch, size, written
    while count:
        batch = size = 0
        while batch < count and batch < MOST_PIECES and size < BYTES_PER_WRITE:
            size += pieces[batch].iov_len
            batch += 1
        written = writev(descriptor, pieces, batch)
        if written < 0:
            if errno == EINTR:
                continue
            return errno
        while count and <size_t>written >= pieces.iov_len:
            written -= pieces.iov_len
            pieces, count = pieces + 1, count - 1
        if written:
            pieces.iov_base = <char *>pieces.iov_base + written
            pieces.iov_len -= written
    return 0


def write_pieces(int descriptor, list pieces not None, bint is_whole=False):
    """With `is_whole` the pieces are all of a new file, whose blocks are then reserved at once. That
    saves ext4 a fifth of its time. If it fails, the writes find out whether that matters."""
    cdef Py_ssize_t index, size = 0, held = 0, count = len(pieces)
    cdef int error
    cdef Py_buffer *buffers = <Py_buffer *>calloc(count + 1, sizeof(Py_buffer))
    cdef iovec *vectors = <iovec *>calloc(count + 1, sizeof(iovec))
    try:
        if not buffers or not vectors:
            raise MemoryError()
        while held < count:
            PyObject_GetBuffer(pieces[held], buffers + held, PyBUF_SIMPLE)
            vectors[held].iov_base, vectors[held].iov_len = buffers[held].buf, buffers[held].len
            size += buffers[held].len
            held += 1
        with nogil:
            if is_whole and size >= SMALLEST_RESERVATION:
                reserve(descriptor, size)
            error = write_all(descriptor, vectors, count)
        if error:
            raise OSError(error, os.strerror(error))
    finally:
        for index in range(held):
            PyBuffer_Release(buffers + index)
        free(buffers)
        free(vectors)
