"""Makes it an error for training to wait for the device."""

import contextlib
import os

import torch
from torch.overrides import TorchFunctionMode

STAND_IN = bool(os.environ.get("TEVENT_TEST_STAND_IN"))


class _RefuseToWait(TorchFunctionMode):
    """What would wait for a device, if the tensors were on one."""

    WAITS = ("item", "tolist", "cpu", "nonzero", "equal", "__bool__", "__float__", "__int__")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in self.WAITS:
            raise RuntimeError(f"called a synchronizing operation, {function.__name__}")
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_synchronisation():
    if STAND_IN:
        from tests.devices.stand_in import installed

        installed().waiters.clear()
        with _RefuseToWait():
            yield
        assert "MainThread" not in installed().waiters
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
