"""A device that does its work as late as it can: only when someone waits for it."""

import threading
from collections import deque

import numpy as np

import tevent
from tests.devices.shim import HostKernel
from tevent._devices import kernel
from tevent._devices.device import DeviceTensor, GraphCapture, Reducer
from tevent.adapter import Sink


class SimulatedDevice(Reducer):
    """It has one queue. While `running` is clear, it hangs."""

    def __init__(self):
        self.running = threading.Event()
        self.running.set()
        self.capturing, self.fault = False, None
        self.launches, self.fetches, self.pinned, self.waiters = [], [], [], set()
        self._queue, self._lock, self._kernel = deque(), threading.Lock(), HostKernel()

    def array(self, values):
        return Array(self, np.array(values))

    def enqueue(self, operation):
        """Returns a function that waits for it."""
        done = []
        self._queue.append(lambda: done.append(operation()))

        def wait():
            self.waiters.add(threading.current_thread().name)
            assert self.running.wait(60), "the test left the device hanging"
            if self.fault:
                raise self.fault
            with self._lock:
                while not done:
                    self._queue.popleft()()
            return done[0]

        return wait

    def reduces(self, dtype):
        return dtype in kernel.DTYPES

    def reduce(self, tensors):
        self.launches.append(len(tensors))
        arrays, work = [tensor.handle for tensor in tensors], []
        self.enqueue(lambda: work.extend(self._kernel.parts(arrays)))
        return work

    def may_fetch(self, beside_training):
        return not self.capturing

    def fetch(self, works):
        self.fetches.append(threading.current_thread().name)
        return self.enqueue(lambda: [list(work) for work in works])

    def pin(self, size):
        self.pinned.append(size)
        return np.full(size, 0xFF, np.uint8)

    def reader(self, tensor):
        source = tensor.handle.reshape(-1)

        def read(first, target):
            # Like a real copy, it keeps no reference to the very array that it was given.
            memory, part = target[:], source[first:].view(np.uint8)[: target.size]
            return self.enqueue(lambda: np.copyto(memory, part))

        return read


class Array:
    def __init__(self, device, values):
        self.device, self.values = device, values

    def fill(self, value):
        """In place, and in the queue's order."""
        self.device.enqueue(lambda: self.values.fill(value))
        return self


class SimulatedSink(Sink):
    def source(self, value):
        if not isinstance(value, Array):
            return super().source(value)
        if value.device.capturing:
            raise GraphCapture
        values = value.values
        return DeviceTensor(value.device, values.dtype.name, values.shape, values.size, values)


class SimulatedHook(tevent.Hook):
    sink_class = SimulatedSink
