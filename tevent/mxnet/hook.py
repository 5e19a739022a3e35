"""The MXNet Gluon hook."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from mxnet import autograd
from mxnet.gluon import Block, HybridBlock, Parameter
from mxnet.gluon.block import _BlockScope
from mxnet.gluon.loss import Loss
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

import tevent.hook
from tevent._core.recorder import Request
from tevent._session.nested import leaves_of_type
from tevent._session.plan import Plan
from tevent.config._collection import MXNET_LOSS_REGEX, CollectionKeys
from tevent.exceptions import SMDebugTypeError
from tevent.mxnet._arrays import in_plain_layout, is_on_gpu, source_of_array, wait_for_readers
from tevent.mxnet._backward_watch import GradientWatch
from tevent.mxnet._hybridized import Entry, Twin, twin_of
from tevent.mxnet._names import Models, descendants
from tevent.mxnet._parameters import gradient_of, is_initialized, value_of
from tevent.mxnet._taps import Tap

__all__ = ["Hook"]

_Method = Callable[..., Any]


class _Due:
    """What one plan wants of the registered models' parameters."""

    def __init__(self, plan: Plan, models: Models) -> None:
        self.values: dict[Parameter, Request] = {}
        self.gradients: dict[Parameter, Request] = {}
        for parameter, name in models.parameters.items():
            if request := plan.request(name, "parameter"):
                self.values[parameter] = request
            if request := plan.request(f"gradient/{name}", "gradient"):
                self.gradients[parameter] = request


class _Calls(threading.local):
    inside_root = False


def _checked_block(block: object) -> Block:
    if not isinstance(block, Block):
        raise SMDebugTypeError(f"expected a Gluon Block, not {block!r}")
    return block


def _are_symbolic(args: tuple[Any, ...]) -> bool:
    return not (args and isinstance(args[0], NDArray)) and bool(leaves_of_type(args, Symbol))


class Hook(tevent.hook.Hook):
    """Each call of a registered model begins a step, unless `begin_step` is used."""

    _LOSS_REGEX = MXNET_LOSS_REGEX
    _TENSOR_TYPES = NDArray

    def _attach_nothing(self) -> None:
        self._models = Models()
        self._survey = object()  # replaced whenever the parameters are
        self._calls = _Calls()
        self._taps: dict[tuple[Block, str], Tap] = {}
        self._prefixes: dict[Block, tuple[str, str]] = {}  # of the layers that a step may want
        self._losses: set[Block] = set()  # the layers whose outputs are examined at every step
        self._holding_losses: set[Block] = set()
        self._twins: dict[HybridBlock, Twin] = {}
        self._initialization_taps: list[Tap] = []
        self._gradients: GradientWatch | None = None
        self._began_under_autograd = False

    def register_block(self, block: Block) -> None:
        """Records the model's parameters and gradients, and its layers' inputs and outputs."""
        if isinstance(block, Loss):
            self.register_loss(block)
        elif self._admits(block):
            known = set(self._models.parameters)
            self._models.roots.append(block)
            self._models_changed()
            if plan := self._plan:
                self._watch_parameters(self._due(plan), already_recorded=known)

    register_hook = register_block

    def register_loss(self, block: Block) -> None:
        """Any block will do. Its outputs belong to `losses`, and its calls count no steps."""
        if self._admits(block):
            self._models.losses.append(block)
            self._models.survey()
            losses = self.get_collection(CollectionKeys.LOSSES)
            if not losses.matches(f"{self._models.names[block]}_output_0"):
                losses.add_block_tensors(block)
            self._models_changed()

    def _admits(self, block: Block) -> bool:
        if _checked_block(block) in (*self._models.roots, *self._models.losses):
            self._warn_once(("repeat", id(block)), f"{block.name!r} is already registered")
            return False
        if self._closed:
            self._warn_closed()
        return not self._closed

    # Taps

    def _models_changed(self) -> None:
        self._models.survey()
        self._survey = object()
        self._replan()

    def _layer_names(self, layer: Any) -> list[str]:
        name = self._models.names.get(_checked_block(layer))
        return [] if name is None else [name]

    def _replanned(self) -> None:
        models = self._models
        self._prefixes = {
            block: (f"{name}_input", f"{name}_output")
            for block, name in models.names.items()
            if self._may_want_layer(name)
        }
        self._losses = {b for b, name in models.names.items() if self._gives_loss(f"{name}_output")}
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

    def _detach(self) -> None:
        for tap in self._taps.values():
            tap.remove()
        self._unwatch_parameters()
        self._attach_nothing()

    # Forward calls

    def _block_called(self, block: Block, forward: _Method, *args: Any) -> Any:
        is_root = block in self._models.roots
        if (is_root or block in self._models.losses) and _are_symbolic(args):
            self._check_tracer(block)
        elif is_root and not self._calls.inside_root:
            self._calls.inside_root = True
            try:
                self._forward_began()
                return self._record_call(block, forward, args)
            finally:
                self._calls.inside_root = False
        elif self._plan or block in self._losses:
            return self._record_call(block, forward, args)
        return forward(*args)

    def _record_call(self, block: Block, forward: _Method, args: tuple[Any, ...]) -> Any:
        if block not in self._prefixes:
            return forward(*args)
        inputs, outputs = self._prefixes[block]
        if self._plan:
            self._record_layer(self._plan, inputs, "input", args)
        result = forward(*args)
        self._record_outputs(outputs, result)
        return result

    def _check_tracer(self, block: Block) -> None:
        scope = getattr(_BlockScope._current, "value", None)
        if scope and scope._block._active and scope._block not in self._models.names:
            self._warn_once(
                ("traced", id(block)),
                f"the calls of {block.name!r} are not seen, since it is part of the hybridized "
                f"block {scope._block.name!r}; register that block",
            )

    def _hybridized_block_called(self, block: HybridBlock, call: _Method, *args: Any) -> Any:
        plan = self._step_plan
        if not (plan and (self._plan or (self._in_step and block in self._holding_losses))):
            return call(*args)
        twin = self._twins[block] = twin_of(block, args)
        awaited = self._requests_within(twin, plan)
        if not awaited:
            return call(*args)

        def report(entry: Entry, array: NDArray) -> None:
            if requests := awaited.pop(entry, None):
                array = in_plain_layout(array)
                for request in requests:
                    self._record(request, array)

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
            if (self._plan or layer in self._losses) and (name := self._models.names.get(layer)):
                prefix = f"{name}_{side}"
                index = self._layer_counts.get(prefix, 0)
                self._layer_counts[prefix] = index + 1
                if request := plan.request(f"{prefix}_{index}", side):
                    requests.setdefault(entry, []).append(request)
        return requests

    def _warn_unseen(self, block: HybridBlock, names: list[str], cause: str) -> None:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        self._warn_once(
            ("unseen", id(block)),
            f"{', '.join(names[:3])}{more} cannot be recorded inside the hybridized block "
            f"{block.name!r}: {cause}; call hybridize(False) on it to get them",
        )

    # Arrays

    def _record(self, request: Request, value: Any) -> None:
        # A wait raises the error of any operator that led to the array, and only once. That is
        # the script's to see, so it must not pass for a tensor that cannot be recorded.
        if self._recorder and isinstance(value, NDArray) and not is_on_gpu(value):
            if request.kind in ("parameter", "custom"):
                wait_for_readers(value)
            value.wait_to_read()
        super()._record(request, value)

    def _source(self, value: Any) -> object:
        return source_of_array(value) if isinstance(value, NDArray) else super()._source(value)

    # Parameters and gradients

    def _due(self, plan: Plan) -> _Due:
        return plan.derived(self._survey, lambda: _Due(plan, self._models))

    def _step_began(self, plan: Plan) -> None:
        if self._models.have_changed():
            self._models_changed()
        self._began_under_autograd = autograd.is_recording()
        self._watch_parameters(self._due(plan), already_recorded=set())

    def _step_ending(self, plan: Plan) -> None:
        watch = self._gradients
        self._unwatch_parameters()
        ended_by_a_call = self._calls.inside_root and autograd.is_recording()
        if watch and not watch.saw_backward and self._began_under_autograd and ended_by_a_call:
            self._warn_once(
                "several calls",
                f"step {self.step} has no gradients, since the next call of a model ended it "
                "before any backward pass; call begin_step() once for each batch",
            )

    def _watch_parameters(self, due: _Due, already_recorded: set[Parameter]) -> None:
        if self._gradients:
            self._gradients.stop()
        if due.gradients:
            report = functools.partial(self._gradient_written, due)
            self._gradients = GradientWatch(list(due.gradients), report)
        for parameter, request in due.values.items():
            if parameter in already_recorded:
                continue
            if is_initialized(parameter):
                self._record(request, value_of(parameter))
            else:
                around = functools.partial(self._parameter_initialized, parameter, request)
                self._initialization_taps.append(Tap(parameter, "_init_impl", around))

    def _unwatch_parameters(self) -> None:
        for tap in self._initialization_taps:
            tap.remove()
        if self._gradients:
            self._gradients.stop()
        self._initialization_taps, self._gradients = [], None

    def _parameter_initialized(
        self, parameter: Parameter, request: Request, initialize: _Method, *args: Any
    ) -> None:
        initialize(*args)
        self._record(request, value_of(parameter))

    def _gradient_written(self, due: _Due, parameter: Parameter, replicas: list[int]) -> None:
        if self._plan:
            self._record(due.gradients[parameter], gradient_of(parameter, replicas))
