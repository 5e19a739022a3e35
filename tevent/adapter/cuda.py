"""The fused CUDA kernel, for an adapter that launches it. Importing this needs the `cuda` extra."""

from tevent._devices.driver import LEGACY_STREAM
from tevent._devices.fused import FusedDevice, Launcher, Memory

__all__ = ["LEGACY_STREAM", "FusedDevice", "Launcher", "Memory"]
