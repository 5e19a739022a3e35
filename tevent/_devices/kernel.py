"""The fused kernel's source, what it needs on a device, and the check that it works there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tevent._core.recorder import Request
from tevent._core.scan import summarize, widen
from tevent._core.view import FLOAT8_FORMATS, View
from tevent._devices.launches import BLOCK_BYTES, SHEET_BYTES, Kernel, dense_view, serves
from tevent.exceptions import SMDebugRuntimeError

if TYPE_CHECKING:
    from tevent._devices.driver import Gpu

NAME = b"summarize"
FLOATS = ("float32", "float64", "float16", "bfloat16")
BYTES = ("int8", "uint8", "bool", *(f"float8_{name}" for name in FLOAT8_FORMATS))
DTYPES = (*FLOATS, *BYTES, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (16, 32, 64)))
STATISTICS, HISTOGRAM = Request("", "custom"), Request("", "custom", histogram=True)
TOLERANCE = 2e-6
"""How far two kernels may differ. Each is within half of this of the true value."""
_MOMENTS = ("mean", "std", "abs_mean", "l2")
_FIRST_SHEETS = 4  # taken early, since pinning memory may wait for the device
_SAMPLE_BYTES = 2 << 20

Summary = dict[str, Any]


def source() -> bytes:
    folder = resources.files("tevent._core") / "cuda"
    text = (folder / "summary.cu").read_bytes()
    return text.replace(b'#include "launch.h"', (folder / "launch.h").read_bytes())


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def loaded(gpu: Gpu, function: int) -> Kernel:
    """Sets the kernel up on a GPU."""
    codes = np.arange(256, dtype=np.uint8)
    tables = np.stack([widen(codes.view(_dtype(name))) for name in BYTES])
    address = gpu.allocate(tables.nbytes)
    gpu.upload(address, tables.view(np.uint8), gpu.stream)
    addresses = {name: address + row * tables[0].nbytes for row, name in enumerate(BYTES)}
    list(map(gpu.pin, [SHEET_BYTES] * _FIRST_SHEETS))
    return Kernel(gpu, function, addresses)


def _samples() -> Iterator[NDArray[Any]]:
    """They take the kernel through several blocks, its careful path, a head and a tail."""
    rng = np.random.default_rng(0)
    normal = rng.standard_normal(BLOCK_BYTES // 2 + 5)
    spoilt = normal[:9001].copy()
    spoilt[[7, 700, 1500, 3000]] = np.nan, np.inf, -np.inf, 0
    yield (1000 + normal).astype(np.float32)
    yield spoilt * 1e300
    for name in DTYPES:
        dtype = _dtype(name)
        yield spoilt.astype(dtype) if name in FLOATS else np.frombuffer(rng.bytes(9000), dtype)


@np.errstate(invalid="ignore")
def check(kernel: Kernel) -> None:
    """Raises unless it gives the CPU kernel's results, for each dtype and operation. The samples
    stay in pinned memory, which the device can read."""
    memory, stream, end = kernel.gpu.pin(_SAMPLE_BYTES), kernel.gpu.stream, 0

    def placed(values: NDArray[Any]) -> View:
        nonlocal end
        start = end + -end % 16 + 8
        end = start + values.nbytes
        memory[start:end] = values.view(np.uint8)
        return dense_view(memory.ctypes.data + start, values.dtype.name, values.shape)

    launches, copying, expected = [], [], []  # a launch must live until the device is done
    for values in _samples():
        name, view = values.dtype.name, placed(values)
        histogram = serves(HISTOGRAM, name, (1 << 20,))
        requests = [STATISTICS, HISTOGRAM][: 1 + histogram]
        launches += kernel.launch(requests, [view] * len(requests), stream)
        expected += [summarize(values, request.histogram) for request in requests]
        if name in FLOATS:
            earlier, copy = np.ascontiguousarray(values[::-1]), placed(np.zeros_like(values))
            copying += kernel.launch(None, [placed(earlier)], stream, [copy])
            launches += kernel.launch([STATISTICS], [view], stream, [copy])
            expected.append(summarize(values - earlier))
        if name == "float32":
            placed(np.array([3], np.float32))
            launches += kernel.launch(
                [STATISTICS], [view], stream, None, memory[end - 4 :].ctypes.data
            )
            expected.append(summarize(values * np.float32(1 / 3)))
    require_agreement([each for launch in launches for each in launch.summaries()], expected)


def require_agreement(found: Sequence[Summary], expected: Sequence[Summary]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        for name, value in ours.items():
            truth, scale = theirs[name], theirs["abs_mean" if name == "mean" else name]
            if name in _MOMENTS and value is not None and truth is not None and scale is not None:
                agrees = math.isclose(value, truth, rel_tol=0, abs_tol=TOLERANCE * scale)
            else:
                agrees = value == truth
            if not agrees:
                raise SMDebugRuntimeError(f"on a test tensor, its {name} is {value}, not {truth}")
