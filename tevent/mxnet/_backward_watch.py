"""Reports the gradients that a backward pass wrote, before the script can change them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from mxnet.base import _LIB
from mxnet.gluon import Parameter

from tevent.mxnet._taps import Tap


class BackwardWatch:
    """Lasts for one step. After each backward pass, `report` gets each parameter that the pass
    wrote, last first, with all of its replicas that have been written so far.

    MXNet has no backward hook, so this taps the C function behind every way of starting a pass.
    """

    def __init__(
        self, parameters: Sequence[Parameter], report: Callable[[Parameter, list[int]], None]
    ) -> None:
        self._parameters, self._report = parameters, report
        self._written: dict[Parameter, set[int]] = {}
        self.saw_backward = False
        self._tap = Tap(_LIB, "MXAutogradBackwardEx", self._backward)

    def stop(self) -> None:
        self._tap.remove()

    def _backward(self, backward: Callable[..., int], *args: Any) -> int:
        # A custom operator runs on a thread of MXNet's, at a time unrelated to the script's.
        if isinstance(threading.current_thread(), threading._DummyThread):
            return backward(*args)
        replicas = [
            (parameter, index, array)
            for parameter in reversed(self._parameters)
            if parameter._grad is not None
            for index, array in enumerate(parameter._data)
        ]
        # A pass flags what it writes. The Trainer relies on the flags that earlier passes left.
        flagged = [array for _, _, array in replicas if array._fresh_grad]
        written: dict[Parameter, list[int]] = {}
        try:
            for array in flagged:
                array._fresh_grad = False
            status = backward(*args)
            if status != 0:
                return status
            for parameter, index, array in replicas:
                if array._fresh_grad:
                    written.setdefault(parameter, []).append(index)
        finally:
            for array in flagged:
                array._fresh_grad = True

        self.saw_backward = True
        for parameter, indices in written.items():
            so_far = self._written.setdefault(parameter, set())
            so_far.update(indices)
            self._report(parameter, sorted(so_far))
        return status
