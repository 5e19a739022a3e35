"""The fused kernel's rate against that of the GPU's memory, and by the size of its blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_model import Gpt
from benchmarks.harness import in_turn, seconds
from benchmarks.results import Report, verify
from tevent._core.recorder import Request
from tevent._devices.fused import LEGACY_STREAM
from tevent._devices.kernel import HISTOGRAM, STATISTICS
from tevent._devices.launches import BLOCK_BYTES, Kernel, Launch, dense_view


def finished(device: torch.device, work: Callable[[], object], repeats: int) -> float:
    """The seconds for one of several calls in a row, until the device has done them."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    return seconds(lambda: ([work() for _ in range(repeats)], synchronize())) / repeats


def _views(tensors: list[torch.Tensor]) -> list[Any]:
    return [dense_view(t.data_ptr(), str(t.dtype)[6:], tuple(t.shape)) for t in tensors]


def _launching(
    kernel: Kernel, tensors: list[torch.Tensor], request: Request = STATISTICS, minus: Any = None
) -> Callable[[], list[Launch]]:
    others = minus and _views(minus)
    requests = [request] * len(tensors)
    return functools.partial(kernel.launch, requests, _views(tensors), LEGACY_STREAM, others)


def measure_rates(report: Report, device: torch.device, kernel: Kernel, smoke: bool) -> None:
    size, repeats, rounds = (1 << 16, 1, 1) if smoke else (256 << 20, 100, 9)
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn
    tensors = {d: torch.randn(size // d.itemsize, device=device).to(d) for d in dtypes}
    work: dict[str, Callable[[], object]] = {}
    for dtype, tensor in tensors.items():
        launch = work[f"tevent, {str(dtype)[6:]}"] = _launching(kernel, [tensor])
        (summary,), wide = launch()[0].summaries(), tensor.double()
        std = wide.std(correction=0).item()
        verify(abs(summary["std"] / std - 1) < 1e-6, f"the {dtype} std is right")
        verify(summary["max"] == wide.max().item(), f"the {dtype} maximum is right")
    for dtype in dtypes[:2]:
        name = f"tevent, {str(dtype)[6:]}, with a histogram"
        work[name] = _launching(kernel, [tensors[dtype]], HISTOGRAM)

    # The limit is the fastest of three ways to move that many bytes. A copy moves each twice.
    single = tensors[torch.float32]
    halves = single.chunk(2)
    spare = torch.empty_like(halves[0])
    work["tevent, one half less the other"] = _launching(kernel, [halves[0]], minus=[halves[1]])
    reads = {"sum": single.sum, "amax": single.amax, "copy": lambda: spare.copy_(halves[1])}
    timed = {n: functools.partial(finished, device, w, repeats) for n, w in (work | reads).items()}
    times = in_turn(timed, rounds)
    rows = {"reading it once": min((times[name] for name in reads), key=np.median)}
    rows |= {name: times[name] for name in work}
    rate = report.figure(
        f"All statistics of {size / (1 << 20):g} MiB",
        "GB/s",
        {name: size / 1e9 / np.array(values) for name, values in rows.items()},
    )
    share = rate["tevent, float32"] / rate["reading it once"]
    report.target("share of the read rate", share, at_least=0.8)


def measure_blocks(report: Report, device: torch.device, kernel: Kernel, smoke: bool) -> None:
    """Each launch has other tensors than the last, so that few are still in the cache."""
    with device:
        model = Gpt(2, 16, 2, 8, 50) if smoke else Gpt()
        shape = 8, model.context, model.norm.weight.numel()
        narrow = [torch.randn(shape).bfloat16() for _ in range(8)]
        wide = [each.repeat(1, 1, 4) for each in narrow]
    cases = {
        "GPT-2's parameters": [_launching(kernel, list(model.parameters()))],
        "A block's output, in bfloat16": [_launching(kernel, [each]) for each in narrow],
        "Four times that": [_launching(kernel, [each]) for each in wide],
    }

    def timed(block_bytes: int, launches: list[Callable[[], list[Launch]]]) -> float:
        kernel.block_bytes = block_bytes
        try:
            taken = finished(device, lambda: [each() for each in launches], 1 if smoke else 30)
        finally:
            kernel.block_bytes = BLOCK_BYTES
        return 1e6 * taken / len(launches)

    sizes = {f"blocks of {kib} KiB": kib << 10 for kib in (32, 64, 128, 256, 512)}
    for title, launches in cases.items():
        work = {name: functools.partial(timed, size, launches) for name, size in sizes.items()}
        report.figure(title, "µs", in_turn(work, 1 if smoke else 7))
