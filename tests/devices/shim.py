"""The fused kernel, compiled for this processor under shim.cpp."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import numpy as np

from tests.conftest import ROOT
from tevent._core.scan import summarize_parts, supported_instruction_sets
from tevent._devices import kernel
from tevent._devices.device import PART_FIELDS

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
    assert SOURCE.read_bytes() == kernel.source()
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


class HostKernel:
    """Like a stream, it has one workspace for all its launches."""

    def __init__(self):
        self.workspace = np.full(kernel.WORKSPACE_BYTES, 0xFF, np.uint8)
        self.workspace[: kernel.COUNTER_BYTES] = 0
        self.launches = 0

    def parts(self, arrays, seed=0):
        return self.run([kernel.Operand(a.ctypes.data, a.size, a.dtype.name) for a in arrays], seed)

    def run(self, operands, seed=0):
        results = np.full((len(operands), 1, PART_FIELDS), np.nan)
        addresses = results.ctypes.data, self.workspace.ctypes.data
        for blocks, parameter in kernel.launches(operands, *addresses):
            launch(blocks, kernel.THREADS, parameter, seed)
            self.launches += 1
        return results

    def summarize(self, values):
        return summarize_parts(self.parts([values], self.launches)[0], values.size)
