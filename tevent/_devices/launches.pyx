"""Launches the fused kernel, and makes rows of its results.

It is compiled since a step has hundreds of tensors, and a script that waits for its loss pays for
each microsecond of the host's. The kernel writes its results into pinned host memory and marks each
as done, so a launch needs no copy and no event.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t, uint64_t
from posix.time cimport CLOCK_REALTIME, clock_gettime, nanosleep, timespec

from tevent._core.native cimport *
from tevent._core.scan cimport Scan, are_alike, scan_of, summary_of, te_keys_of
from tevent._core.view cimport Lender, View, view_without_memory

from time import monotonic

import numpy

from tevent.exceptions import SMDebugTypeError

cdef extern from "launch.h" nogil:
    enum: TE_THREADS, TE_MOST_TENSORS, TE_MOST_BLOCKS, TE_KEY_OF_ONE, TE_BINS

    ctypedef enum te_operation:
        TE_SUMMARIZE, TE_SUMMARIZE_WITH_HISTOGRAM, TE_COPY

    ctypedef struct te_operand:
        const char *data
        uint64_t count
        char *other
        unsigned end_block
        unsigned short result
        unsigned char encoding, operation

    ctypedef struct te_result:
        double part[13]
        uint64_t began, ended

    ctypedef struct te_workspace:
        double parts[1][13]

    ctypedef struct te_launch:
        te_result *results
        te_workspace *workspace
        const float *scale
        uint64_t count
        te_operand *operands

cdef extern from * nogil:
    """
    #define te_has_ended(result) __atomic_load_n(&(result)->ended, __ATOMIC_ACQUIRE)
    #define TE_ZEROED_BYTES offsetof(te_workspace, parts)
    """
    bint te_has_ended(const te_result *)
    size_t TE_ZEROED_BYTES

cdef enum:
    NOT_SERVED = -1
    COPY_TO_HOST = 3  # beside the kernel's own operations
    MOST_COPIED_BYTES = 4096  # more go faster through a copy engine
    VECTOR_BYTES = 16
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2
    SHEET_RESULTS = 8192  # room for a launch of histograms or of copies
    # The longest that a launch takes, unless the driver's queue is full of the script's own work.
    LAUNCH_NANOSECONDS = 20_000
    # What a launch adds to its stream, beyond the time between its own two readings of the clock.
    GAP_NANOSECONDS = 3_000
    # Copies take memory in pieces of this size, which fit where a step's activations were.
    PIECE_BYTES = 32 << 20

SHEET_BYTES = SHEET_RESULTS * sizeof(te_result)
BLOCK_BYTES = 128 << 10
DRIVER_FUNCTIONS = (
    "cuLaunchKernel", "cuStreamIsCapturing", "cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent"
)

ctypedef int (*LaunchKernel)(
    size_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, size_t, void **, void **
) noexcept nogil
ctypedef int (*IsCapturing)(size_t, int *) noexcept nogil
ctypedef int (*GetContext)(size_t *) noexcept nogil
ctypedef int (*PushContext)(size_t) noexcept nogil


cdef inline int64_t now() noexcept nogil:
    """Nanoseconds since 1970."""
    cdef timespec time
    clock_gettime(CLOCK_REALTIME, &time)
    return time.tv_sec * <int64_t>1_000_000_000 + time.tv_nsec


cdef int operation_for(request, View view) except -2:
    """How the kernel gives the row of a tensor, if that is dense."""
    cdef te_encoding encoding = view.native.dtype.encoding
    if encoding != TE_C64 and encoding != TE_C128:
        if not request.needs_values:
            return TE_SUMMARIZE
        if request.needs_one_pass and encoding != TE_F64:
            return TE_SUMMARIZE_WITH_HISTOGRAM
    return COPY_TO_HOST if view.native.numel * view.native.dtype.size <= MOST_COPIED_BYTES else NOT_SERVED


cdef int operation_in_place(request, View view) except -2:
    """Likewise, for a tensor as it lies."""
    cdef int operation = operation_for(request, view)
    cdef te_cursor cursor
    te_cursor_open(&cursor, &view.native, operation != COPY_TO_HOST)
    is_dense = te_cursor_is_dense(&cursor) and cursor.next == view.native.data
    return operation if is_dense and not <size_t>view.native.data % view.native.dtype.size else NOT_SERVED


cdef size_t results_for(int operation, View view) noexcept:
    """How many results' room a tensor takes, with its histogram or its values."""
    if operation == COPY_TO_HOST:
        return 2 + (view.native.numel * view.native.dtype.size + VECTOR_BYTES) // sizeof(te_result)
    return 1 + (TE_BINS * sizeof(uint64_t) // sizeof(te_result) if operation == TE_SUMMARIZE_WITH_HISTOGRAM else 0)


cdef bint go_together(View view, View other) noexcept:
    return are_alike(view, other) and not (<size_t>view.native.data - <size_t>other.native.data) % VECTOR_BYTES


def dense_view(size_t address, str dtype, tuple shape):
    """Describes elements of a `dtype` and `shape` that lie densely at an `address` on a GPU. Only
    `Kernel.launch` may get it."""
    cdef View view = view_without_memory(dtype, shape)
    view.native.data = <const char *>address
    return view


def serves(request, str dtype, tuple shape):
    """Whether the kernel can give the row of a tensor that is not empty."""
    return operation_for(request, view_without_memory(dtype, shape)) != NOT_SERVED


@cython.final
cdef class Launch:
    """One launch, with the memory of its results.

    Attributes:
        seconds: What it took of the device's time. Known after `wait`.
    """

    cdef Kernel kernel
    cdef list requests, views
    cdef object sheet, owners
    cdef te_result *results
    cdef int64_t microseconds
    cdef int count
    cdef unsigned short places[TE_MOST_TENSORS]
    cdef unsigned char operations[TE_MOST_TENSORS]
    cdef readonly double seconds

    cdef bint is_done(self) noexcept nogil:
        cdef int index
        for index in reversed(range(self.count)):
            if not te_has_ended(self.results + self.places[index]):
                return False
        return True

    cpdef wait(self):
        """Raises if the device fails. The pauses grow, since each costs this thread a wake-up."""
        cdef timespec pause = timespec(0, 500_000)
        cdef uint64_t ended = 0
        cdef int index
        while not self.is_done():
            self.kernel.gpu.require_working()
            with nogil:
                for index in range(16):
                    if self.is_done():
                        break
                    nanosleep(&pause, NULL)
                    pause.tv_nsec = min(2 * pause.tv_nsec, 8_000_000)
        for index in range(self.count):
            ended = max(ended, self.results[self.places[index]].ended)
        self.seconds = (max(<int64_t>(ended - self.results.began), 0) + GAP_NANOSECONDS) / 1e9
        self.owners = None

    cdef Scan scan(self, int index):
        cdef te_result *result = self.results + self.places[index]
        cdef Scan scan = scan_of(<View>self.views[index], self.operations[index] == TE_SUMMARIZE_WITH_HISTOGRAM)
        cdef uint64_t *bins = <uint64_t *>(result + 1)
        cdef int key, place
        scan.take_parts(<te_part *>result.part, 1)
        if scan.histogram:
            scan.keys = te_keys_of(&scan.view.native.dtype)
            for place in range(TE_BINS):
                key = place // 2 + 1075 - TE_KEY_OF_ONE if place > 1 else 0
                scan.histogram[TE_HISTOGRAM_ZERO + (-key if place % 2 else key)] += bins[place]
        return scan

    cdef int record(self, recorder) except -1:
        cdef int index, first = 0
        cdef list scans = []
        cdef View view
        for index in range(self.count + 1):
            if index < self.count and self.operations[index] != COPY_TO_HOST:
                scans.append(self.scan(index))
                continue
            if scans:
                recorder.record_scans(self.requests[first:index], scans, self.microseconds)
                scans = []
            first = index + 1
            if index < self.count:
                view = self.views[index]
                view.native.data = <char *>(self.results + self.places[index] + 1) + <size_t>view.native.data % VECTOR_BYTES
                recorder.record(self.requests[index], view, self.microseconds)
        return 0

    def parts(self):
        """Waits, and gives each tensor's te_part, as a matrix of one row."""
        self.wait()
        return [numpy.array([self.results[self.places[index]].part]) for index in range(self.count)]

    def summaries(self):
        """Waits, and gives each tensor's results as `summarize` does."""
        self.wait()
        return [summary_of(self.scan(index)) for index in range(self.count)]


@cython.final
cdef class Kernel:
    """The kernel, loaded on one GPU. It takes no locks, so a signal handler may launch it.

    Args:
        gpu: A `driver.Gpu`.
        function: The kernel's handle.
        tables: By the name of each dtype of one byte, the address of its codes' 256 values.

    Attributes:
        block_bytes: How much a block reads. The order of the additions depends on nothing else but
            a tensor's size and alignment, so it is the same on every device.
        most_blocks: Of one tensor. Beyond that, each reads more.
    """

    cdef readonly object gpu
    cdef public size_t block_bytes, most_blocks
    cdef size_t function, context, used
    cdef dict tables, workspaces
    cdef object sheet
    cdef te_result *sheet_results
    cdef LaunchKernel launch_kernel
    cdef IsCapturing stream_is_capturing
    cdef GetContext get_context, pop_context
    cdef PushContext push_context

    def __init__(self, gpu, size_t function, dict tables):
        cdef size_t addresses[5]
        addresses = [gpu.address_of(name) for name in DRIVER_FUNCTIONS]
        self.launch_kernel, self.stream_is_capturing = <LaunchKernel>addresses[0], <IsCapturing>addresses[1]
        self.get_context, self.push_context = <GetContext>addresses[2], <PushContext>addresses[3]
        self.pop_context = <GetContext>addresses[4]
        self.gpu, self.context, self.function = gpu, gpu.context, function
        self.tables, self.workspaces, self.used = tables, {}, SHEET_RESULTS
        self.block_bytes, self.most_blocks = BLOCK_BYTES, 4096

    cdef bint enter(self) noexcept nogil:
        """Makes the GPU's context current. Returns whether it must be popped again."""
        cdef size_t context = 0
        self.get_context(&context)
        return context != self.context and not self.push_context(self.context)

    cpdef bint is_capturing(self, size_t stream) noexcept:
        """Whether the work that is queued on a stream goes into a graph."""
        cdef size_t context
        cdef int status = 0
        cdef bint has_entered = self.enter()
        # 906 is for the legacy stream, which waits for a capturing one. Other errors show again.
        cdef bint is_implicit = self.stream_is_capturing(stream, &status) == 906
        if has_entered:
            self.pop_context(&context)
        return status or is_implicit

    cdef size_t workspace(self, size_t stream) except 0:
        cdef tuple key = (stream, PyThread_get_thread_ident() if stream == PER_THREAD_STREAM else 0)
        if (workspace := self.workspaces.get(key)) is None:
            workspace = self.gpu.allocate(sizeof(te_workspace))
            self.gpu.zero(workspace, TE_ZEROED_BYTES, stream)
            self.workspaces[key] = workspace
        return workspace

    cdef int reserve(self, Launch launch, size_t count) except -1:
        """A sheet is reused once no launch refers to it."""
        cdef size_t address
        if self.used + count > SHEET_RESULTS:
            sheet = self.gpu.pin(SHEET_BYTES)
            address = sheet.ctypes.data
            self.sheet_results, self.used, self.sheet = <te_result *>address, 0, sheet
        launch.sheet, launch.results = self.sheet, self.sheet_results + self.used
        self.used += count
        return 0

    cdef Launch launch_from(self, Py_ssize_t first, list requests, list views, list others, size_t scale, size_t stream, Launcher launcher):
        """Launches as many of the views as fit, from the one at `first` on."""
        cdef te_launch packed
        cdef te_operand *operand
        cdef Launch launch = Launch.__new__(Launch)
        cdef View view
        cdef size_t size, blocks = 0, places = 0, context
        cdef int index, operation, status
        for index in range(min(len(views) - first, TE_MOST_TENSORS)):
            view, operand = views[first + index], packed.operands + index
            operation = TE_COPY if requests is None else operation_for(requests[first + index], view)
            size = view.native.numel * view.native.dtype.size
            if not size:
                raise SMDebugTypeError("the kernel cannot read an empty tensor")
            operand.end_block = blocks + min((size + self.block_bytes - 1) // self.block_bytes, self.most_blocks)
            if operand.end_block > TE_MOST_BLOCKS:
                break
            operand.data, operand.count, operand.other = view.native.data, view.native.numel, NULL
            operand.encoding, operand.operation = view.native.dtype.encoding, operation
            if operation == NOT_SERVED:
                raise SMDebugTypeError(f"the kernel cannot give that row of a {view.dtype.name} tensor")
            if operation >= TE_COPY:
                operand.operation, operand.count = TE_COPY, size
            elif view.native.dtype.size == 1:
                operand.encoding, operand.other = TE_I8, <char *><size_t>self.tables[view.dtype.name]
            if others is not None:
                operand.other = <char *>(<View?>others[first + index]).native.data
            launch.places[index] = operand.result = places
            launch.operations[index], launch.count = operation, index + 1
            blocks, places = operand.end_block, places + results_for(operation, view)

        packed.workspace = <te_workspace *>self.workspace(stream)
        self.reserve(launch, places)
        packed.results, packed.scale, packed.count = launch.results, <const float *>scale, launch.count
        for index in range(launch.count):
            operand = packed.operands + index
            launch.results[operand.result].ended = 0
            if launch.operations[index] == COPY_TO_HOST:
                operand.other = <char *>(launch.results + operand.result + 1) + <size_t>operand.data % VECTOR_BYTES
        if requests is not None:
            launch.requests, launch.views = requests[first : first + launch.count], views[first : first + launch.count]

        cdef void *parameter = &packed
        cdef int64_t began = now(), waited
        launch.microseconds, launch.kernel = began // 1000, self
        with nogil:
            has_entered = self.enter()
            status = self.launch_kernel(self.function, blocks, 1, 1, TE_THREADS, 1, 1, 0, stream, &parameter, NULL)
            if has_entered:
                self.pop_context(&context)
            waited = now() - began - LAUNCH_NANOSECONDS
        if status:
            self.gpu.fail("cuLaunchKernel", status)
        if launcher is not None and waited > 0:
            launcher.add_seconds(-waited / 1e9)
        for index in range(launch.count):  # later work on the stream may have the memory
            (<View>views[first + index]).owner = None
        return launch

    def launch(self, list requests, list views not None, size_t stream, list others=None, size_t scale=0):
        """Queues the kernel for views from `dense_view`, and returns its launches.

        Args:
            requests: One for each view, or None to copy the views into `others`.
            views: None of them empty.
            stream: The stream's handle.
            others: Views to subtract, or to copy into.
            scale: The address of a loss scale.
        """
        cdef list launches = []
        cdef Py_ssize_t done = 0
        while done < len(views):
            launches.append(self.launch_from(done, requests, views, others, scale, stream, None))
            done += (<Launch>launches[len(launches) - 1]).count
        return launches


@cython.final
cdef class Launches:
    """A job of the collector's: launches between which nothing else has been recorded.

    Attributes:
        is_open: Whether later launches may join it, while it is the last job.
        queued: The monotonic time of the first launch.
        seconds: What they took of the device's time. Known after `wait`.
    """

    cdef Launcher launcher
    cdef list launches
    cdef Py_ssize_t count, recorded
    cdef public bint is_open
    cdef readonly double queued, seconds

    def __dealloc__(self):
        if self.launcher is not None:
            self.launcher.backlog -= self.count

    @property
    def rows(self):
        """Those that it has yet to record."""
        cdef Launch launch
        return sum([r.due or r.loss for launch in self.launches[self.recorded :] for r in launch.requests or ()])

    def wait(self):
        cdef Launch launch
        for launch in reversed(self.launches):
            launch.wait()
            self.seconds += launch.seconds

    def record(self, recorder):
        cdef Launch launch
        for launch in self.launches:
            if launch.requests is not None:
                launch.record(recorder)
            self.recorded += 1


def place_of_copy(View view not None):
    """For a view from `Launcher.copy_each`: the tensor of bytes that holds it, and then its dtype's
    name, shape, strides and offset, in elements."""
    cdef int64_t size = view.native.dtype.size
    strides = [view.native.strides[axis] // size for axis in range(view.native.ndim)]
    return view.owner, view.dtype.name, view.shape(), strides, view.number.integer // size


@cython.final
cdef class Launcher:
    """Queues one hook's tensors on the kernel, and hands the launches to its collector.

    The methods that take tensors serve only what the lender can view, on one GPU in `kernels`. For
    anything else they queue nothing, and return False or None.

    Args:
        collector: The hook's `Collector`.
        lender: The framework's, or None.
        most_waiting: While more tensors than this await their rows, a launch waits.
        add_seconds: Adds to the time that recording has taken.

    Attributes:
        kernels: By the index of the GPU.
    """

    cdef object collector, add_seconds
    cdef Lender lender
    cdef Py_ssize_t most_waiting, backlog
    cdef readonly dict kernels

    def __init__(self, collector, Lender lender, Py_ssize_t most_waiting, add_seconds):
        self.collector, self.lender, self.most_waiting = collector, lender, most_waiting
        self.add_seconds, self.kernels = add_seconds, {}

    cdef Launches open_job(self):
        jobs = self.collector.jobs
        job = jobs[len(jobs) - 1] if jobs else None
        return job if type(job) is Launches and (<Launches>job).is_open else None

    def has_room(self):
        return self.backlog <= self.most_waiting // 2

    cpdef launch(self, Kernel kernel, list requests, list views, size_t stream, list others=None, size_t scale=0, owners=None, microseconds=None):
        """As `Kernel.launch`. The launches keep `owners` alive until the device is done."""
        cdef Py_ssize_t done = 0
        cdef Launch launch
        cdef Launches job
        while done < len(views):
            if self.open_job() is None:
                self.collector.require_working()
            launch = kernel.launch_from(done, requests, views, others, scale, stream, self)
            launch.owners, done = owners, done + launch.count
            if microseconds is not None:
                launch.microseconds = microseconds
            if is_new := (job := self.open_job()) is None:
                job = Launches.__new__(Launches)
                job.launcher, job.launches, job.queued, job.is_open = self, [], monotonic(), True
            job.launches.append(launch)  # no other thread has run since the job was found open
            job.count, self.backlog = job.count + launch.count, self.backlog + launch.count
            if is_new:
                self.collector.put(job)
        job = None  # it counts as waiting until it is freed
        if self.backlog > self.most_waiting:
            self.collector.wait_for(self.has_room)

    cdef list views_of(self, tensors, int *gpu):
        """None unless all are on `gpu`, which the first tensor sets if it is negative."""
        cdef list views = []
        cdef int index
        for tensor in tensors if self.lender is not None else ():
            if (view := self.lender.cuda_view(tensor, &index)) is None or 0 <= gpu[0] != index:
                return None
            gpu[0] = index
            views.append(view)
        return views

    cdef size_t stream_for(self, list requests, list views, int gpu, bint computes) except? 0:
        """0 unless the kernel can read the views now, and if it `computes` also subtract or scale."""
        cdef View view
        cdef int operation
        cdef Py_ssize_t index
        if not views or len(requests) != len(views) or (kernel := self.kernels.get(gpu)) is None:
            return 0
        for index in range(len(views)):
            view = views[index]
            operation = operation_in_place(requests[index], view)
            if operation == NOT_SERVED or computes and (operation == COPY_TO_HOST or view.native.dtype.encoding > TE_BF16):
                return 0
        # The driver can be told to take 0 for the per-thread stream, which no lender means.
        cdef size_t stream = self.lender.cuda_stream(gpu) or LEGACY_STREAM
        return 0 if (<Kernel>kernel).is_capturing(stream) else stream

    def record(self, request, tensor):
        """Records one tensor."""
        return self.record_each([request], (tensor,))

    cpdef bint record_each(self, list requests, tensors, list minus=None, scale=None) except -1:
        """Records tensors: less their copies in `minus`, or with a loss `scale` taken out, if given."""
        cdef int gpu = -1
        cdef list views = self.views_of(tensors, &gpu), scales
        cdef size_t address = 0, stream = self.stream_for(requests, views, gpu, minus is not None or scale is not None)
        cdef View view
        cdef Py_ssize_t index
        if not stream or minus is not None and len(minus) != len(views):
            return False
        for index in range(0 if minus is None else len(views)):
            if not go_together(views[index], <View?>minus[index]):
                return False
        if minus is not None and not self.views_of([(<View>minus[0]).owner], &gpu):
            return False  # the tensors have moved to another GPU
        if scale is not None:
            if not (scales := self.views_of((scale,), &gpu)):
                return False
            for view in views + scales:
                if view.native.dtype.encoding != TE_F32:
                    return False
            address = <size_t>(<View>scales[0]).native.data
        self.launch(self.kernels[gpu], requests, views, stream, minus, address)
        return True

    def copy_each(self, list requests not None, tensors, allocate not None):
        """Copies tensors, for `record_each` to subtract with these requests. Returns their views.

        Args:
            requests: One for each tensor.
            tensors: The tensors.
            allocate: Takes a number of bytes, and gives a tensor of that many on the same GPU.
        """
        cdef int gpu = -1
        cdef list views = self.views_of(tensors, &gpu), copies = []
        cdef size_t stream = self.stream_for(requests, views, gpu, True), end = 0
        cdef Py_ssize_t first = 0
        cdef View view, copy, piece
        if not stream:
            return None
        for view in views:
            copy = View.__new__(View)
            copy.native, copy.dtype = view.native, view.dtype
            copy.number.integer = end + (<size_t>view.native.data - end) % VECTOR_BYTES
            end = copy.number.integer + view.native.numel * view.native.dtype.size
            copies.append(copy)
            if end >= PIECE_BYTES or len(copies) == len(views):
                memory = allocate(end + -end % VECTOR_BYTES)
                piece = self.views_of((memory,), &gpu)[0]
                for copy in copies[first:]:
                    copy.owner, copy.native.data = memory, piece.native.data + copy.number.integer
                first, end = len(copies), 0
        self.launch(self.kernels[gpu], None, views, stream, copies)
        return copies
