"""Reports the calls of the registered blocks to the clock, and records their layers' tensors."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from mxnet.gluon import Block, HybridBlock
from mxnet.gluon.block import _BlockScope
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from tevent.adapter import Listener, Plan, Request, Session, leaves_of_type
from tevent.mxnet._arrays import in_plain_layout
from tevent.mxnet._hybridized import Entry, Twin, twin_of
from tevent.mxnet._names import Models, checked_block, descendants
from tevent.mxnet._taps import Tap

_Method = Callable[..., Any]


class _Calls(threading.local):
    inside_root = False


def _are_symbolic(args: tuple[Any, ...]) -> bool:
    return not (args and isinstance(args[0], NDArray)) and bool(leaves_of_type(args, Symbol))


class Blocks(Listener):
    def __init__(self, session: Session) -> None:
        self._session = session
        self.calls = _Calls()
        self._taps: dict[tuple[Block, str], Tap] = {}
        self._forget()

    def _forget(self) -> None:
        self.models = Models()
        self._prefixes: dict[Block, tuple[str, str]] = {}  # of the layers that a step may want
        self._losses: set[Block] = set()  # the layers whose outputs are examined at every step
        self._holding_losses: set[Block] = set()
        self._twins: dict[HybridBlock, Twin] = {}

    def changed(self) -> None:
        self.models.survey()
        self._session.replan()

    def layer_names(self, layer: Any) -> list[str]:
        name = self.models.names.get(checked_block(layer))
        return [] if name is None else [name]

    def step_began(self, plan: Plan) -> None:
        if self.models.have_changed():
            self.changed()

    def replanned(self) -> None:
        models, planner = self.models, self._session.planner
        self._prefixes = {
            block: (f"{name}_input", f"{name}_output")
            for block, name in models.names.items()
            if planner.may_want_layer(name)
        }
        self._losses = {b for b, n in models.names.items() if planner.gives_loss(f"{n}_output")}
        self._holding_losses = {
            b for b in models.names if not self._losses.isdisjoint(descendants(b))
        }
        wanted = self._prefixes.keys()
        for block in (*models.roots, *models.losses, *wanted):
            self._tap(block, "forward", self._block_called)
        for block in models.names:
            if isinstance(block, HybridBlock) and not wanted.isdisjoint(descendants(block)):
                self._tap(block, "_call_cached_op", self._hybridized_block_called)

    def _tap(self, block: Block, method: str, around: _Method) -> None:
        if (block, method) not in self._taps:
            self._taps[block, method] = Tap(block, method, functools.partial(around, block))

    def detach(self) -> None:
        while self._taps:
            self._taps.popitem()[1].remove()
        self._forget()

    def _block_called(self, block: Block, forward: _Method, *args: Any) -> Any:
        is_root = block in self.models.roots
        if (is_root or block in self.models.losses) and _are_symbolic(args):
            self._check_tracer(block)
        elif is_root and not self.calls.inside_root:
            self.calls.inside_root = True
            try:
                self._session.clock.model_called()
                return self._record_call(block, forward, args)
            finally:
                self.calls.inside_root = False
        elif self._session.plan or block in self._losses:
            return self._record_call(block, forward, args)
        return forward(*args)

    def _record_call(self, block: Block, forward: _Method, args: tuple[Any, ...]) -> Any:
        if block not in self._prefixes:
            return forward(*args)
        inputs, outputs = self._prefixes[block]
        if self._session.plan:
            self._session.record_layer(self._session.plan, inputs, "input", args)
        result = forward(*args)
        self._session.record_outputs(outputs, result)
        return result

    def _check_tracer(self, block: Block) -> None:
        scope = getattr(_BlockScope._current, "value", None)
        if scope and scope._block._active and scope._block not in self.models.names:
            self._session.warn_once(
                ("traced", id(block)),
                f"the calls of {block.name!r} are not seen, since it is part of the hybridized "
                f"block {scope._block.name!r}; register that block",
            )

    def _hybridized_block_called(self, block: HybridBlock, call: _Method, *args: Any) -> Any:
        session = self._session
        plan = session.plan or (block in self._holding_losses and session.step_plan)
        if not (plan and session.clock.in_step):
            return call(*args)
        twin = self._twins[block] = twin_of(block, args)
        awaited = self._requests_within(twin, plan)
        if not awaited:
            return call(*args)

        def report(entry: Entry, array: NDArray) -> None:
            if requests := awaited.pop(entry, None):
                array = in_plain_layout(array)
                for request in requests:
                    session.sink.record(request, array)

        if awaited.keys() <= twin.outputs.keys():  # as a loss often is, which spares the twin
            result, obstacle = call(*args), ""
            arrays = leaves_of_type(result, NDArray)
            for entry, index in twin.outputs.items():
                report(entry, arrays[index])
        elif block._callback:
            result, obstacle = call(*args), "it has an op hook of its own"
        else:
            result, obstacle = twin.run(block, call, args, report), twin.obstacle
        if awaited:
            names = [request.name for requests in awaited.values() for request in requests]
            self._warn_unseen(block, names, obstacle or "MXNet's graph has dropped or merged them")
        return result

    def _requests_within(self, twin: Twin, plan: Plan) -> dict[Entry | None, list[Request]]:
        requests: dict[Entry | None, list[Request]] = {}
        for layer, side, entry in twin.tensors:
            if (self._session.plan or layer in self._losses) and (
                name := self.models.names.get(layer)
            ):
                prefix = f"{name}_{side}"
                index = self._session.layer_counts.get(prefix, 0)
                self._session.layer_counts[prefix] = index + 1
                if request := plan.request(f"{prefix}_{index}", side):
                    requests.setdefault(entry, []).append(request)
        return requests

    def _warn_unseen(self, block: HybridBlock, names: list[str], cause: str) -> None:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        self._session.warn_once(
            ("unseen", id(block)),
            f"{', '.join(names[:3])}{more} cannot be recorded inside the hybridized block "
            f"{block.name!r}: {cause}; call hybridize(False) on it to get them",
        )
