"""The fused kernel, compiled for this processor under shim.cpp."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import numpy as np

from tests.conftest import ROOT
from tevent._core.scan import supported_instruction_sets
from tevent._devices import kernel
from tevent._devices.launches import dense_view

HERE = Path(__file__).parent
SOURCE = ROOT / "tevent/_core/cuda/summary.cu"


def built(source, *options, depends=b""):
    """A shared library, kept under build/ for the other test processes."""
    key = hashlib.sha256(source.read_bytes() + depends + repr(options).encode()).hexdigest()[:16]
    library = ROOT / "build" / "devices" / f"{source.stem}-{key}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        staged = library.with_suffix(f".{os.getpid()}")
        compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC"]
        subprocess.run([*compiler, *options, source, "-o", staged], check=True)
        staged.replace(library)
    return str(library)


@functools.cache
def library():
    # NVRTC fuses multiplications with additions, which rounds differently.
    fused = ["-ffp-contract=fast", *(["-mfma"] if "avx2" in supported_instruction_sets() else [])]
    path = built(HERE / "shim.cpp", "-O2", *fused, f"-I{SOURCE.parent}", depends=kernel.source())
    loaded = ctypes.PyDLL(path)  # holding the GIL keeps launches apart
    loaded.launch.restype, loaded.launch_bytes.restype = ctypes.c_char_p, ctypes.c_size_t
    return loaded


def launch(blocks, threads, parameter, seed=0):
    assert len(parameter) == library().launch_bytes()
    fault = library().launch(blocks, threads, parameter, seed)
    assert fault is None, fault


class HostGpu:
    """A `driver.Gpu` whose launches run at once. Each has its blocks in another order."""

    index, context, stream = 0, 1, 1

    def __init__(self):
        self.blocks, self.allocations, self.faults, size = [], [], [], ctypes.c_size_t
        arguments = [size, *[ctypes.c_uint] * 7, size, ctypes.POINTER(size)]
        self._launch = ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(self._launched)
        self._nothing = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)

    def _launched(self, function, blocks, y, z, threads, tall, deep, shared, stream, pointers):
        self.blocks.append(blocks)
        parameter = ctypes.c_void_p(pointers[0])
        self.faults.append(library().launch(blocks, threads, parameter, len(self.blocks)))
        return self.faults[-1] is not None

    def address_of(self, name):
        function = self._launch if name == "cuLaunchKernel" else self._nothing
        return ctypes.cast(function, ctypes.c_void_p).value

    def fail(self, name, status):
        raise AssertionError(self.faults[-1])

    def require_working(self):
        raise AssertionError("a result is missing")

    def pin(self, size):
        return np.full(size, 0xFF, np.uint8)

    def allocate(self, size):
        self.allocations.append(self.pin(size))
        return self.allocations[-1].ctypes.data

    def zero(self, address, size, stream):
        ctypes.memset(address, 0, size)

    def upload(self, address, source, stream):
        ctypes.memmove(address, source.ctypes.data, source.nbytes)


def view_of(values):
    return dense_view(values.ctypes.data, values.dtype.name, values.shape)


class HostKernel:
    """Like a stream, it has one workspace for all its launches."""

    def __init__(self):
        self.gpu = HostGpu()
        self.kernel = kernel.loaded(self.gpu, 0)

    def launch(self, arrays, request=kernel.STATISTICS, others=None, scale=None):
        return self.kernel.launch(
            *(request and [request] * len(arrays), list(map(view_of, arrays)), self.gpu.stream),
            *(others and list(map(view_of, others)), 0 if scale is None else scale.ctypes.data),
        )

    def parts(self, arrays):
        return [parts for launch in self.launch(arrays) for parts in launch.parts()]

    def summarize(self, values):
        return self.launch([values])[0].summaries()[0]
