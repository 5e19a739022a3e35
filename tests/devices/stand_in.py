"""A CUDA driver with two devices, under NVIDIA's real bindings. Its kernel runs under the shim.

An operation runs only once someone waits for an event that depends on it, or asks how the device
is. What a real driver would refuse, or let race, is listed in `violations`. Installing it is for
good, so it needs a process of its own.
"""

import ctypes as c
import functools
import itertools
import threading
from collections import Counter, deque

import numpy as np

from tests.core.dlpack import HandBuilt
from tests.devices import shim
from tevent._devices import kernel

INT, UINT, SIZE, HANDLE = c.c_int, c.c_uint, c.c_size_t, c.c_uint64
OUT, OUT_INT = c.POINTER(HANDLE), c.POINTER(INT)
DEVICES, LEGACY, RELAXED = 2, 1, 2
EXCHANGE = b"dlpack_exchange_api"
_signatures = {}

# As in launch.h and te_encoding.
COPY, RESULT_BYTES, ENDED = 2, 128, 112
ITEMSIZES = (4, 8, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8)


class Operand(c.Structure):
    _fields_ = (
        *((name, HANDLE) for name in ("data", "count", "other")),
        *(("end_block", UINT), ("result", c.c_ushort)),
        *((name, c.c_ubyte) for name in ("encoding", "operation")),
    )


class Launch(c.Structure):
    _fields_ = (
        *((name, HANDLE) for name in ("results", "workspace", "scale", "count")),
        ("operands", Operand * 126),
    )


def exported(*types):
    def register(function):
        _signatures[function.__name__] = c.CFUNCTYPE(INT, *types)
        return function

    return register


class Stream:
    def __init__(self, device):
        self.device, self.capturing = device, False
        self.operations, self.queued, self.done = deque(), 0, 0

    def enqueue(self, operation):
        assert not self.capturing, "the work went into a graph"
        self.operations.append(operation)
        self.queued += 1

    def run_to(self, count):
        while self.done < count:
            self.operations.popleft()()
            self.done += 1


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.capture_mode = [], 0


class Driver:
    def __init__(self):
        self._handles, self._thread, self._lock = (
            itertools.count(1000),
            _Thread(),
            threading.RLock(),
        )
        self._streams = {(device, LEGACY): Stream(device) for device in range(DEVICES)}
        self._events, self._allocations, self.pinned = {}, {}, {}
        self._spare_workspace = np.zeros(4 << 20, np.uint8)
        self.reset()

    def reset(self):
        self.violations, self.calls, self.failing, self.waiters = [], Counter(), {}, set()
        self.launched_on, self.version = [], 99_000

    def install(self):
        library = self.library = c.CDLL(
            shim.built(shim.HERE / "libcuda.cpp", "-Wl,-soname,libcuda.so.1")
        )
        self._callbacks = {
            name: signature(functools.partial(self._call, name))
            for name, signature in _signatures.items()
        }
        self._resolve = c.CFUNCTYPE(c.c_void_p, c.c_char_p)(
            lambda name: c.cast(self._callbacks.get(name.decode()), c.c_void_p).value
        )
        c.c_void_p.in_dll(library, "resolve").value = c.cast(self._resolve, c.c_void_p).value
        return self

    def _call(self, name, *arguments):
        with self._lock:
            self.calls[name] += 1
            try:
                return self.failing.get(name) or getattr(self, name)(*arguments) or 0
            except Exception as error:
                self.violations.append(f"{name}: {error!r}")
                return 1

    # For tests

    def new_stream(self, device):
        handle = next(self._handles)
        self._streams[device, handle] = Stream(device)
        return handle

    def stream(self, handle, device=None):
        return self._streams[self._device() if device is None else device, handle]

    def allocate(self, size, device):
        memory = np.full(size + 256, 0xFF, np.uint8)
        memory = memory[-memory.ctypes.data % 256 :][:size]
        self._allocations[memory.ctypes.data] = memory, device
        return memory

    def on_a_gpu(self, capsule):
        """See libcuda.cpp."""
        unpack = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)
        pack = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
        self.library.on_a_gpu.restype = c.c_void_p
        real = unpack(("PyCapsule_GetPointer", c.pythonapi))(capsule, EXCHANGE)
        api = self.library.on_a_gpu(c.c_void_p(real))
        return pack(("PyCapsule_New", c.pythonapi))(api, EXCHANGE, None)

    # Rules

    def _device(self):
        assert self._thread.contexts, "no context is current"
        return self._thread.contexts[-1] - 1

    def _unsafe_during_capture(self):
        capturing = any(stream.capturing for stream in self._streams.values())
        assert not capturing or self._thread.capture_mode == RELAXED, "this voids a graph capture"

    def _is_allocated(self, address, size):
        """If not, it is a CPU tensor that plays a device's, and its memory may change at once."""
        for start, (memory, device) in self._allocations.items():
            if start <= address < start + memory.size:
                assert address + size <= start + memory.size, "this goes past the allocation"
                assert device == self._device(), "this is another device's memory"
                return True
        return False

    def _is_pinned(self, address, size):
        return any(at <= address <= at + m.size - size for at, m in self.pinned.items())

    def _is_own(self, address, size):
        return self._is_pinned(address, size) or self._is_allocated(address, size)

    # The driver's interface

    @exported(UINT)
    def cuInit(self, flags):
        assert flags == 0

    @exported(OUT_INT)
    def cuDriverGetVersion(self, version):
        version[0] = self.version

    @exported(OUT_INT)
    def cuDeviceGetCount(self, count):
        count[0] = DEVICES

    @exported(OUT_INT, INT)
    def cuDeviceGet(self, device, index):
        device[0] = index
        return 0 if index < DEVICES else 101

    @exported(c.c_void_p, INT, INT)
    def cuDeviceGetName(self, name, length, device):
        c.memmove(name, b"Stand-in\0", 9)

    @exported(OUT_INT, INT, INT)
    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {75: 9, 76: 0, 41: 1}[attribute]

    @exported(OUT, INT)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = device + 1

    @exported(OUT)
    def cuCtxGetCurrent(self, context):
        context[0] = self._thread.contexts[-1] if self._thread.contexts else 0

    @exported(HANDLE)
    def cuCtxPushCurrent(self, context):
        self._thread.contexts.append(context)

    @exported(OUT)
    def cuCtxPopCurrent(self, context):
        context[0] = self._thread.contexts.pop()

    @exported(OUT_INT)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self._thread.capture_mode = self._thread.capture_mode, mode[0]

    @exported(HANDLE, OUT_INT)
    def cuStreamIsCapturing(self, stream, status):
        status[0] = self.stream(stream).capturing

    @exported(OUT, c.c_void_p)
    def cuModuleLoadData(self, module, image):
        assert c.string_at(image, 4) == b"\x7fELF"
        module[0] = 100 + self._device()

    @exported(OUT, HANDLE, c.c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        assert b"\n" + name + b"(const __grid_constant__" in kernel.source()
        function[0] = module

    @exported(OUT, UINT)
    def cuStreamCreate(self, stream, flags):
        assert flags == 1, "the legacy stream would wait for this one"
        stream[0] = self.new_stream(self._device())

    @exported(OUT, SIZE)
    def cuMemAlloc(self, address, size):
        self._unsafe_during_capture()
        address[0] = self.allocate(size, self._device()).ctypes.data

    @exported(OUT, SIZE, UINT)
    def cuMemHostAlloc(self, address, size, flags):
        self._unsafe_during_capture()
        assert flags == 1 and self._device() >= 0
        memory = np.full(size, 0xFF, np.uint8)
        address[0], self.pinned[memory.ctypes.data] = memory.ctypes.data, memory

    @exported(HANDLE, c.c_ubyte, SIZE, HANDLE)
    def cuMemsetD8Async(self, address, value, size, stream):
        assert self._is_allocated(address, size)
        self.stream(stream).enqueue(lambda: c.memset(address, value, size))

    @exported(HANDLE, HANDLE, SIZE, HANDLE)
    def cuMemcpyHtoDAsync(self, address, source, size, stream):
        assert self._is_allocated(address, size)
        staged = c.string_at(source, size)
        self.stream(stream).enqueue(lambda: c.memmove(address, staged, size))

    @exported(HANDLE, HANDLE, SIZE, HANDLE)
    def cuMemcpyDtoHAsync(self, target, address, size, stream):
        assert self._is_pinned(target, size), "a copy to pageable memory would hold up its caller"
        source = address if self._is_allocated(address, size) else c.string_at(address, size)
        self.stream(stream).enqueue(lambda: c.memmove(target, source, size))

    @exported(HANDLE, *[UINT] * 7, HANDLE, OUT, HANDLE)
    def cuLaunchKernel(
        self, function, x, y, z, threads, tall, deep, shared, stream, pointers, extra
    ):
        assert (function, y, z, tall, deep, shared, extra) == (
            100 + self._device(),
            1,
            1,
            1,
            1,
            0,
            0,
        )
        launch = Launch.from_buffer_copy(c.string_at(pointers[0], shim.library().launch_bytes()))
        operands = launch.operands[: launch.count]
        assert self._is_allocated(launch.workspace, 1) and operands[-1].end_block == x
        ends = [launch.results + each.result * RESULT_BYTES + ENDED for each in operands]
        assert all(self._is_pinned(end, 8) for end in ends), "the host cannot see the results"
        self.launched_on.append((self._device(), stream, launch.workspace))
        sizes = [o.count * (1 if o.operation == COPY else ITEMSIZES[o.encoding]) for o in operands]
        if all(self._is_own(each.data, size) for each, size in zip(operands, sizes, strict=True)):
            self.stream(stream).enqueue(lambda: shim.launch(x, threads, bytes(launch), len(ends)))
            return
        # A CPU tensor is read at once. Only the news of it comes late.
        launch.workspace = self._spare_workspace.ctypes.data
        shim.launch(x, threads, bytes(launch), len(ends))
        for end in map(HANDLE.from_address, ends):
            self.stream(stream).enqueue(functools.partial(setattr, end, "value", end.value))
            end.value = 0

    @exported(HANDLE)
    def cuStreamQuery(self, stream):
        self._unsafe_during_capture()
        assert not self.stream(stream).capturing
        self.waiters.add(threading.current_thread().name)
        for each in self._streams.values():
            if each.device == self._device():
                each.run_to(each.queued)

    @exported(OUT, UINT)
    def cuEventCreate(self, event, flags):
        assert flags == 3, "an event should neither time nor spin"
        event[0] = handle = next(self._handles)
        self._events[handle] = self._device(), None

    @exported(HANDLE, HANDLE)
    def cuEventRecord(self, event, stream):
        device, stream = self._events[event][0], self.stream(stream)
        assert device == stream.device and not stream.capturing
        self._events[event] = device, functools.partial(stream.run_to, stream.queued)

    @exported(HANDLE)
    def cuEventSynchronize(self, event):
        self._unsafe_during_capture()
        self.waiters.add(threading.current_thread().name)
        self._events[event][1]()


@functools.cache
def installed():
    return Driver().install()


class Array:
    """Of a library that names no stream and has no copy(), on the legacy stream unless told."""

    def __init__(self, values, device=0, stream=LEGACY, strides=None):
        self.device, self.stream, self.strides = device, stream, strides
        memory = installed().allocate(max(values.nbytes, 1), device)[: values.nbytes]
        self.values = memory.view(values.dtype).reshape(values.shape)
        self._exports = []
        self.enqueue(lambda: np.copyto(self.values, values))

    def enqueue(self, operation):
        with installed()._lock:
            installed().stream(self.stream, self.device).enqueue(operation)
        return self

    def fill(self, value):
        return self.enqueue(lambda: self.values.fill(value))

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream):
        own = installed().stream(self.stream, self.device)
        if stream != self.stream:
            wait = functools.partial(own.run_to, own.queued)
            installed().stream(stream, self.device).enqueue(wait)
        values = self.values
        code = {"i": 0, "u": 1, "f": 2, "c": 5}[values.dtype.kind]
        layout = {"shape": values.shape, "strides": self.strides, "bits": 8 * values.itemsize}
        self._exports.append(HandBuilt(values, False, device_type=2, code=code, **layout))
        return self._exports[-1].__dlpack__()


class JaxLike(Array):
    """Its stream is its own secret."""

    def copy(self):
        source = self.values
        if self.strides:
            steps = [stride * source.itemsize for stride in self.strides]
            source = np.lib.stride_tricks.as_strided(source, strides=steps)
        return type(self)(source, self.device, self.stream)

    def __array__(self, dtype=None, copy=None):
        own = installed().stream(self.stream, self.device)
        own.run_to(own.queued)
        return self.values


class CupyLike(JaxLike):
    @property
    def __cuda_array_interface__(self):
        return {"version": 3, "stream": self.stream}
