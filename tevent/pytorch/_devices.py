"""Finds the path for a PyTorch tensor on an accelerator."""

from __future__ import annotations

import functools

import torch

from tevent.adapter.gpu import (
    LEGACY_STREAM,
    Device,
    DeviceTensor,
    FusedDevice,
    Memory,
    itemsize_of,
    paths,
)
from tevent.pytorch._device_portable import TorchPortable, in_memory_order


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def _has_events(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "Event")


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    itemsize_of(name)  # refuses one that the core does not know
    return name


def described(device: Device, tensor: torch.Tensor) -> DeviceTensor:
    return DeviceTensor(device, _name_of(tensor.dtype), tuple(tensor.shape), tensor.numel(), tensor)


def free_bytes(device: torch.device) -> int:
    """How much more PyTorch could allocate on a CUDA device."""
    (free, total), cuda = torch.cuda.mem_get_info(device), torch.cuda
    share = getattr(cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return int(min(free + cuda.memory_reserved(device), share * total)) - cuda.memory_allocated(
        device
    )


def _locate(described: DeviceTensor, in_order: bool) -> Memory:
    tensor = described.handle
    dense = tensor.detach().contiguous() if in_order else in_memory_order(tensor)
    # The driver can be told to take 0 for the per-thread stream, which PyTorch never means.
    stream = torch.cuda.current_stream(tensor.device).cuda_stream or LEGACY_STREAM
    return Memory(dense.data_ptr(), stream, dense)


@functools.cache
def choice_for(device: torch.device) -> paths.Choice:
    if not _has_events(device):
        return paths.Choice(None, paths.HOST, "not run: this is not an NVIDIA device")
    portable = TorchPortable(device)
    if not _is_nvidia(device):
        return paths.Choice(portable, paths.PORTABLE, "not run: this is not an NVIDIA device")
    return paths.choose(device.index or 0, lambda k: FusedDevice(k, _locate, True), portable)
