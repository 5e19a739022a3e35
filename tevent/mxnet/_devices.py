"""Finds the path for an NDArray on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import mxnet
import numpy as np
from mxnet import autograd, nd
from mxnet.ndarray import NDArray

from tevent.adapter.gpu import Device, DeviceTensor, Parts, Transfer, kernel, locate, paths
from tevent.mxnet._device_portable import MXNetPortable, flattened

if TYPE_CHECKING:
    from tevent.adapter.cuda import Launcher


def described(device: Device, array: NDArray) -> DeviceTensor:
    return DeviceTensor(device, np.dtype(array.dtype).name, array.shape, int(array.size), array)


class _Fused:
    """MXNet's engine has no current stream to launch on. So it makes a copy, in its own order, and
    the kernel is launched on that by the thread that waits."""

    def __init__(self, launcher: Launcher, portable: MXNetPortable) -> None:
        self._launcher = launcher
        self.may_fetch, self.pin, self.reader = portable.may_fetch, portable.pin, portable.reader

    def reduces(self, dtype: str) -> bool:
        return dtype in kernel.DTYPES

    def reduce(self, tensors: Sequence[DeviceTensor]) -> list[NDArray]:
        with autograd.pause():
            return [flattened(tensor).copy() for tensor in tensors]

    def fetch(self, works: Sequence[list[NDArray]]) -> Transfer:
        def transfer() -> list[list[Parts]]:
            capsules = [copy.to_dlpack_for_read() for work in works for copy in work]  # these wait
            operands = [
                kernel.Operand(address, shape[0], dtype)
                for address, dtype, shape, _ in map(locate, capsules)
            ]
            spans = self._launcher.launch(operands, self._launcher.own_stream, capsules)
            results = iter(self._launcher.fetch([spans])()[0])
            return [[next(results).copy() for _ in work] for work in works]

        return transfer


def _checked_fused(portable: MXNetPortable) -> Device:
    fused = _Fused(paths.launcher_of(portable.context.device_id), portable)
    samples = [nd.array(values, portable.context, values.dtype) for values in paths.samples()]
    paths.require_same_results(fused, portable, described, samples)
    return fused


@functools.cache
def choice_for(device_type: str, index: int) -> paths.Choice:
    portable = MXNetPortable(mxnet.Context(device_type, index))
    return paths.choose(
        str(portable.context), functools.partial(_checked_fused, portable), portable
    )
