"""Two ways to reach a set of kernels: in this process, or through kernel_driver.c."""

import contextlib
import ctypes
import ctypes.util
import platform
import shlex
import struct
import subprocess

import numpy as np

from tests.core.reference import FLOAT8_DTYPES, INTEGER_DTYPES, as_float64
from tevent._core import scan

# The 32-bit word of fenv_t that holds the flush-to-zero bits, and the bits.
FLUSH_BITS = {
    ("Linux", "x86_64"): (7, 0x8040),
    ("Linux", "aarch64"): (0, 1 << 24),
    ("Darwin", "x86_64"): (1, 0x8040),
    ("Darwin", "arm64"): (2, 1 << 24),
}
LIBM = ctypes.CDLL(ctypes.util.find_library("m"))

# In the order of te_encoding; every float8 comes next.
ENCODINGS = [
    *("float32", "float64", "float16", "bfloat16"),
    *INTEGER_DTYPES,
    *("bool", "complex64", "complex128"),
]


def flushes_subnormals(subnormal=5e-324):
    return subnormal * 3 == 0


@contextlib.contextmanager
def flushing_subnormals():
    """As `torch.set_flush_denormal(True)`, or a library built with -ffast-math, leaves a thread."""
    word, bits = FLUSH_BITS[platform.system(), platform.machine()]
    saved = (ctypes.c_uint32 * 16)()
    LIBM.fegetenv(saved)
    changed = type(saved)(*saved)
    changed[word] |= bits
    LIBM.fesetenv(changed)
    try:
        yield changed
        assert flushes_subnormals(), "the thread's mode was not set, or not put back"
    finally:
        LIBM.fesetenv(saved)


def summarize_here(values, flush_subnormals=False):
    with flushing_subnormals() if flush_subnormals else contextlib.nullcontext():
        return scan.summarize(values, histogram=True)


class Driver:
    REPLY = struct.Struct("4q i 8d")

    def __init__(self, command):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(shlex.split(command), stdin=pipe, stdout=pipe)
        self.instruction_set = self.process.stdout.readline().decode().strip()

    def summarize(self, values, flush_subnormals=False):
        if values.dtype.name in FLOAT8_DTYPES:
            codes = np.arange(256, dtype="u1").view(values.dtype)
            encoding, table = len(ENCODINGS), as_float64(codes)
        else:
            encoding, table = ENCODINGS.index(values.dtype.name), np.zeros(256)
        header = struct.pack("4q", encoding, values.itemsize, values.size, flush_subnormals)
        self.process.stdin.write(header + table.tobytes() + values.tobytes())
        self.process.stdin.flush()
        reply = self.REPLY.unpack(self.process.stdout.read(self.REPLY.size))
        counts, statistics = reply[:4], reply[5:] if reply[4] else [None] * 8
        names = ("numel", *scan.COUNTS, *scan.STATISTICS)
        bins = [int(word) for word in self.process.stdout.readline().split()]
        summary = dict(zip(names, (values.size, *counts, *statistics), strict=True))
        return summary | {"histogram": dict(zip(bins[::2], bins[1::2], strict=True))}
