"""One pass over a tensor, on the kernels chosen for this processor."""

cimport cython
from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free

from tevent._core.native cimport *
from tevent._core.view cimport View, view_of, view_without_memory

import os

import numpy
import xxhash

from tevent.exceptions import SMDebugValueError

cdef enum:
    # Below this, giving up the GIL costs more than the work done without it.
    NOGIL_BYTES = 1 << 16
    # Hashed right after it is reduced, while it is still in the second-level cache.
    HASH_SLAB_BYTES = 1 << 18
    START_BYTES = 4096

COUNTS = ("nan_count", "posinf_count", "neginf_count", "zero_count")
STATISTICS = ("min", "max", "mean", "std", "abs_min", "abs_max", "abs_mean", "l2")

cdef const te_kernels *kernels = te_supported_kernels(0)
cdef object hash_at_once = xxhash.xxh3_64_intdigest

# Zeroed, and kept for the next scans: a new one takes longer to clear than a small tensor to reduce.
cdef int64_t *spare_histograms[MOST_SCANS]
cdef int spare_count = 0


def instruction_set():
    """Returns the name of the vector instruction set that the kernels run on, such as "avx2".

    The variable `TEVENT_ISA` forces one.
    """
    return kernels.name.decode()


def supported_instruction_sets():
    """The instruction sets that this processor has kernels for, widest first."""
    names = []
    while te_supported_kernels(len(names)):
        names.append(te_supported_kernels(len(names)).name.decode())
    return names


def use_instruction_set(name):
    global kernels
    supported = supported_instruction_sets()
    wanted = name.strip().lower()
    if wanted == "baseline":
        wanted = supported[len(supported) - 1]
    if wanted not in supported:
        raise SMDebugValueError(
            f"TEVENT_ISA={name!r} is not an instruction set of this processor; "
            f"valid: {', '.join(supported)}, baseline"
        )
    kernels = te_supported_kernels(supported.index(wanted))


if os.environ.get("TEVENT_ISA"):
    use_instruction_set(os.environ["TEVENT_ISA"])


cdef int64_t hash_of(const char *data, Py_ssize_t size) except? -1:
    return <int64_t><uint64_t>hash_at_once(PyMemoryView_FromMemory(<char *>data, size, PyBUF_READ))


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Scan:
    """With `read_piece`, the view has no memory: `read_piece(index)` gives the bytes of some elements
    from that one on. `end` is the index at which the cursor runs out. `keys` are those that the
    histogram may hold, all 0 until the first pass."""

    def __dealloc__(self):
        global spare_count
        if self.histogram and spare_count < MOST_SCANS:
            te_histogram_clear(self.histogram, self.keys)
            spare_histograms[spare_count] = self.histogram
            spare_count += 1
        else:
            free(self.histogram)

    cdef void rewind(self, bint any_order) noexcept:
        if self.read_piece is None:
            te_cursor_open(&self.cursor, &self.view.native, any_order)
        else:
            te_cursor_open_dense(&self.cursor, NULL, 0, self.view.native.dtype.size)
        self.end = self.cursor.remaining
        te_summary_open(&self.summary, kernels, self.histogram)
        if self.histogram:
            te_histogram_clear(self.histogram, self.keys)
            self.keys = te_keys_of(&self.view.native.dtype)

    cdef bint more(self) except -1:
        """Whether elements are left. If so, the cursor has some of them."""
        cdef int64_t count, left = self.view.native.numel - self.end
        if left and not self.cursor.remaining:
            self.piece = view_of(memoryview(self.read_piece(self.end)).cast("B"))
            count = min(self.piece.native.numel // self.view.native.dtype.size, left)
            if not count:
                raise ValueError("a piece must hold an element")
            te_cursor_open_dense(&self.cursor, self.piece.native.data, count, self.view.native.dtype.size)
            self.end += count
        return self.cursor.remaining != 0

    cdef void advance(self, int64_t count, char *copy) noexcept:
        """Reduces the next `count` elements, and packs them into `copy` unless it is NULL."""
        if count * self.view.native.dtype.size < NOGIL_BYTES:
            self.advance_nogil(count, copy)
        else:
            with nogil:
                self.advance_nogil(count, copy)

    cdef void advance_nogil(self, int64_t count, char *copy) noexcept nogil:
        te_summary_add(&self.summary, &self.view.native.dtype, &self.cursor, count, copy)

    cdef void reduce(self, te_pool pool) noexcept:
        cdef const te_dtype *dtype = &self.view.native.dtype
        self.rewind(True)
        if self.cursor.remaining * dtype.size < NOGIL_BYTES:
            te_summary_add_all(&self.summary, dtype, &self.cursor, pool)
        else:
            with nogil:
                te_summary_add_all(&self.summary, dtype, &self.cursor, pool)

    cdef int64_t reduce_and_hash(self) except? -1:
        cdef int64_t count, size = self.view.native.dtype.size
        cdef const char *slab
        cdef char *copy = NULL
        self.rewind(False)
        if not te_cursor_is_dense(&self.cursor):
            scratch = bytearray(min(self.cursor.remaining * size, <int64_t>HASH_SLAB_BYTES))
            copy = scratch
        hasher = xxhash.xxh3_64()
        while self.more():
            count = min(self.cursor.remaining, HASH_SLAB_BYTES // size)
            slab = <const char *>copy if copy else self.cursor.next
            self.advance(count, copy)
            hasher.update(PyMemoryView_FromMemory(<char *>slab, count * size, PyBUF_READ))
        return <int64_t><uint64_t>hasher.intdigest()

    cdef int64_t hash_of_start(self) except? -1:
        """A cheap sign of whether the tensor has changed."""
        cdef char scratch[START_BYTES]
        self.rewind(False)
        self.more()
        cdef int64_t size = self.view.native.dtype.size
        cdef int64_t count = min(self.cursor.remaining, START_BYTES // size)
        return hash_of(te_cursor_read(&self.cursor, count, scratch), count * size)

    cdef int add_parts(self, const double[:, ::1] parts) except -1:
        """Takes a device's results in place of a pass. Each row is a te_part."""
        if parts.shape[1] * sizeof(double) != sizeof(te_part):
            raise ValueError(f"a part has {sizeof(te_part) // sizeof(double)} fields")
        return self.take_parts(<const te_part *>&parts[0, 0], parts.shape[0])

    cdef int take_parts(self, const te_part *parts, Py_ssize_t count) except -1:
        cdef const te_part *part
        cdef double counted = 0
        cdef Py_ssize_t index
        te_summary_open(&self.summary, kernels, NULL)
        for index in range(count):
            part = parts + index
            counted += part.count + part.nan_count + part.posinf_count + part.neginf_count
            if not 0 <= counted <= self.view.native.numel:
                break
            te_summary_add_part(&self.summary, part)
        if counted != self.view.native.numel:
            raise SMDebugValueError(
                f"the device counted {counted:.0f} elements in a tensor of {self.view.native.numel}"
            )
        return 0

    cdef const te_statistics *finish(self) noexcept:
        te_summary_finish(&self.summary, &self.statistics)
        return &self.statistics

    cdef object widened(self):
        cdef char scratch[START_BYTES]
        cdef const te_dtype *dtype = &self.view.native.dtype
        cdef int64_t count, done = 0
        values = numpy.empty(self.view.native.numel)
        cdef double[::1] out = values
        self.rewind(False)
        while self.more():
            with nogil:
                mode = te_honour_subnormals()
                while self.cursor.remaining:
                    count = min(self.cursor.remaining, START_BYTES // dtype.size)
                    te_widen(dtype, te_cursor_read(&self.cursor, count, scratch), count, &out[done])
                    done += count
                te_restore_float_mode(mode)
        return values


cdef void add_dense(te_summary *summary, const te_dtype *dtype, const char *data, int64_t count, te_pool pool) noexcept nogil:
    """The pass of a rewound scan, for a thread that never takes the GIL."""
    cdef te_cursor cursor
    te_cursor_open_dense(&cursor, data, count, dtype.size)
    te_summary_add_all(summary, dtype, &cursor, pool)


cdef Scan scan_of(View view, bint histogram):
    global spare_count
    cdef Scan scan = Scan.__new__(Scan)
    scan.view = view
    if histogram and spare_count:
        spare_count -= 1
        scan.histogram = spare_histograms[spare_count]
    elif histogram:
        scan.histogram = <int64_t *>calloc(TE_HISTOGRAM_BINS, sizeof(int64_t))
        if not scan.histogram:
            raise MemoryError()
    return scan


cdef bint are_alike(View left, View right) noexcept:
    """Whether the two are dense, and laid out alike."""
    cdef te_cursor cursor
    cdef int axis
    if left is None or right is None or left.dtype is not right.dtype or left.native.ndim != right.native.ndim:
        return False
    for axis in range(left.native.ndim):
        if left.native.shape[axis] != right.native.shape[axis]:
            return False
        if left.native.strides[axis] != right.native.strides[axis] or left.native.strides[axis] < 0:
            return False
    te_cursor_open(&cursor, &left.native, True)
    return te_cursor_is_dense(&cursor) and not right.native.big_endian


cdef bint can_subtract(View left, View right) noexcept:
    return are_alike(left, right) and te_can_subtract(&left.native.dtype)


cdef int reduce_together(list scans, te_pool pool) except -1:
    """As `Scan.reduce` for each. A scan comes with None, or with a view to subtract from its own."""
    cdef te_task tasks[MOST_SCANS]
    cdef int index, count = len(scans)
    cdef double size = 0
    cdef Scan scan
    cdef View minus
    for index in range(count):
        scan, minus = <tuple>scans[index]
        scan.rewind(True)
        tasks[index] = te_task(&scan.summary, &scan.view.native.dtype, &scan.cursor, NULL)
        if minus is not None:
            tasks[index].minus = minus.native.data
        size += scan.cursor.remaining * scan.view.native.dtype.size
    if count < 1:
        return 0
    if size <= <double>NOGIL_BYTES:
        te_run_tasks(tasks, count, pool)
    else:
        with nogil:
            te_run_tasks(tasks, count, pool)
    return 0


def widen(source):
    """The elements as a flat float64 array; complex ones as their magnitude."""
    return scan_of(view_of(source), False).widened()


def summarize(source, bint histogram=False):
    """The counts and statistics that a row of the events table would hold for `source`.

    With `histogram`, that too, as a dict from key to count.
    """
    cdef Scan scan = scan_of(view_of(source), histogram)
    cdef te_pool no_threads
    no_threads.run, no_threads.threads = NULL, 1
    scan.reduce(no_threads)
    return summary_of(scan)


def summarize_parts(parts, int64_t numel):
    """As `summarize`, from the partial results that a device reported."""
    cdef Scan scan = scan_of(view_without_memory("uint8", (numel,)), False)
    scan.add_parts(parts)
    return summary_of(scan)


cdef dict summary_of(Scan scan):
    cdef const te_statistics *result = scan.finish()
    summary = {"numel": scan.view.native.numel}
    for i, name in enumerate(COUNTS):
        summary[name] = result.counts[i]
    for i, name in enumerate(STATISTICS):
        summary[name] = result.statistics[i] if result.has_finite else None
    cdef int index
    if scan.histogram:
        summary["histogram"] = {
            index - TE_HISTOGRAM_ZERO: scan.histogram[index]
            for index in range(TE_HISTOGRAM_BINS)
            if scan.histogram[index]
        }
    return summary
