"""Finds the path for an NDArray on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import mxnet
import numpy as np
from mxnet import autograd
from mxnet.ndarray import NDArray

from tevent.adapter import Request
from tevent.adapter.gpu import (
    Device,
    DeviceTensor,
    Kernel,
    Parts,
    Reducer,
    Transfer,
    dense_view,
    locate,
    paths,
)
from tevent.mxnet._device_portable import MXNetPortable, flattened

_STATISTICS = Request("", "custom")


def described(device: Device, array: NDArray) -> DeviceTensor:
    return DeviceTensor(device, np.dtype(array.dtype).name, array.shape, int(array.size), array)


class _Fused(Reducer):
    """MXNet's engine has no current stream to launch on. So it makes a copy, in its own order, and
    the kernel is launched on that by the thread that waits."""

    def __init__(self, kernel: Kernel, portable: MXNetPortable) -> None:
        self._kernel, self.pin, self.reader = kernel, portable.pin, portable.reader

    def reduces(self, dtype: str) -> bool:
        return True

    def may_fetch(self, beside_training: bool) -> bool:
        return True

    def reduce(self, tensors: Sequence[DeviceTensor]) -> list[NDArray]:
        with autograd.pause():
            return [flattened(tensor).copy() for tensor in tensors]

    def fetch(self, works: Sequence[list[NDArray]]) -> Transfer:
        def transfer() -> list[list[Parts]]:
            capsules = [copy.to_dlpack_for_read() for work in works for copy in work]  # these wait
            views, kernel = [dense_view(*locate(each)[:3]) for each in capsules], self._kernel
            launches = kernel.launch([_STATISTICS] * len(views), views, kernel.gpu.stream)
            results = iter([parts for launch in launches for parts in launch.parts()])
            return [[next(results) for _ in work] for work in works]

        return transfer


@functools.cache
def choice_for(device_type: str, index: int) -> paths.Choice:
    portable = MXNetPortable(mxnet.Context(device_type, index))
    return paths.choose(index, lambda kernel: _Fused(kernel, portable), portable)
