"""Chooses between the fused kernel and the portable path, at a device's first use."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevent._core.scan import summarize_parts
from tevent._devices.device import Device, DeviceTensor
from tevent._devices.kernel import BLOCK_BYTES
from tevent._warnings import warn_safely
from tevent.config._spelling import did_you_mean
from tevent.exceptions import SMDebugRuntimeError, SMDebugValueError

if TYPE_CHECKING:
    from tevent._devices.fused import Launcher

FUSED, PORTABLE, HOST = "fused", "portable", "host"
TOLERANCE = 2e-6
"""How far two paths may differ. Each is within half of this of the true value."""
_MOMENTS = ("mean", "std", "abs_mean", "l2")

Summary = dict[str, float | None]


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
def launcher_of(index: int) -> Launcher:
    from tevent._devices.driver import Gpu
    from tevent._devices.fused import Launcher

    return Launcher(Gpu(index))


def choose(label: str, checked_fused: Callable[[], Device], fallback: Device | None) -> Choice:
    """Takes the fused kernel if it can be used, and else `fallback`.

    `checked_fused` returns the fused device, or raises if it does not work.
    """
    path = PORTABLE if fallback else HOST
    if wanted_path() == PORTABLE:
        return Choice(fallback, path, "not run: TEVENT_DEVICE_PATH is portable")
    if not has_cuda_extra():
        return Choice(fallback, path, "not run: the 'cuda' extra is not installed")
    try:
        return Choice(checked_fused(), FUSED, "passed")
    except Exception as error:
        instead = "uses the slower portable path" if fallback else "copies tensors to the host"
        warn_safely(f"the fused kernel cannot be used on {label}, so tevent {instead}: {error}")
        return Choice(fallback, path, f"failed: {error}")


def samples() -> list[NDArray[Any]]:
    """Small tensors that take the kernel through several blocks, its careful path and a tail."""
    normal = np.random.default_rng(0).standard_normal(BLOCK_BYTES // 2 + 5)
    spoilt = normal[:3001].copy()
    spoilt[[7, 700, 1500, 3000]] = np.nan, np.inf, -np.inf, 0
    return [
        (1000 + normal).astype(np.float32),
        spoilt.astype(np.float32),
        spoilt.astype(np.float16),
        spoilt * 1e300,
        (1e9 * normal[:777]).astype(np.int64),
    ]


def summaries(device: Device, tensors: Sequence[DeviceTensor]) -> list[Summary]:
    """The tensors' statistics as the device computes them. It waits for the device."""
    work = device.reduce(tensors)
    (results,) = device.fetch([work])()
    return [summarize_parts(p, tensor.numel) for p, tensor in zip(results, tensors, strict=True)]


def require_same_results(
    fused: Device,
    portable: Device,
    describe: Callable[[Device, Any], DeviceTensor],
    arrays: list[Any],
) -> None:
    """Raises unless both paths give the same statistics for a framework's `arrays`."""
    found, expected = (
        summaries(path, [describe(path, array) for array in arrays]) for path in (fused, portable)
    )
    require_agreement(found, expected)


def require_agreement(found: Sequence[Summary], expected: Sequence[Summary]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        for name, value in ours.items():
            truth, scale = theirs[name], theirs["abs_mean" if name == "mean" else name]
            if name in _MOMENTS and value is not None and truth is not None and scale is not None:
                agrees = math.isclose(value, truth, rel_tol=0, abs_tol=TOLERANCE * scale)
            else:
                agrees = value == truth
            if not agrees:
                raise SMDebugRuntimeError(f"on a test tensor, its {name} is {value}, not {truth}")
