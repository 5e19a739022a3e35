"""Chooses between the fused kernel and the portable path, at a device's first use."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import NamedTuple

from tevent._devices.device import Device
from tevent._devices.launches import Kernel
from tevent._warnings import warn_safely
from tevent.config._spelling import did_you_mean
from tevent.exceptions import SMDebugValueError

FUSED, PORTABLE, HOST = "fused", "portable", "host"


class Choice(NamedTuple):
    device: Device | None
    """None if tensors are copied to the host."""
    path: str
    check: str
    """"passed", "failed: ..." or "not run: ..."."""


def wanted_path() -> str:
    wanted = os.environ.get("TEVENT_DEVICE_PATH", "").strip().lower() or FUSED
    if wanted not in (FUSED, PORTABLE):
        raise SMDebugValueError(
            f"TEVENT_DEVICE_PATH={wanted!r} is not a path{did_you_mean(wanted, (FUSED, PORTABLE))}"
        )
    return wanted


def has_cuda_extra() -> bool:
    try:
        return importlib.util.find_spec("cuda.bindings") is not None
    except ImportError:  # there is no `cuda`, or it is a module of the script's own
        return False


@functools.cache
def kernel_on(index: int) -> Kernel:
    """Raises unless it passes its check on that GPU."""
    from tevent._devices import compiler, driver, kernel

    gpu = driver.Gpu(index)
    compiler.require_driver(driver.cuda_version())
    loaded = kernel.loaded(gpu, gpu.load(compiler.image_for(gpu.architecture), kernel.NAME))
    kernel.check(loaded)
    return loaded


def choose(index: int, fused: Callable[[Kernel], Device], fallback: Device | None) -> Choice:
    """Takes the fused kernel if it can be used on the GPU `index`, and else `fallback`."""
    path = PORTABLE if fallback else HOST
    if wanted_path() == PORTABLE:
        return Choice(fallback, path, "not run: TEVENT_DEVICE_PATH is portable")
    if not has_cuda_extra():
        return Choice(fallback, path, "not run: the 'cuda' extra is not installed")
    try:
        return Choice(fused(kernel_on(index)), FUSED, "passed")
    except Exception as error:
        instead = "uses the slower portable path" if fallback else "copies tensors to the host"
        warn_safely(
            f"the fused kernel cannot be used on cuda:{index}, so tevent {instead}: {error}"
        )
        return Choice(fallback, path, f"failed: {error}")
