"""What an adapter needs to have tensors reduced on their own device. See docs/gpu.md."""

from tevent._core.sparse import Sparse
from tevent._core.view import itemsize_of, locate
from tevent._devices import kernel, paths
from tevent._devices.device import (
    Bytes,
    Device,
    DeviceTensor,
    GraphCapture,
    Parts,
    Reader,
    Transfer,
    Wait,
)
from tevent._devices.portable import SCALES, PortableDevice

__all__ = [
    "SCALES",
    "Bytes",
    "Device",
    "DeviceTensor",
    "GraphCapture",
    "Parts",
    "PortableDevice",
    "Reader",
    "Sparse",
    "Transfer",
    "Wait",
    "itemsize_of",
    "kernel",
    "locate",
    "paths",
]
