"""Reduces NDArrays in operators of MXNet's own engine, so that the script need not wait for them.

The engine runs such an operator after the writes that were queued before it, and before those that
are queued later. So it sees what the arrays held at that point of the script. It runs without the
GIL, on the thread that computes the arrays. The module links nothing of MXNet's: see `bind`.
"""

cimport cython
from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_release_lock, PyThread_type_lock,
)
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy
from posix.time cimport CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID, clock_gettime, timespec

from tevent._core.native cimport *
from tevent._core.scan cimport Scan, add_dense, scan_of
from tevent._core.view cimport View, view_of, view_without_memory

from time import time_ns

import numpy

cdef extern from "<stdatomic.h>" nogil:
    ctypedef int atomic_int
    int atomic_load(atomic_int *)
    void atomic_store(atomic_int *, int)

cdef extern from "<stdbool.h>":
    ctypedef bint c_bool "bool"

cdef enum:
    CPU = 1, GPU = 2  # MXNet's device types
    DENSE = 0  # its storage type
    FLOAT32 = 0  # its dtype
    BLOCK = 8192

# By MXNet's codes. Other arrays are left to the caller.
cdef dict DTYPES = dict(enumerate("float32 float64 float16 uint8 int32 int8 int64 bool".split()))


# From MXNet 1.9's headers: an NDArray begins with its chunk, and that with its storage.
cdef struct Chunk:
    void *memory
    size_t size

cdef struct NDArray:
    Chunk *chunk
    void *rest[63]  # more than it takes

cdef struct Context:
    int device_type, device_id

ctypedef int (*ask_int)(NDArray *, int *) noexcept nogil
ctypedef void (*work)(void *, void *) noexcept nogil
ctypedef void (*cleanup)(void *) noexcept nogil

cdef struct Library:  # in the order of SYMBOLS
    ask_int get_dtype, get_storage_type
    int (*get_shape)(NDArray *, int *, const int64_t **) noexcept nogil
    int (*get_context)(NDArray *, int *, int *) noexcept nogil
    int (*get_data)(NDArray *, void **) noexcept nogil
    int (*detach)(NDArray *, NDArray **) noexcept nogil
    int (*free)(NDArray *) noexcept nogil
    int (*push)(work, void *, cleanup, Context *, NDArray **, int, NDArray **, int, void *, int, const char *) noexcept nogil
    c_bool (*is_blocked)(Chunk *) noexcept nogil
    NDArray (*in_plain_layout)(NDArray *) noexcept nogil
    void (*destroy)(NDArray *) noexcept nogil
    te_pool_run run_in_parallel
    int (*thread_count)() noexcept nogil

SYMBOLS = (
    "MXNDArrayGetDType", "MXNDArrayGetStorageType", "MXNDArrayGetShapeEx64", "MXNDArrayGetContext",
    "MXNDArrayGetData", "MXNDArrayDetach", "MXNDArrayFree", "MXEnginePushSyncND",
    "_ZNK5mxnet7NDArray5Chunk8IsMKLDNNEv", "_ZNK5mxnet7NDArray15Reorder2DefaultEv",
    "_ZN5mxnet7NDArrayD1Ev", "GOMP_parallel", "omp_get_max_threads",
)

cdef Library mx
cdef bint is_bound = False


def bind(addresses):
    """Takes the addresses of `SYMBOLS` in MXNet 1.9. Until then `queue` takes no array."""
    global is_bound
    for index, (_, address) in enumerate(zip(SYMBOLS, addresses, strict=True)):
        (<size_t *>&mx)[index] = address
    is_bound = True


cdef struct Entry:
    te_summary *summary
    const te_dtype *dtype
    int dtype_code  # of a copy
    int64_t count
    char *sample  # for every `stride`th element, or NULL
    const char *earlier_sample
    int64_t stride, sample_bytes

cdef struct Job:
    int count
    Entry *entries
    NDArray **arrays  # handles of its own, since the script may free or change those that it holds
    Job *earlier
    bint has_reduced, copies  # with the second, the samples are whole, and there is no pass
    bint subtracts  # the copies of `earlier`, which are float32
    double seconds  # that it has taken of the engine's thread
    atomic_int has_run  # set before any later write can begin, which may be before it is over
    PyThread_type_lock lock  # held until it is over


cdef double now(int clock=CLOCK_MONOTONIC) noexcept nogil:
    cdef timespec time
    clock_gettime(clock, &time)
    return time.tv_sec + time.tv_nsec / 1e9


cdef void add_difference(Entry *entry, const float *after, const float *before) noexcept nogil:
    cdef float block[BLOCK]
    cdef te_pool pool
    cdef int64_t start = 0, index, count
    pool.run, pool.threads = mx.run_in_parallel, 1
    while start < entry.count:
        count = min(BLOCK, entry.count - start)
        for index in range(count):
            block[index] = after[start + index] - before[start + index]
        add_dense(entry.summary, entry.dtype, <const char *>block, count, pool)
        start += count


cdef bint read(NDArray *array, Entry *entry, bint samples, bint reduces, Job *minus=NULL) noexcept nogil:
    """The array keeps its layout, since another would change how later operators round."""
    cdef NDArray plain
    cdef void *data = NULL
    cdef te_pool pool
    cdef int64_t index, size = entry.dtype.size
    cdef bint is_copied = False
    if not mx.is_blocked(array.chunk):
        mx.get_data(array, &data)
    elif not (samples or minus) and array.chunk.size == <size_t>(entry.count * size):
        # It fills its storage, which leaves no room for padding, or for the rest of a larger array.
        data = array.chunk.memory
    else:
        plain, is_copied = mx.in_plain_layout(array), True
        mx.get_data(&plain, &data)
    if data and minus:  # if that has yet to run, nothing has written since it was queued
        add_difference(entry, <float *>data, <float *>entry.earlier_sample if atomic_load(&minus.has_run) else <float *>data)
    elif data and reduces:
        pool.run, pool.threads = mx.run_in_parallel, mx.thread_count()
        add_dense(entry.summary, entry.dtype, <const char *>data, entry.count, pool)
    if data and samples and entry.stride == 1:
        memcpy(entry.sample, data, entry.sample_bytes)
    elif data and samples:
        for index in range(entry.sample_bytes // size):
            if size == 4:  # a constant size makes it one move, and lets the cache misses overlap
                memcpy(entry.sample + index * 4, <char *>data + index * entry.stride * 4, 4)
            else:
                memcpy(entry.sample + index * size, <char *>data + index * entry.stride * size, size)
    if is_copied:
        mx.destroy(&plain)
    return data != NULL


cdef bint has_changed(Job *job) noexcept nogil:
    cdef int i
    for i in range(job.count):
        if memcmp(job.entries[i].sample, job.entries[i].earlier_sample, job.entries[i].sample_bytes):
            return True
    return False


cdef void run(void *context, void *argument) noexcept nogil:
    """The engine leaves this out if an operator that led to one of the arrays has failed."""
    cdef Job *job = <Job *>argument
    cdef bint is_first = job.earlier == NULL or job.subtracts
    cdef double began = now(CLOCK_THREAD_CPUTIME_ID)
    cdef int i
    for i in range(job.count):
        if not read(job.arrays[i], &job.entries[i], job.entries[i].sample != NULL, is_first and not job.copies, job.earlier if job.subtracts else NULL):
            return
    # Two readers may run in either order, but then nothing has written between them.
    job.has_reduced = is_first or (atomic_load(&job.earlier.has_run) and has_changed(job))
    for i in range(job.count if job.has_reduced and not is_first else 0):
        if not read(job.arrays[i], &job.entries[i], False, True):
            return
    free_arrays(job)
    job.seconds = now(CLOCK_THREAD_CPUTIME_ID) - began
    atomic_store(&job.has_run, 1)


cdef void end(void *argument) noexcept nogil:
    """The engine always calls this, as it drops the operator."""
    PyThread_release_lock((<Job *>argument).lock)


cdef void free_arrays(Job *job) noexcept nogil:
    cdef int i
    for i in range(job.count if job.arrays else 0):
        if job.arrays[i]:
            mx.free(job.arrays[i])
            job.arrays[i] = NULL


@cython.final
@cython.no_gc
cdef class Reading:
    """One operator of the engine, and the rows that it gives. It keeps itself alive for the engine
    until somebody has waited for it."""

    cdef Job job
    cdef readonly list requests
    cdef list scans, copies
    cdef Reading earlier
    cdef object microseconds
    cdef bint is_queued, is_delivered
    cdef object is_wanted

    def __init__(self):
        raise TypeError("use queue()")

    def __dealloc__(self):
        cdef int i
        free_arrays(&self.job)
        for i in range(0 if self.job.copies else self.job.count):
            free(self.job.entries[i].sample)
        free(self.job.entries)
        free(self.job.arrays)
        if self.job.lock:
            PyThread_free_lock(self.job.lock)

    cdef int push(self, Context context) except -1:
        cdef int status
        cdef Job *job = &self.job
        self.microseconds, context.device_type = time_ns() // 1000, CPU
        PyThread_acquire_lock(job.lock, WAIT_LOCK)
        self.is_queued = True
        Py_INCREF(self)
        # With a priority it cannot be left waiting in a bulk of operators that is still being gathered.
        with nogil:
            status = mx.push(run, job, end, &context, job.arrays, job.count, NULL, 0, NULL, 1, "tevent")
        if status:
            raise RuntimeError("MXNet's engine has refused an operator")
        return 0

    def mean(self, bint waits):
        """That of a copy of one array: NaN if the operator has failed, None if it has yet to run."""
        cdef Entry *entry = self.job.entries
        cdef double total = 0
        cdef int64_t index
        if not (waits or atomic_load(&self.job.has_run)):
            return None
        if not self.wait():
            return float("nan")
        if entry.dtype_code != FLOAT32:
            with numpy.errstate(all="ignore"):
                return float(self.copies[0].mean(dtype=float))
        for index in range(entry.count):
            total += (<float *>entry.sample)[index]
        return total / entry.count

    def copy_again(self, list arrays not None):
        """Queues the copies of like arrays, into the same memory, unless its rows are yet to be
        made. Returns whether it has. This is far quicker than a new reading."""
        cdef NDArray *source
        cdef View view
        cdef Context context
        cdef const int64_t *shape = NULL
        cdef int i, ndim = 0
        if not (self.is_delivered and self.job.count == len(arrays)):
            return False
        for i in range(self.job.count):
            source, view = <NDArray *><size_t>arrays[i].handle.value, self.scans[i]
            if (
                code_of(source, &context) != self.job.entries[i].dtype_code
                or mx.get_shape(source, &ndim, &shape)
                or ndim != view.native.ndim
                or memcmp(shape, view.native.shape, ndim * sizeof(int64_t))
                or mx.detach(source, &self.job.arrays[i])
            ):
                free_arrays(&self.job)
                return False
        self.is_delivered = False
        atomic_store(&self.job.has_run, 0)
        self.push(context)
        return True

    cdef bint wait(self) noexcept:
        """Returns whether the operator has run. Several threads may call this."""
        if self.is_queued:
            if not PyThread_acquire_lock(self.job.lock, 0):
                with nogil:
                    PyThread_acquire_lock(self.job.lock, WAIT_LOCK)
            PyThread_release_lock(self.job.lock)
            if self.is_queued:
                self.is_queued = False
                Py_DECREF(self)
        return atomic_load(&self.job.has_run)

    def take_handles(self):
        """For an operator that has not run: its arrays, for the caller to free."""
        cdef int i
        self.wait()
        handles = [<size_t>self.job.arrays[i] for i in range(self.job.count)]
        for i in range(self.job.count):
            self.job.arrays[i] = NULL
        return [handle for handle in handles if handle]

    def samples(self):
        """One float64 array for each NDArray; zeros if the operator has not run."""
        self.wait()
        return [
            numpy.frombuffer(
                self.job.entries[i].sample[:self.job.entries[i].sample_bytes], (<Scan>scan).view.dtype.name
            ).astype(float)
            for i, scan in enumerate(self.scans)
        ]

    cdef bint gives_rows(self) except -1:
        """A second look asks `is_wanted(earlier samples, samples, whether any has 16 bits)`."""
        if self.job.subtracts:
            return self.earlier.wait()
        if not self.job.has_reduced or self.earlier is None:
            return self.job.has_reduced
        is_coarse = any([(<Scan>scan).view.native.dtype.size < 4 for scan in self.scans])
        return self.is_wanted(self.earlier.samples(), self.samples(), is_coarse)

    cdef int record_copies(self, recorder) except -1:
        if self.earlier is not None:
            if not self.earlier.wait():  # then its own failure has been reported
                return 0
            with numpy.errstate(all="ignore"):
                for copy, before in zip(self.copies, self.earlier.copies):
                    copy -= before
        for request, view in zip(self.requests, self.scans):
            recorder.record(request, view, self.microseconds)
        self.is_delivered = True
        return 0


def deliver(readings, recorder, on_error, bint waits, add_seconds):
    """Empties a deque of readings into rows, and returns those whose operators have not run.

    Without `waits` it stops at the first that has not run. `on_error(name, exception)` is called for
    each row that cannot be made. `add_seconds` gets the time that the engine gave to the readings,
    less the waits, which are for the script's own operators.
    """
    cdef Reading reading
    cdef double began
    failed = []
    while readings:
        reading = readings[0]
        if not (waits or atomic_load(&reading.job.has_run)):
            break
        began = now()
        has_run = reading.wait()
        add_seconds(reading.job.seconds - (now() - began))
        readings.popleft()
        try:
            if not has_run:
                failed.append(reading)
            elif reading.job.copies:
                reading.record_copies(recorder)
            elif reading.gives_rows():
                recorder.record_scans(reading.requests, reading.scans, reading.microseconds)
        except Exception as error:
            for request in reading.requests:
                on_error(request.name, error)
    return failed


cdef int code_of(NDArray *array, Context *context) noexcept:
    """That of its dtype, or -1 unless the array is dense and on the host."""
    cdef int code = -1
    if mx.get_storage_type(array, &code) or code != DENSE or not array.chunk:
        return -1
    if mx.get_context(array, &context.device_type, &context.device_id) or context.device_type == GPU:
        return -1
    return -1 if mx.get_dtype(array, &code) else code


cdef View description_of(NDArray *array, Context *context):
    """None unless the array is dense, on the host, and has elements and axes."""
    cdef int ndim = 0, axis
    cdef const int64_t *shape = NULL
    if (dtype := DTYPES.get(code_of(array, context))) is None:
        return None
    if mx.get_shape(array, &ndim, &shape) or not 0 < ndim <= TE_MAX_DIMS:
        return None
    for axis in range(ndim):
        if shape[axis] <= 0:
            return None
    return view_without_memory(dtype, tuple([shape[axis] for axis in range(ndim)]))


def queue(list requests not None, list arrays not None, stride_of=None, Reading earlier=None, is_wanted=None, bint copies=False):
    """Queues one pass over each NDArray. Returns None, and queues nothing, if that will not do for
    all of them.

    With `stride_of(size)`, each is sampled too. With `earlier`, which has sampled the same arrays,
    this is a second look: it makes no passes unless some sample has changed.

    With `copies`, the arrays are copied instead, so any request will do, or none. The rows are then
    those of the copies, less those of `earlier`.
    """
    cdef int i, count = len(arrays)
    cdef Context context
    cdef View view
    cdef Scan scan
    cdef Entry *entry
    if not (is_bound and count and (copies or count == len(requests))):
        return None
    if earlier is not None and ((stride_of is None and not copies) or earlier.job.count != count):
        return None
    cdef Reading reading = Reading.__new__(Reading)
    cdef Job *job = &reading.job
    reading.requests, reading.scans, reading.copies, reading.earlier = requests, [], [], earlier
    job.entries = <Entry *>calloc(count, sizeof(Entry))
    job.arrays = <NDArray **>calloc(count, sizeof(NDArray *))
    job.lock = PyThread_allocate_lock()
    if not (job.entries and job.arrays and job.lock):
        raise MemoryError()
    if copies and earlier is not None and all([r.needs_one_pass for r in requests]):
        job.subtracts = all([(<View>each).dtype.name == "float32" for each in earlier.scans])
        copies = not job.subtracts
    job.count, job.copies = count, copies
    for i in range(count):
        entry = &job.entries[i]
        if not (copies or requests[i].needs_one_pass):
            return None
        if mx.detach(<NDArray *><size_t>arrays[i].handle.value, &job.arrays[i]):
            return None
        if (view := description_of(job.arrays[i], &context)) is None:
            return None
        if copies:
            entry.dtype_code = code_of(job.arrays[i], &context)
            reading.copies.append(copy := numpy.empty(view.shape(), view.dtype.name))
            reading.scans.append(view := view_of(copy))
            entry.dtype, entry.count = &view.native.dtype, view.native.numel
            entry.sample, entry.stride, entry.sample_bytes = <char *>view.native.data, 1, entry.count * entry.dtype.size
            continue
        scan = scan_of(view, requests[i].histogram)
        scan.rewind(True)
        reading.scans.append(scan)
        entry.summary, entry.dtype, entry.count = &scan.summary, &view.native.dtype, view.native.numel
        if stride_of is not None:
            entry.stride = stride_of(entry.count)
            entry.sample_bytes = ((entry.count - 1) // entry.stride + 1) * entry.dtype.size
            entry.sample = <char *>calloc(1, entry.sample_bytes)
            if not entry.sample:
                raise MemoryError()
        if earlier is not None:
            if earlier.job.entries[i].sample_bytes != (entry.count * entry.dtype.size if job.subtracts else entry.sample_bytes):
                return None
            entry.earlier_sample, job.earlier = earlier.job.entries[i].sample, &earlier.job
    reading.is_wanted = is_wanted
    reading.push(context)
    return reading
