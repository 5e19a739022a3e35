"""JAX's arrays on an accelerator that no kernel of ours reaches. JAX copies them to the host, and
the collector's thread waits for that in place of training."""

from __future__ import annotations

from typing import Any

import numpy as np

from tevent._devices.device import (
    MOST_ELEMENTS_COPIED_FREELY,
    Bytes,
    DeviceTensor,
    Reader,
    Wait,
)


class _Awaited:
    def pin(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def reader(self, tensor: DeviceTensor) -> Reader:
        copy = tensor.handle.copy()  # the script may donate or delete the array itself
        copy.copy_to_host_async()

        def read(first: int, target: Bytes) -> Wait:
            def wait() -> None:
                elements = np.ascontiguousarray(copy).reshape(-1)[first:]
                target[:] = elements.view(np.uint8)[: target.size]

            return wait

        return read


_DEVICE = _Awaited()


def awaited_tensor(value: Any) -> DeviceTensor | None:
    """Wraps a small JAX array on an accelerator. None for any other value, and for an array whose
    copy would take much device memory."""
    if (
        hasattr(value, "copy_to_host_async")
        and value.size <= MOST_ELEMENTS_COPIED_FREELY
        and any(device.platform != "cpu" for device in value.devices())
        and (value.is_fully_addressable or value.is_fully_replicated)
    ):
        return DeviceTensor(_DEVICE, value.dtype.name, value.shape, value.size, value)
    return None
