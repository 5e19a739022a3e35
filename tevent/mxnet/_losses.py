"""Shows `tevent.watch` the calls of Gluon's losses, and what a backward pass starts from."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from mxnet import autograd, ndarray
from mxnet.base import _LIB, NDArrayHandle, check_call
from mxnet.gluon.loss import Loss
from mxnet.ndarray import NDArray

from tevent.adapter import FoundLosses, Patch, Plan, Request, Session, callers
from tevent.mxnet._names import Models
from tevent.mxnet._replicas import loss_scale_of
from tevent.mxnet._shortcuts import before_loss, is_sum_of, node_of
from tevent.mxnet._sink import sink_of, this_thread
from tevent.mxnet._taps import QuickPatch


class _Scope(threading.local):
    is_in_loss = False


_scope = _Scope()


def _compute(
    listeners: Sequence[Losses], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Of losses that call each other, the outermost counts."""
    if _scope.is_in_loss or this_thread.runs_operators:
        return function(*args, **kwargs)
    _scope.is_in_loss = True
    try:
        result = function(*args, **kwargs)
    finally:
        _scope.is_in_loss = False
    for listener in listeners:
        listener.loss_returned(args[0] if args and isinstance(args[0], Loss) else None, result)
    return result


_PATCHES = (
    QuickPatch(Loss, "__call__", _compute, functools.partial(before_loss, _scope)),
    Patch(ndarray, "softmax_cross_entropy", _compute),
)


def _identity(array: NDArray) -> bytes | None:
    return node_of(array.handle.value) if autograd.is_recording() else None


class Losses(FoundLosses):
    def __init__(self, session: Session, models: Models) -> None:
        super().__init__(session, _identity)
        self._models, self._sink = models, sink_of(session)
        self.loss_returned = session.guarded(self._loss_returned)
        self._names: WeakKeyDictionary[Loss, str] = WeakKeyDictionary()
        self._spares: dict[str, deque[Any]] = {}
        self._used_once: dict[str, tuple[type, int]] = {}
        """By name, the class and the step of each loss that has not been called again."""
        self._origins: dict[str, tuple[object, int]] = {}
        """By name, the class with the line of its first call, and that call's step."""
        for patch in _PATCHES:
            patch.add(self)

    def _loss_returned(self, block: Loss | None, result: Any) -> None:
        if block is None:
            self.computed("softmax_cross_entropy_loss", result, autograd.is_recording())
        elif block not in self._models.names:
            if name := self._names.get(block):
                self._used_once.pop(name, None)
            self.computed(name or self._name(block), result, autograd.is_recording())

    def _name(self, block: Loss) -> str:
        """A script may build its loss anew for each batch or epoch, and Gluon numbers each."""
        kind, step = type(block), self._clock.step
        frame = next(f for f in callers() if f.f_globals.get("__name__", "")[:7] != "tevent.")
        origin, seen = (kind, frame.f_code, frame.f_lineno), self.seen()
        free = [n for n, (its, then) in self._origins.items() if its == origin and then < step]
        free += [n for n, (its, then) in self._used_once.items() if its is kind and then < step]
        name = self._names[block] = next((n for n in free if n not in seen), block.name or "loss0")
        self._used_once[name], self._origins[name] = (kind, step), (origin, step)
        self._session.planner.layers[name] = None, kind.__name__
        return name

    def replanned(self) -> None:
        self._spares.clear()

    def known(self, plan: Plan) -> dict[int, tuple[Loss, str, Request, deque[Any]]]:
        """For `Shortcuts`: the blocks that have been recorded, and that the script keeps using."""
        prefixes = {b: f"{n}_output" for b, n in self._names.items() if n not in self._used_once}
        return {
            id(block): (block, prefix, request, self._spares.setdefault(prefix, deque(maxlen=32)))
            for block, prefix in prefixes.items()
            if prefix in self._prefixes and (request := plan.request(f"{prefix}_0", "output"))
        }

    def backward_begins(self, heads: Any, head_gradients: Any) -> None:
        """Takes arrays of handles. A head that is given a gradient is no loss."""
        if self._sink.is_lazy:  # if the engine has read the loss by now, a NaN widens the step
            self._sink.catch_up(waits=False)
        are_given = isinstance(head_gradients, ctypes.Array) and any(head_gradients)
        others = [] if are_given else [head for head in heads if not is_sum_of(head, self.marks)]
        self.differentiated([(node_of(head), head) for head in others], self._unscaled)

    def _unscaled(self, head: int) -> NDArray:
        handle = NDArrayHandle()
        check_call(_LIB.MXNDArrayDetach(NDArrayHandle(head), ctypes.byref(handle)))
        loss, scales = NDArray(handle), map(loss_scale_of, self._models.parameters)
        if (scale := next((each for each in scales if each != 1), 1)) == 1:
            return loss
        with autograd.pause():
            return loss.astype("float32") / scale

    def detach(self) -> None:
        for patch in _PATCHES:
            patch.discard(self)
