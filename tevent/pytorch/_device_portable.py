"""The portable path in PyTorch's own operations. None of them waits for the device."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tevent.adapter.gpu import SCALES, Bytes, DeviceTensor, PortableDevice, Reader, Wait

_WIDER_THAN_FLOAT32 = ("float64", "int32", "uint32", "int64", "uint64")
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def is_capturing() -> bool:
    """Whether this thread's work is going into a CUDA graph, and so is not being run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous. A transposed or channels-last tensor is not copied."""
    if tensor.is_contiguous():
        return tensor
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(axes).contiguous()


def _has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type in ("cuda", "cpu")


def _capture_mode_exchange(device: torch.device) -> Callable[[Any], object]:
    """The driver's own function, which PyTorch does not offer."""
    if device.type == "cuda" and torch.version.hip is None:
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    return lambda mode: None


class TorchPortable(PortableDevice):
    def __init__(self, device: torch.device, precision: str | None = None) -> None:
        self._device, self._runtime = device, torch.get_device_module(device)
        self._precision = precision or ("float64" if _has_float64(device) else "float32")
        self._exchange_capture_mode = _capture_mode_exchange(device)
        self._pins = device.type in ("cuda", "xpu")
        self._stream = self._runtime.Stream(device) if hasattr(self._runtime, "Stream") else None

    def reduces(self, dtype: str) -> bool:
        too_wide = self._precision == "float32" and dtype in _WIDER_THAN_FLOAT32
        return not (too_wide or dtype.startswith("complex"))

    def may_fetch(self, beside_training: bool) -> bool:
        """MPS has one queue, which two threads must not fill at once."""
        return not (is_capturing() or (beside_training and self._stream is None))

    def _flat(self, tensor: DeviceTensor) -> torch.Tensor:
        return in_memory_order(tensor.handle.detach()).view(-1)

    def _sums(self, pieces: list[torch.Tensor]) -> torch.Tensor:
        inf, working = math.inf, getattr(torch, self._precision)
        x = (pieces[0][None] if len(pieces) == 1 else torch.stack(pieces)).to(working)
        counts = [mask.sum(1).to(working) for mask in (x != x, x == inf, x == -inf, x == 0)]
        high = x.nan_to_num(-inf, -inf, -inf).amax(1)
        filled = x.nan_to_num(inf, inf, inf)
        low, nearest, nonfinite = filled.amin(1), filled.abs_().amin(1), filled == inf

        first, later = SCALES[self._precision]
        scale, largest = torch.full_like(low, first), torch.maximum(high, -low)
        for bound, factor in later.items():
            scale.masked_fill_(largest >= bound, factor)
        scaled = torch.mul(x, scale[:, None], out=filled).masked_fill_(nonfinite, 0)
        sum_abs = scaled.abs().sum(1)
        mean = scaled.sum(1) / (x.shape[1] - counts[0] - counts[1] - counts[2])
        centre = mean.clamp(low * scale, high * scale)  # so that equal values have no deviation
        distances = scaled.sub_(centre[:, None]).masked_fill_(nonfinite, 0)
        if working is torch.float64:
            distance = distances.sum(1)
        else:  # added to an outlier one by one, the many opposite distances would all round alike
            distance = distances.clamp(min=0).sum(1) + distances.clamp(max=0).sum(1)
        moments = centre, distance, distances.square_().sum(1), sum_abs
        return torch.stack([*counts, low, high, nearest, scale, *moments], 1)

    def _mark(self) -> Any:
        # A thread that waits for a blocking event sleeps instead of spinning.
        options = {"blocking": True, "enable_timing": True} if self._device.type == "cuda" else {}
        event = self._runtime.Event(**options)
        if self._stream is None:
            event.record()
        else:
            event.record(self._runtime.current_stream(self._device))
        return event

    def seconds_of(self, work: Any) -> float:
        if self._device.type != "cuda":
            return 0.0
        with self._selected():
            return float(work.began.elapsed_time(work.mark)) / 1e3

    @contextlib.contextmanager
    def _selected(self) -> Iterator[None]:
        """A new thread starts on device 0, where a wait or a change of stream would make each rank
        open a context of its own. It is relaxed, or its wait would void a graph that the script is
        capturing meanwhile."""
        select, mode = getattr(self._runtime, "device", None), ctypes.c_int(_RELAXED)
        self._exchange_capture_mode(ctypes.byref(mode))
        try:
            with select(self._device) if select else contextlib.nullcontext():
                yield
        finally:
            self._exchange_capture_mode(ctypes.byref(mode))

    def _wait(self, event: Any) -> None:
        with self._selected():
            while self._device.type == "mps" and not event.query():  # its wait holds the GIL
                time.sleep(0.001)
            event.synchronize()

    def _transfer(self, sums: list[torch.Tensor], marks: list[Any]) -> Callable[[], NDArray[Any]]:
        with self._selected(), contextlib.ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(self._runtime.stream(self._stream))
                for mark in marks:
                    mark.wait(self._stream)
            joined = torch.cat(sums)
            host = torch.empty_like(joined, device="cpu", pin_memory=self._pins)
            values = host.numpy()
            host.copy_(joined, non_blocking=True)
            copied = self._mark()

        def wait() -> NDArray[Any]:
            self._wait(copied)
            return values

        return wait

    def pin(self, size: int) -> Bytes:
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pins)
        return np.asarray(memory.numpy())

    def reader(self, tensor: DeviceTensor) -> Reader:
        # One element counts as contiguous whatever its stride, which a view as bytes refuses.
        flat = tensor.handle.detach().contiguous().as_strided((tensor.numel,), (1,))

        def read(first: int, target: Bytes) -> Wait:
            source = flat[first : first + target.size // flat.itemsize].view(torch.uint8)
            torch.from_numpy(target).copy_(source, non_blocking=True)
            return functools.partial(self._wait, self._mark())

        return read
