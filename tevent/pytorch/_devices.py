"""Finds the path for a PyTorch tensor on an accelerator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from tevent.adapter.gpu import Device, DeviceTensor, itemsize_of, paths
from tevent.pytorch._device_portable import TorchPortable, in_memory_order

if TYPE_CHECKING:
    from tevent.adapter.cuda import Memory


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


def _locate(device: torch.device, tensors: Sequence[DeviceTensor], in_order: bool) -> list[Memory]:
    from tevent.adapter.cuda import LEGACY_STREAM, Memory

    # The bindings can be told to take 0 for the per-thread stream, which PyTorch never means.
    stream = torch.cuda.current_stream(device).cuda_stream or LEGACY_STREAM
    dense = (
        t.handle.detach().contiguous() if in_order else in_memory_order(t.handle) for t in tensors
    )
    return [Memory(tensor.data_ptr(), stream, tensor) for tensor in dense]


def _checked_fused(device: torch.device, portable: Device) -> Device:
    from tevent.adapter.cuda import FusedDevice

    launcher = paths.launcher_of(device.index or 0)
    fused = FusedDevice(launcher, functools.partial(_locate, device), stream_ordered=True)
    samples = [torch.from_numpy(values).to(device, non_blocking=True) for values in paths.samples()]
    samples += [samples[0][1:], samples[1].bfloat16()]
    paths.require_same_results(fused, portable, described, samples)
    return fused


@functools.cache
def choice_for(device: torch.device) -> paths.Choice:
    if not _has_events(device):
        return paths.Choice(None, paths.HOST, "not run: this is not an NVIDIA device")
    portable = TorchPortable(device)
    if not _is_nvidia(device):
        return paths.Choice(portable, paths.PORTABLE, "not run: this is not an NVIDIA device")
    return paths.choose(str(device), functools.partial(_checked_fused, device, portable), portable)
