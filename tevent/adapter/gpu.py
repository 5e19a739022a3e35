"""What an adapter needs to have tensors reduced on their own device. See docs/gpu.md."""

from tevent._core.sparse import Sparse
from tevent._core.view import itemsize_of, locate
from tevent._devices import paths
from tevent._devices.device import (
    Bytes,
    Device,
    DeviceTensor,
    GraphCapture,
    Parts,
    Reader,
    Reducer,
    Transfer,
    Wait,
)
from tevent._devices.fused import LEGACY_STREAM, FusedDevice, Memory
from tevent._devices.launches import Kernel, dense_view, place_of_copy
from tevent._devices.portable import SCALES, PortableDevice

__all__ = [
    "LEGACY_STREAM",
    "SCALES",
    "Bytes",
    "Device",
    "DeviceTensor",
    "FusedDevice",
    "GraphCapture",
    "Kernel",
    "Memory",
    "Parts",
    "PortableDevice",
    "Reader",
    "Reducer",
    "Sparse",
    "Transfer",
    "Wait",
    "dense_view",
    "itemsize_of",
    "locate",
    "paths",
    "place_of_copy",
]
