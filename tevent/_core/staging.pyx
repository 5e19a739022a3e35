"""Copies kept values into reused buffers, laid out as the files of tensors/ will be."""

cimport cython
from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport usleep

from tevent._core.native cimport te_cursor_is_dense, te_pool, te_stream
from tevent._core.scan cimport Scan

import mmap
import queue
import threading
from time import perf_counter

import xxhash

from tevent.exceptions import DataLossError

cdef enum:
    CHUNK_BYTES = 1 << 20
    SEGMENT_BYTES = 32 << 20
    GROUP_BYTES = 8 << 20
    SHARED_GROUP_BYTES = 256 << 10
    SLAB_BYTES = 128 << 10
    SMALLEST_SHARED_BYTES = 128 << 10
    LINE_BYTES = 64
    PAGE_BYTES = 4096
    FEWEST_SEGMENTS = 4
    MOST_REPLACED_BLOBS = 4096

GROWTH_DELAY_SECONDS = 0.03
cdef double PAUSE_SECONDS = 0.002, LONGEST_TURN_SECONDS = 0.03


cdef extern from "pthread.h" nogil:
    ctypedef void *pthread_t  # opaque

    pthread_t pthread_self()
    bint pthread_equal(pthread_t, pthread_t)


cdef extern from * nogil:
    bint test_and_set "__atomic_test_and_set"(char *flag, int order)
    int RELAXED "__ATOMIC_RELAXED"


cdef int copy_and_hash(char *target, char *slab, const char *source, int64_t size, hasher) except -1:
    """The slab stays in the cache. It, and not the source, is hashed, so the digest fits the copy
    even if another process is updating shared weights meanwhile."""
    cdef int64_t part
    while size:
        part = min(size, <int64_t>SLAB_BYTES)
        te_stream(target, slab, source, part)
        hasher.update(PyMemoryView_FromMemory(slab, part, PyBUF_READ))
        target, source, size = target + part, source + part, size - part
    return 0


cdef struct SharedChunk:
    char *target
    char *slab
    const char *source
    int64_t size, count
    void *scan
    void *hasher
    pthread_t caller
    char is_taken, is_copied


cdef void share_chunk(void *argument) noexcept nogil:
    """Runs on each thread of a pool. The caller copies and hashes. The first thread to be free reduces
    the whole chunk, so the statistics do not depend on the number of threads."""
    cdef SharedChunk *chunk = <SharedChunk *>argument
    if pthread_equal(pthread_self(), chunk.caller):
        with gil:
            try:
                copy_and_hash(chunk.target, chunk.slab, chunk.source, chunk.size, <object>chunk.hasher)
                chunk.is_copied = True
            except MemoryError:
                pass  # the caller raises it again, outside the pool
    if not test_and_set(&chunk.is_taken, RELAXED):
        (<Scan>chunk.scan).advance_nogil(chunk.count, NULL)


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


@cython.final
cdef class Segment:
    """One future file. Chunk i is memory[bounds[i]:bounds[i + 1]], and `group_starts` lists the
    chunks that begin a row group. `memory` is valid until `Staging.recycle`."""

    def __init__(self, str file, memory):
        cdef unsigned char[::1] writable = memory
        self.file, self.memory, self.start = file, memory, <char *>&writable[0]
        self.blobs, self.dtypes, self.offsets, self.bounds, self.group_starts = [], [], [], [0], [0]


@cython.final
cdef class Blob:
    """`parts` holds [file, row group, first row, rows] lists. `signature` is the dtype, the number of
    elements and a hash of the first few. The shape is left to the rows, so a reshaped view fits."""


@cython.final
cdef class Known:
    """The blobs that a new row may point at: the latest of each name, and the others of this step.

    `by_signature` maps a signature to its blobs by their digests, so that any number of tensors may
    start alike.
    """

    def __init__(self):
        self.by_signature, self.latest, self.replaced = {}, {}, []

    cdef int hold(self, str name, Blob blob, int64_t step) except -1:
        """Makes `blob` the latest of `name`."""
        blob.holders += 1
        self.by_signature.setdefault(blob.signature, {})[blob.digest] = blob
        if step != self.step or len(self.replaced) >= MOST_REPLACED_BLOBS:
            self.step = step
            while self.replaced:
                self.release(self.replaced.pop())
        earlier = self.latest.get(name)
        self.latest[name] = blob
        if earlier is not None:
            self.replaced.append(earlier)
        return 0

    cdef int release(self, Blob blob) except -1:
        blob.holders -= 1
        cdef dict alike = self.by_signature.get(blob.signature)
        # Two threads may each have stored the same bytes, and then only one blob is listed.
        if not blob.holders and alike is not None and alike.get(blob.digest) is blob:
            del alike[blob.digest]
            if not alike:
                del self.by_signature[blob.signature]
        return 0


@cython.final
cdef class Staging:
    """Holds at most `max_bytes`; at that cap, staging waits until a segment is recycled.

    Full segments are put on the queue `sealed`. No Python bytecode runs under `segment_lock`,
    so a signal handler that waits for a flush cannot find it held by its own thread.

    A burst of copying and the threads that write take turns. A burst that finds nothing waiting to be
    written has the turn, and runs on the framework's pool. The writers wait for a pause, since one
    that took a core from the pool would hold up all of its threads. Copying then goes on beside
    them, on the calling thread alone.

    `small_groups` is for files that are read a row group at a time: blobs then share a group only
    up to 256 KiB, so that reading one never reads much else.
    """

    def __init__(self, int64_t max_bytes, str key_prefix, file_name, sealed, bint small_groups=True):
        self.shared_group_bytes = SHARED_GROUP_BYTES if small_groups else GROUP_BYTES
        cdef int64_t share = max_bytes // FEWEST_SEGMENTS // PAGE_BYTES * PAGE_BYTES
        self.segment_bytes = max(<int64_t>PAGE_BYTES, min(share, <int64_t>SEGMENT_BYTES))
        self.unallocated = max(max_bytes // self.segment_bytes, <int64_t>FEWEST_SEGMENTS)
        self.key_prefix, self.file_name, self.sealed = key_prefix, file_name, sealed
        self.free, self.known, self.slab = [], Known(), bytearray(SLAB_BYTES + LINE_BYTES)
        self.resident = {}  # the segment that each piece of memory was last used for
        self.vacancies = queue.SimpleQueue()
        self.producer_lock, self.segment_lock = threading.RLock(), threading.Lock()

    cdef Blob keep(self, str name, str dtype, Scan scan, int64_t step, te_pool pool):
        """Reduces the tensor and returns its blob, which is a known one if that has the same bytes.

        A tensor that starts like a known one is hashed before it is copied. No tensor is read more
        than twice.
        """
        cdef Known known = self.known  # if it is replaced meanwhile, a part of this blob may be lost
        cdef Blob blob = None
        signature = (dtype, scan.view.native.numel, scan.hash_of_start())
        cdef dict alike = known.by_signature.get(signature)
        if alike is not None:
            blob = alike.get(scan.reduce_and_hash())
        if blob is None:
            blob = Blob.__new__(Blob)
            blob.signature, blob.parts = signature, []
            blob.key = f"{self.key_prefix}-{self.blob_count}"
            self.blob_count += 1
            hasher = xxhash.xxh3_64()
            scan.rewind(False)
            with self.producer_lock:
                while scan.more():
                    self.copy_chunk(blob, dtype, scan, hasher, pool)
            blob.digest = <int64_t><uint64_t>hasher.intdigest()
        known.hold(name, blob, step)
        return blob

    cdef int copy_chunk(self, Blob blob, str dtype, Scan scan, hasher, te_pool pool) except -1:
        """Copies one chunk, or else makes room for it."""
        cdef int64_t element = scan.view.native.dtype.size, remaining = scan.cursor.remaining
        cdef int64_t count = min(remaining, min(self.segment_bytes, <int64_t>CHUNK_BYTES) // element)
        cdef int64_t size = count * element, offset = scan.end - remaining
        cdef int64_t rest = scan.view.native.numel - offset
        cdef Segment segment
        cdef list part

        if self.open is None:
            self.open_segment()
        with self.segment_lock:
            segment = self.open
            if segment is None or segment.used + size > self.segment_bytes:
                return self.seal_open()
            self.copy_elements(scan, size, hasher, segment.start + segment.used, pool)

            row = len(segment.blobs)
            continues = row and segment.blobs[row - 1] is blob.key
            if segment.group_bytes and (
                segment.group_bytes + size > GROUP_BYTES
                or not continues and segment.group_bytes + rest * element > self.shared_group_bytes
            ):
                segment.group_starts.append(row)
                segment.group_bytes = 0
            group = len(segment.group_starts) - 1
            if continues and segment.group_bytes:
                part = blob.parts[len(blob.parts) - 1]
                part[3] += 1
            else:
                blob.parts.append([segment.file, group, row - segment.group_starts[group], 1])
            segment.used += size
            segment.group_bytes += size
            segment.blobs.append(blob.key)
            segment.dtypes.append(dtype)
            segment.offsets.append(offset)
            segment.bounds.append(segment.used)
        return 0

    cdef int copy_elements(self, Scan scan, int64_t size, hasher, char *target, te_pool pool) except -1:
        """Reduces, copies and hashes the next `size` bytes, which are read from memory once."""
        cdef char *slab = <char *>self.slab + <size_t>(target - <char *>self.slab) % LINE_BYTES
        cdef const char *source = scan.cursor.next
        cdef int64_t part, element = scan.view.native.dtype.size
        cdef bint is_dense = te_cursor_is_dense(&scan.cursor)
        cdef bint has_pool = pool.run != NULL and pool.threads > 1 and scan.read_piece is None
        cdef bint can_share = has_pool and is_dense and size >= SMALLEST_SHARED_BYTES
        cdef SharedChunk chunk
        if can_share and self.recycled_count == self.sealed_count and now() - self.copied_at > PAUSE_SECONDS:
            self.has_turn = True
        if can_share and self.has_turn:
            chunk = SharedChunk(
                target, slab, source, size, size // element, <void *>scan, <void *>hasher, pthread_self(), 0, 0
            )
            with nogil:
                pool.run(share_chunk, &chunk, pool.threads, 0)
            if not chunk.is_copied:
                raise MemoryError()
        else:
            while size:
                part = min(size, <int64_t>SLAB_BYTES)
                source = scan.cursor.next if is_dense else <const char *>slab
                scan.advance(part // element, NULL if is_dense else slab)
                copy_and_hash(target, slab, source, part, hasher)
                target, size = target + part, size - part
        if can_share or self.has_turn:
            self.copied_at = now()
        return 0

    cdef int open_segment(self) except -1:
        """A signal handler may stage a tensor of its own while this waits for memory."""
        cdef int64_t index = self.sealed_count
        segment = Segment(self.file_name(index), self.take_memory())
        if self.open is None and self.sealed_count == index:
            self.open = self.resident[id(segment.memory)] = segment
        else:
            self.free.append(segment.memory)
        self.vacancies.put(None)  # for an interrupted wait, whose wake-up this call may have taken
        return 0

    cdef object take_memory(self):
        cdef bint waited = False
        while not self.stopped:
            while not self.vacancies.empty():
                self.vacancies.get()
            if self.free:
                return self.free.pop()  # the one most likely to be in the cache
            if self.unallocated > 0 and self.allocated >= FEWEST_SEGMENTS and not (waited or self.has_turn):
                # Fresh memory costs more to touch than a fast store takes to free a segment.
                waited = True
                self.await_vacancy(GROWTH_DELAY_SECONDS)
                continue
            if self.unallocated > 0:
                memory = mmap.mmap(-1, self.segment_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                self.unallocated -= 1
                self.allocated += 1
                try:
                    memory.madvise(mmap.MADV_HUGEPAGE)  # far fewer page faults on first use
                except (AttributeError, OSError):
                    pass
                return memory
            if not self.stopped:
                self.await_vacancy(None)
        raise DataLossError("the writer has stopped")

    cdef int await_vacancy(self, seconds) except -1:
        cdef double began = perf_counter(), before = self.waited_seconds
        try:
            self.vacancies.get(timeout=seconds)
        except queue.Empty:
            pass
        finally:  # a signal handler's wait within this one counts once
            self.waited_seconds = before + perf_counter() - began
        return 0

    cdef int seal_open(self) except -1:
        if self.open is not None and self.open.used:
            segment, self.open = self.open, None
            self.sealed_count += 1
            self.sealed.put(segment)
        return 0

    def seal(self):
        """Queues every chunk staged so far, and returns the number of segments ever queued."""
        with self.segment_lock:
            self.seal_open()
            return self.sealed_count

    def await_turn(self):
        """For a thread that is about to write a segment. It waits, briefly, for a pause in copying."""
        cdef double latest = now() + LONGEST_TURN_SECONDS
        if self.has_turn:
            with nogil:
                while self.has_turn and now() < min(self.copied_at + PAUSE_SECONDS, latest):
                    usleep(<int>(1e6 * PAUSE_SECONDS))
            self.has_turn = False

    def recycle(self, Segment segment):
        self.recycled_count += 1
        if not self.stopped:
            self.free.append(segment.memory)
            self.shrink()
            self.vacancies.put(None)

    @property
    def capacity(self):
        return (self.allocated + self.unallocated) * self.segment_bytes

    def give_up(self, int64_t size):
        """Lowers the cap by whole segments, for memory that is held elsewhere."""
        if not 0 <= size <= self.capacity - self.segment_bytes:
            raise ValueError("one segment must remain")
        self.unallocated -= (size + self.segment_bytes - 1) // self.segment_bytes
        self.shrink()

    cdef int shrink(self) except -1:
        while self.unallocated < 0 and self.free:
            self.unallocated += 1
            self.allocated -= 1
            memory = self.free.pop()
            self.resident.pop(id(memory), None)
        return 0

    def chunks(self, str file, int row_group, int first_row, int rows):
        """The bytes of a blob's part, until more is staged. None once their memory has been
        reused, by when their file has been written."""
        cdef Segment segment
        for segment in list(self.resident.values()):
            if segment.file == file:
                first = segment.group_starts[row_group] + first_row
                return memoryview(segment.memory)[segment.bounds[first] : segment.bounds[first + rows]]

    def forget_blobs(self):
        """After a loss: no later row points at a blob that has been staged so far."""
        self.known = Known()

    def stop(self):
        """Frees the pool, and makes whoever waits for room raise `DataLossError`."""
        self.stopped = True
        self.free.clear()
        self.resident.clear()
        self.open = None
        self.vacancies.put(None)
