"""Turns tensors into rows of the events table, and hands the rows over as Arrow batches."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.math cimport fabs, hypot, sqrt
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from tevent._core.native cimport *
from tevent._core.oddities cimport Oddities
from tevent._core.scan cimport MOST_SCANS, Scan, can_subtract, hash_of, reduce_together, scan_of
from tevent._core.staging cimport Blob, Staging
from tevent._core.view cimport View, view_of, view_without_memory

import json
from array import array
from functools import partial
from time import monotonic, time_ns

import numpy

from tevent._core.extras import EXTRA_REDUCTIONS, extra_reductions
from tevent._core.sparse import Sparse, check_blocks, dense_piece
from tevent.exceptions import SMDebugValueError

cdef enum:
    INLINE_BYTES = 4096  # the most that a row holds itself
    MOST_REDUCTIONS = 32
    MOST_HELD_ROWS = 65536

cdef object SPARSE = Sparse, FLOAT32 = numpy.float32


cdef te_text text_of(str text) except *:
    """Valid for as long as `text` lives."""
    cdef Py_ssize_t size
    cdef te_text utf8
    utf8.data = PyUnicode_AsUTF8AndSize(text, &size)
    utf8.size = size
    return utf8


@cython.final
cdef class Request:
    """What to record of the tensor of one name. With `replaces`, a later row of the same name and
    step supersedes this one, if it has not been stored yet. `shard` is the global shape and the
    offsets of a slice of a distributed tensor.

    A `loss` that holds NaN or Inf has no mean. A tensor that is not `due` is only examined: it gets
    a row if it is the first non-finite loss of its name and mode.

    `unless` is for a second look at a gradient. The row is left out if it shows the same values as
    the one that it would replace, or those values "clamped", or "clipped": clamped or scaled down.
    With "finite" it is left out unless it holds the first NaN or Inf.

    With `dense_shape`, the tensor is what a sparse one of that shape stores, and the rest is zeros.
    """

    cdef readonly str name, kind, layer, layer_type, unless
    cdef readonly tuple reductions, shard, dense_shape
    cdef View dense
    cdef int64_t[::1] shard_numbers
    cdef readonly bint keep, digest, histogram, replaces, loss, due
    cdef readonly bint needs_values  # rather than the one-pass statistics alone
    cdef readonly bint needs_one_pass  # in any order, and no more
    cdef list extras
    cdef te_row row
    cdef double last_number  # a learning rate seldom changes, so its digest is kept
    cdef size_t last_size
    cdef int64_t last_digest
    cdef str joined_reductions
    cdef int32_t reduction_ends[MOST_REDUCTIONS]

    def __init__(
        self, str name not None, str kind not None, *,
        keep=False, tuple reductions=(), digest=False, histogram=False, replaces=False, shard=None,
        loss=False, due=True, str layer=None, str layer_type=None, str unless=None,
        tuple dense_shape=None,
    ):
        if len(reductions) > MOST_REDUCTIONS:
            raise SMDebugValueError(f"more than {MOST_REDUCTIONS} reductions: {reductions}")
        self.name, self.kind, self.reductions = name, kind, reductions
        self.keep, self.digest, self.histogram, self.replaces = keep, digest, histogram, replaces
        self.loss, self.due = loss or kind == "loss", due
        self.row.is_loss = self.loss
        self.extras = [reduction for reduction in reductions if reduction in EXTRA_REDUCTIONS]
        self.needs_values = self.keep or self.digest or self.histogram or bool(self.extras)
        self.needs_one_pass = self.due and not (self.keep or self.digest or self.extras)
        try:
            self.row.name = text_of(name)
        except UnicodeEncodeError:
            raise SMDebugValueError(f"the tensor name {name!r} is not valid Unicode") from None
        self.row.kind = text_of(kind)
        self.layer, self.layer_type, self.unless = layer, layer_type, unless
        if layer is not None:
            self.row.layer = text_of(layer)
        if layer_type is not None:
            self.row.layer_type = text_of(layer_type)
        end = 0
        for i, reduction in enumerate(reductions):
            end = self.reduction_ends[i] = end + text_of(reduction).size
        self.joined_reductions = "".join(reductions)
        self.row.reductions = text_of(self.joined_reductions)
        self.row.reduction_ends = self.reduction_ends
        self.row.reduction_count = len(reductions)
        if shard is not None:
            shape, offsets = self.shard = tuple(map(tuple, shard))
            if len(shape) != len(offsets):
                raise SMDebugValueError(f"a shard needs an offset for each axis, not {shard}")
            self.shard_numbers = array("q", [*shape, *offsets, 0])  # never empty
            self.row.shard, self.row.shard_ndim = &self.shard_numbers[0], len(shape)
        if dense_shape is not None:
            if keep or digest:
                raise SMDebugValueError("a sparse tensor's values cannot be kept without its indices")
            self.dense_shape, self.dense = dense_shape, view_without_memory("uint8", dense_shape)

    def changed(self, **changes):
        """A copy in which these arguments differ."""
        names = (
            "name kind keep reductions digest histogram replaces shard loss due layer layer_type "
            "unless dense_shape"
        )
        return Request(**{name: getattr(self, name) for name in names.split()} | changes)


@cython.final
cdef class Row:
    """A finished row that no longer needs its tensor, for `Recorder.add`."""

    cdef readonly Request request
    cdef te_row row
    cdef te_statistics statistics
    cdef int64_t time, digest
    cdef bytes dtype, shape, data, histogram
    cdef dict extras
    cdef Blob blob

    def __init__(self):
        raise TypeError("a diverted recorder makes rows")

    @property
    def nonfinite_counts(self):
        """The counts of NaN, +Inf and -Inf."""
        return self.statistics.counts[0], self.statistics.counts[1], self.statistics.counts[2]


cdef Row detached(Request request, const te_row *row, dict extras, Blob blob):
    """Copies whatever `row` borrows from elsewhere than the request and the blob."""
    cdef Row copy = Row.__new__(Row)
    copy.request, copy.row, copy.extras, copy.blob = request, row[0], extras, blob
    copy.time = row.time[0] if row.time else time_ns() // 1000
    copy.row.time = &copy.time
    copy.dtype = row.dtype.data[:row.dtype.size]
    copy.row.dtype.data = copy.dtype
    copy.shape = (<const char *>row.shape)[:row.ndim * sizeof(int64_t)]
    copy.row.shape = <const int64_t *><const char *>copy.shape
    if row.data.data:
        copy.data = row.data.data[:row.data.size]
        copy.row.data.data = copy.data
    if row.histogram:
        copy.histogram = (<const char *>row.histogram)[:TE_HISTOGRAM_BINS * sizeof(int64_t)]
        copy.row.histogram = <const int64_t *><const char *>copy.histogram
    if row.statistics:
        copy.statistics, copy.row.statistics = row.statistics[0], &copy.statistics
    if row.digest:
        copy.digest, copy.row.digest = row.digest[0], &copy.digest
    return copy


cdef inline bint is_nonfinite(const te_statistics *statistics) noexcept:
    return statistics and (statistics.counts[0] or statistics.counts[1] or statistics.counts[2])


cdef enum:
    MIN, MAX, MEAN, STD, ABS_MIN, ABS_MAX, ABS_MEAN, L2  # places in te_statistics.statistics


cdef bint is_scaled_down(const double *old, const double *new, double tolerance) noexcept:
    """Whether all values may have been multiplied by one factor, of at most 1."""
    cdef double factor = new[ABS_MAX] / old[ABS_MAX] if old[ABS_MAX] else 1
    cdef int i
    for i in range(L2 + 1):
        if fabs(new[i] - factor * old[i]) > tolerance * new[L2 if i == L2 else ABS_MAX]:
            return False
    return factor <= 1


cdef bint is_clamped(const double *old, const double *new) noexcept:
    """Whether the values may have been clamped to a range around zero, if changed at all."""
    cdef double limit = new[ABS_MAX]
    return (
        new[MIN] == max(-limit, min(old[MIN], limit))
        and new[MAX] == max(-limit, min(old[MAX], limit))
        and new[ABS_MIN] == min(old[ABS_MIN], limit)
        and (new[L2] < old[L2] if limit < old[ABS_MAX] else new[MEAN] == old[MEAN] and new[L2] == old[L2])
    )


cdef bint adds_nothing(Request request, const te_row *row, const te_statistics *old) except -1:
    """See `Request.unless`. A NaN or an Inf is never given up for what the script made of it."""
    cdef const te_statistics *new = row.statistics
    if is_nonfinite(old):
        return True
    if is_nonfinite(new):
        return False
    if request.unless == "finite":
        return True
    if old.has_finite and new.has_finite and old.statistics[ABS_MAX] > 0 == new.statistics[ABS_MAX]:
        return False  # the script has zeroed it, which no clipping does
    if not old.has_finite or is_clamped(old.statistics, new.statistics):
        return True
    is_coarse = row.dtype.data[:row.dtype.size].endswith(b"16")
    return request.unless == "clipped" and is_scaled_down(old.statistics, new.statistics, 1e-2 if is_coarse else 1e-5)


cdef inline int begin_row(te_row *row, Request request, Scan scan) except -1:
    cdef te_view *whole = &scan.view.native if request.dense is None else &request.dense.native
    if whole.numel < scan.view.native.numel:
        raise SMDebugValueError(f"it stores more elements than the shape {request.dense_shape} has")
    row[0] = request.row
    row.dtype = text_of(scan.view.dtype.name)
    row.ndim, row.shape, row.numel = whole.ndim, whole.shape, whole.numel
    row.histogram = scan.histogram
    return 0


cdef inline void finish_row(te_row *row, Scan scan) noexcept:
    """After a pass. The elements that it has not seen are a sparse tensor's zeros."""
    row.statistics = scan.finish()
    if row.numel > scan.view.native.numel:
        add_zeros(scan, row.numel - scan.view.native.numel)


cdef void add_zeros(Scan scan, int64_t zeros) noexcept:
    cdef te_statistics *found = &scan.statistics
    cdef double *values = found.statistics
    cdef double finite = scan.view.native.numel - found.counts[0] - found.counts[1] - found.counts[2]
    cdef double share = finite / (finite + zeros), rest = zeros / (finite + zeros)
    found.counts[3] += zeros
    if scan.histogram:
        scan.histogram[TE_HISTOGRAM_ZERO] += zeros
    if not found.has_finite:
        found.has_finite = True
        memset(values, 0, sizeof(found.statistics))
    mode = te_honour_subnormals()
    values[STD] = hypot(values[STD] * sqrt(share), values[MEAN] * sqrt(share * rest))
    values[MIN], values[MAX], values[ABS_MIN] = min(values[MIN], 0), max(values[MAX], 0), 0
    values[MEAN] *= share
    values[ABS_MEAN] *= share
    te_restore_float_mode(mode)


cdef object bytes_in_order(View view):
    content = numpy.empty(view.native.numel * view.native.dtype.size, numpy.uint8)
    cdef unsigned char[::1] target = content
    cdef Scan scan = scan_of(view, False)
    if view.native.numel:
        scan.rewind(False)
        scan.advance(view.native.numel, <char *>&target[0])
    return content


def row_of_parts(Request request not None, str dtype, tuple shape, parts, int64_t microseconds):
    """For a tensor that a device has reduced. Each row of `parts` is a te_part."""
    if request.needs_values:
        raise ValueError(f"{request.name!r} needs the tensor's values")
    cdef Scan scan = scan_of(view_without_memory(dtype, shape), False)
    cdef te_row row
    begin_row(&row, request, scan)
    scan.add_parts(parts)
    row.time = &microseconds
    finish_row(&row, scan)
    return detached(request, &row, None, None)


cdef void free_schema(capsule) noexcept:
    cdef ArrowSchema *schema = <ArrowSchema *>PyCapsule_GetPointer(capsule, "arrow_schema")
    if schema.release:
        schema.release(schema)
    free(schema)


cdef void free_array(capsule) noexcept:
    cdef ArrowArray *array = <ArrowArray *>PyCapsule_GetPointer(capsule, "arrow_array")
    if array.release:
        array.release(array)
    free(array)


cdef void *allocate(size_t size) except NULL:
    cdef void *memory = calloc(1, size)
    if not memory:
        raise MemoryError()
    return memory


@cython.final
cdef class Batch:
    """Rows for Arrow to import, once. Their `seq` counts every capture, superseded ones too.

    `superseded` lists captures, of this or an earlier batch, that later ones replace. Those from
    `open_from` on may yet be replaced, and that one was made at `open_since`.
    """

    cdef readonly int64_t length
    cdef readonly list superseded
    cdef readonly object open_from
    cdef readonly double open_since
    cdef tuple capsules

    def __arrow_c_array__(self, requested_schema=None):
        if self.capsules is None:
            raise MemoryError(f"there was no memory for {self.length} rows")
        return self.capsules


@cython.final
cdef class Recorder:
    """Safe to share between threads: a row is appended, and a batch taken, under the GIL alone.

    `on_full` is called once `full_bytes` are waiting to be taken, and at each further sixteenth.
    `on_nonfinite(request, source, nans, posinfs, neginfs)`, if set, is called for a tensor that holds
    any, after its row if it gets one, and while its memory is still valid. `oddities`, if set, sees
    each row.
    """

    cdef te_rows rows
    cdef te_position position
    cdef te_pool pool
    cdef str worker, writer, mode
    cdef readonly Staging staging
    cdef object on_full, sink
    cdef readonly size_t full_bytes
    cdef size_t next_full_bytes
    cdef int64_t captured, taken
    cdef dict replaceable, replaceable_since, replaceable_statistics
    cdef list held
    cdef bint is_holding
    cdef readonly int64_t revisions  # the rows that a request with `unless` has replaced
    cdef list superseded
    cdef set nonfinite_losses  # the name and mode of each that has a row
    cdef Recorder mirror
    cdef Scan spare_scan  # clearing a new one takes a tenth of a small tensor's time
    cdef public object on_nonfinite
    cdef public Oddities oddities

    def __cinit__(
        self, str worker not None, int attempt, str writer not None,
        Staging staging, size_t full_bytes, on_full,
    ):
        if not te_rows_open(&self.rows):
            raise MemoryError()
        self.worker, self.writer, self.mode = worker, writer, "GLOBAL"
        self.position.worker, self.position.writer = text_of(worker), text_of(writer)
        self.position.attempt, self.position.mode = attempt, text_of(self.mode)
        self.staging, self.full_bytes, self.on_full = staging, full_bytes, on_full
        self.next_full_bytes = full_bytes
        self.replaceable, self.replaceable_since, self.superseded = {}, {}, []
        self.nonfinite_losses, self.replaceable_statistics, self.held = set(), {}, []
        self.position.train_step = -1

    def __dealloc__(self):
        te_rows_free(&self.rows)

    @property
    def waiting_bytes(self):
        return self.rows.bytes

    def move_to(self, int64_t step, str mode not None, int64_t mode_step, int64_t train_step=-1):
        """Says where the rows that follow belong. A negative `train_step` is stored as null."""
        self.position.mode = text_of(mode)
        self.mode = mode
        self.position.step, self.position.mode_step = step, mode_step
        self.position.train_step = train_step
        self.replaceable.clear()
        if self.oddities is not None:
            self.oddities.end_step()
        if self.mirror is not None:
            self.mirror.move_to(step, mode, mode_step, train_step)

    def hold(self, bint is_holding):
        """While this is on, new rows wait for `release`, since their step or mode is not known."""
        self.is_holding = is_holding

    def release(self, bint keep=True, bint keep_nonfinite=False, bint gradients_only=False):
        """Stops holding, and appends the rows that have waited, at this recorder's step.

        Without `keep` it drops the gradients, or with `keep_nonfinite` the finite ones. Other rows
        then go on waiting, as they do with `gradients_only`.
        """
        cdef Row row
        rows, self.held, self.is_holding = self.held, [], False
        for row in rows:
            if (gradients_only or not keep) and row.request.kind != "gradient":
                self.held.append(row)
            elif keep or (keep_nonfinite and is_nonfinite(row.row.statistics)):
                self.add(row)

    def start_mirror(self):
        """Before the first row: makes a second copy of each, which `take_mirror` hands over."""
        self.mirror = Recorder(self.worker, self.position.attempt, self.writer, None, 0, None)

    def take_mirror(self):
        if self.mirror is None:
            raise SMDebugValueError("this recorder has no mirror")
        return self.mirror.take()

    def diverted(self, sink not None):
        """A recorder on the same staging that keeps no rows, but hands each to `sink` as a `Row`."""
        cdef Recorder other = Recorder(self.worker, 0, self.writer, self.staging, 0, None)
        other.pool, other.sink, other.nonfinite_losses = self.pool, sink, self.nonfinite_losses
        other.move_to(self.position.step, self.mode, self.position.mode_step)
        return other

    def add(self, Row row not None):
        """Appends a finished row at this recorder's step, without calling `on_nonfinite`."""
        if self.is_holding and len(self.held) < MOST_HELD_ROWS:
            self.held.append(row)
        elif self.admits(row.request, &row.row):
            self.append(row.request, &row.row, row.extras, row.blob)
            self.report_if_full()

    def use_threads(self, size_t gomp_parallel, int threads):
        """Lets large tensors be reduced by the OpenMP runtime that has this function's address."""
        self.pool.run, self.pool.threads = <te_pool_run><void *>gomp_parallel, threads

    def settle(self):
        """Promises that no row made so far will be superseded."""
        self.replaceable.clear()

    cpdef record(self, Request request, source, microseconds=None):
        """Reads `source`, a `Sparse` or anything `view_of` takes, and is done with it on return."""
        if request is None:
            raise TypeError("a request is needed")
        if type(source) is SPARSE:
            return self.record_sparse(request, source, microseconds)
        if type(source) is float or type(source) is FLOAT32:
            if self.record_number(request, source, type(source) is FLOAT32, microseconds):
                return None
        cdef View view = view_of(source)
        cdef Scan scan = self.spare_scan
        cdef te_row row
        cdef int64_t time
        if scan is None or request.histogram:
            scan = scan_of(view, request.histogram)
        else:
            scan.view, self.spare_scan = view, None
        begin_row(&row, request, scan)
        if microseconds is not None:
            time = microseconds
            row.time = &time
        self.capture(request, scan, &row, None, view, None)
        if not request.histogram:
            scan.view, self.spare_scan = None, scan

    cdef bint record_number(self, Request request, double value, bint is_float32, microseconds) except -1:
        """Makes the row of an ordinary number without a pass. A float32 has no axes, and a float one."""
        cdef te_statistics statistics
        cdef te_row row = request.row
        cdef float narrow = <float>value
        cdef int64_t one = 1, time
        if not (request.keep and request.due and 1e-30 < fabs(value) < 1e30):
            return False
        if request.histogram or request.extras or request.dense is not None:
            return False
        memset(&statistics, 0, sizeof(statistics))
        statistics.has_finite = True
        for place in range(L2 + 1):
            statistics.statistics[place] = value if place < STD else 0 if place == STD else fabs(value)
        row.dtype.data, row.dtype.size = <const char *>b"float32" if is_float32 else <const char *>b"float64", 7
        row.ndim, row.shape, row.numel, row.statistics = not is_float32, &one, 1, &statistics
        row.data.data = <const char *>&narrow if is_float32 else <const char *>&value
        row.data.size = 4 if is_float32 else 8
        if value != request.last_number or row.data.size != request.last_size:
            request.last_digest = hash_of(row.data.data, row.data.size)
            request.last_number, request.last_size = value, row.data.size
        row.digest = &request.last_digest
        if microseconds is not None:
            time, row.time = microseconds, &time
        self.deliver(request, None, &row, None, None)
        return True

    cdef record_sparse(self, Request request, sparse, microseconds):
        """The dense elements are laid out only for their bytes, and then a piece at a time."""
        cdef te_row row
        cdef int64_t time = time_ns() // 1000 if microseconds is None else microseconds
        cdef Scan scan
        cdef dict extras = None
        blocks, values = sparse.read()
        cdef View stored = view_of(values)
        blocks, shape = numpy.asarray(blocks, numpy.int64), tuple(sparse.shape)
        check_blocks(blocks, stored.numel, sparse.numel)
        if request.keep or request.digest:
            scan = scan_of(view_without_memory(stored.dtype.name, shape), request.histogram)
            scan.read_piece = partial(dense_piece, blocks, bytes_in_order(stored), stored.native.dtype.size)
            if request.extras:
                extras = extra_reductions(stored, request.extras, sparse.numel - stored.numel)
        else:
            request, scan = request.changed(dense_shape=shape), scan_of(stored, request.histogram)
        begin_row(&row, request, scan)
        row.time = &time
        self.capture(request, scan, &row, None, sparse, extras)

    def record_pieces(self, Request request not None, str dtype, tuple shape, read_piece, int64_t microseconds):
        """For a diverted recorder. `read_piece(index)` gives the bytes of some elements from that one
        on, in C order. It may be asked for them more than once."""
        cdef Scan scan = scan_of(view_without_memory(dtype, shape), request.histogram)
        cdef te_row row
        begin_row(&row, request, scan)
        if self.sink is None:
            raise ValueError("this recorder is not diverted")
        row.time, scan.read_piece = &microseconds, read_piece
        self.capture(request, scan, &row, None, None, None)

    def record_each(self, requests not None, sources not None, on_error):
        """As `record`, but the threads share the views that need no more than one pass.
        `on_error(name, exception)` is called for each tensor that cannot be recorded."""
        cdef list waiting = []
        cdef Request request
        cdef Py_ssize_t index
        if len(requests) != len(sources):
            raise ValueError("there must be one request for each tensor")
        for index in range(len(sources)):
            request, source = <Request?>requests[index], sources[index]
            if request is not None and request.needs_one_pass and type(source) is View:
                waiting.append((request, scan_of(<View>source, request.histogram), None))
                if len(waiting) == MOST_SCANS:
                    self.record_waiting(waiting, on_error, None)
                continue
            self.record_waiting(waiting, on_error, None)
            try:
                self.record(request, source)
            except Exception as error:
                on_error(requests[index].name, error)
        self.record_waiting(waiting, on_error, None)

    def copy_each(self, list sources not None, list targets not None):
        """Copies views into others, for `record_differences` to subtract later. Returns False,
        having copied nothing, unless each pair is dense and laid out alike."""
        cdef size_t index, count = len(sources)
        cdef View source, target
        if count != <size_t>len(targets):
            return False
        cdef te_copy *copies = <te_copy *>allocate((count + 1) * sizeof(te_copy))
        try:
            for index in range(count):
                source, target = sources[index], targets[index]
                if not can_subtract(source, target):
                    return False
                copies[index].target, copies[index].source = <char *>target.native.data, source.native.data
                copies[index].numel = source.native.numel
                copies[index].size = source.native.numel * source.native.dtype.size
            with nogil:
                te_copy_all(copies, count, self.pool)
        finally:
            free(copies)
        return True

    def record_differences(self, offers not None, on_error):
        """Records the first view of each `(request, view, view)` less the second, without storing
        that difference anywhere. Returns the requests that are left for the caller, since they need
        its values, it is not finite, or the views are None or do not allow it."""
        cdef list waiting = [], left_over = []
        cdef Request request
        cdef View left, right
        for request, left, right in offers:
            if request is None or not (request.needs_one_pass and can_subtract(left, right)):
                left_over.append(request)
                continue
            waiting.append((request, scan_of(left, request.histogram), right))
            if len(waiting) == MOST_SCANS:
                self.record_waiting(waiting, on_error, left_over)
        self.record_waiting(waiting, on_error, left_over)
        return left_over

    cdef int record_waiting(self, list waiting, on_error, list left_over) except -1:
        """Empties `waiting`, which holds a request, a scan and a view to subtract for each row."""
        cdef Request request
        cdef Scan scan
        cdef te_row row
        if waiting:
            reduce_together([entry[1:] for entry in waiting], self.pool)
        for request, scan, minus in waiting:
            try:
                begin_row(&row, request, scan)
                finish_row(&row, scan)
                if minus is not None and is_nonfinite(row.statistics):
                    left_over.append(request)
                else:
                    self.deliver(request, scan.view, &row, None, None)
            except Exception as error:
                on_error(request.name, error)
        waiting.clear()
        return 0

    def record_scans(self, list requests not None, list scans not None, int64_t microseconds):
        """For passes that were made elsewhere. Their memory is gone, so `on_nonfinite` gets None."""
        cdef te_row row
        cdef Py_ssize_t index
        for index in range(min(len(requests), len(scans))):
            begin_row(&row, <Request?>requests[index], <Scan?>scans[index])
            row.time = &microseconds
            finish_row(&row, <Scan>scans[index])
            self.deliver(<Request>requests[index], None, &row, None, None)

    def record_strings(self, Request request not None, list strings, tuple shape):
        """Strings have no statistics to stand in for them, so they are always kept."""
        cdef int64_t lengths[TE_MAX_DIMS]
        cdef te_row row
        if not request.due:
            return
        if len(shape) > TE_MAX_DIMS:
            raise SMDebugValueError(f"a tensor has at most {TE_MAX_DIMS} dimensions")
        request = request.changed(keep=True, reductions=(), histogram=False, shard=None, loss=False)
        for axis, length in enumerate(shape):
            lengths[axis] = length
        row = request.row
        row.dtype, row.ndim, row.shape, row.numel = text_of("string"), len(shape), lengths, len(strings)
        # A lone surrogate, as in an undecodable file name, becomes JSON's escape for it.
        encoded = json.dumps(strings, ensure_ascii=False).encode("utf-8", "backslashreplace")
        self.capture(request, scan_of(view_of(encoded), False), &row, shape, None, None)

    cdef int capture(self, Request request, Scan scan, te_row *row, tuple string_shape, source, dict extras) except -1:
        """`source` is for `on_nonfinite`. `extras` are computed here unless they are given."""
        cdef char inline_data[INLINE_BYTES]
        cdef int64_t digest, start, size = scan.view.native.numel * scan.view.native.dtype.size
        cdef Blob blob = None

        if not request.due:  # a first pass that copies nothing, since it is nearly always the last
            if scan.read_piece is None:
                scan.reduce(self.pool)
            else:
                scan.reduce_and_hash()
            finish_row(row, scan)
            if not is_nonfinite(row.statistics):
                return 0
            if not self.is_first_nonfinite_loss(request):
                return self.deliver(request, source, row, None, None)

        if request.extras and extras is None:
            values = scan.view if scan.read_piece is None else scan.widened()
            extras = extra_reductions(values, request.extras, row.numel - scan.view.native.numel)
        if request.keep and size <= INLINE_BYTES:
            scan.rewind(False)
            scan.advance(scan.cursor.remaining, inline_data)
            while scan.read_piece is not None and scan.more():
                start = (scan.end - scan.cursor.remaining) * scan.view.native.dtype.size
                scan.advance(scan.cursor.remaining, inline_data + start)
            row.data.data, row.data.size = &inline_data[0], size
            digest = hash_of(inline_data, size)
        elif request.keep:
            if self.staging is None:
                raise SMDebugValueError("this recorder has nowhere to keep large tensors")
            dtype = scan.view.dtype.name if string_shape is None else "string"
            blob = self.staging.keep(request.name, dtype, scan, self.position.step, self.pool)
            row.blob = text_of(blob.key)
            digest = blob.digest
        elif request.digest or scan.read_piece is not None:
            digest = scan.reduce_and_hash()
        else:
            scan.reduce(self.pool)
        if request.keep or request.digest:
            row.digest = &digest
        if string_shape is None:
            finish_row(row, scan)
        return self.deliver(request, source, row, extras, blob)

    cdef int deliver(self, Request request, source, te_row *row, dict extras, Blob blob) except -1:
        if self.sink is not None:
            self.sink(detached(request, row, extras, blob))
            return 0
        if self.is_holding:
            self.add(detached(request, row, extras, blob))
        elif self.admits(request, row):
            self.append(request, row, extras, blob)
            self.report_if_full()
        if self.on_nonfinite is not None and is_nonfinite(row.statistics):
            self.on_nonfinite(
                request, source, row.statistics.counts[0], row.statistics.counts[1], row.statistics.counts[2]
            )
        return 0

    cdef int is_first_nonfinite_loss(self, Request request) except -1:
        return request.loss and (request.name, self.mode) not in self.nonfinite_losses

    cdef inline int admits(self, Request request, const te_row *row) except -1:
        """Whether the row is to be appended, which the caller then does."""
        cdef te_statistics earlier
        if request.unless is not None and row.statistics and request.name in self.replaceable:
            memcpy(&earlier, <const char *>self.replaceable_statistics[request.name], sizeof(earlier))
            if adds_nothing(request, row, &earlier):
                return False
            self.revisions += 1
        if self.oddities is not None and row.statistics:
            self.oddities.see(request.name, request.kind, request.loss, self.mode, row.statistics)
        if request.replaces and row.statistics:
            self.replaceable_statistics[request.name] = (<const char *>row.statistics)[:sizeof(earlier)]
        if request.loss and is_nonfinite(row.statistics) and self.is_first_nonfinite_loss(request):
            self.nonfinite_losses.add((request.name, self.mode))
            return True
        return request.due

    cdef inline int report_if_full(self) except -1:
        if self.rows.bytes >= self.next_full_bytes:
            self.next_full_bytes = self.rows.bytes + self.full_bytes // 16
            self.on_full()
        return 0

    cdef int append(self, Request request, te_row *row, dict extras, Blob blob) except -1:
        """Nothing here may fail or give up the GIL until the row is whole."""
        if request.replaces:
            self.replaceable_since[request.name] = monotonic()
            earlier = self.replaceable.pop(request.name, None)
            self.replaceable[request.name] = self.captured
            if earlier is not None:
                self.superseded.append(earlier)
        if extras is not None:
            for name, value in extras.items():
                te_rows_add_extra(&self.rows, text_of(name), value)
        if blob is not None:
            for file, row_group, first_row, count in blob.parts:
                te_rows_add_part(&self.rows, text_of(file), row_group, first_row, count)
        row.seq = self.captured
        self.captured += 1
        te_rows_append(&self.rows, &self.position, row)
        if self.mirror is not None:
            self.mirror.append(request, row, extras, blob)
        return 0

    def take(self):
        cdef Batch batch = Batch.__new__(Batch)
        cdef ArrowSchema *schema = <ArrowSchema *>allocate(sizeof(ArrowSchema))
        schema_capsule = PyCapsule_New(schema, "arrow_schema", free_schema)
        cdef ArrowArray *array = <ArrowArray *>allocate(sizeof(ArrowArray))
        capsules = schema_capsule, PyCapsule_New(array, "arrow_array", free_array)
        cdef list empty = []

        # Allocating a container may run the collector, and so another thread: none is made below.
        for name, capture in self.replaceable.items():
            batch.open_from, batch.open_since = capture, self.replaceable_since[name]
            break
        batch.superseded, self.superseded = self.superseded, empty
        batch.length, self.taken = self.captured - self.taken, self.captured
        self.next_full_bytes = self.full_bytes
        if te_rows_export(&self.rows, &self.position, schema, array):
            batch.capsules = capsules
        return batch
