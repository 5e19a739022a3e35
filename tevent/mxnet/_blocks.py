"""Reports the calls of the registered blocks to the clock, and records their layers' tensors."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary, ref

from mxnet import Context, autograd
from mxnet.gluon import Block, HybridBlock
from mxnet.gluon.block import _BlockScope
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from tevent.adapter import (
    Listener,
    ModelCalls,
    ModelStates,
    Plan,
    Request,
    Session,
    collect_parameters,
    leaves_of_type,
)
from tevent.mxnet._arrays import in_plain_layout
from tevent.mxnet._hybridized import Entry, Twin, twin_of
from tevent.mxnet._losses import Losses
from tevent.mxnet._names import Models, checked_block, descendants
from tevent.mxnet._shortcuts import call_block
from tevent.mxnet._sink import sink_of, this_thread
from tevent.mxnet._taps import Tap
from tevent.mxnet._trainers import Trainers

_Method = Callable[..., Any]


class _Calls(threading.local):
    is_inside = False
    """Whether a model is running, or a part that the script has called in its place."""


def _are_symbolic(args: tuple[Any, ...]) -> bool:
    return not (args and isinstance(args[0], NDArray)) and bool(leaves_of_type(args, Symbol))


def _has_trainer(model: Block) -> bool:
    blocks = model, *descendants(model)
    return any(p._trainer and p.grad_req != "null" for b in blocks for p in b.params.values())


class Blocks(Listener):
    """The taps live on the blocks, and nothing here keeps a block alive."""

    def __init__(self, session: Session, model_calls: ModelCalls) -> None:
        self._session, self._sink, self.model_calls = session, sink_of(session), model_calls
        self.models, self.calls = Models(session.planner.layers), _Calls()
        self.losses: Losses | None = None
        self.trainers: Trainers | None = None
        self.states: ModelStates | None = None
        """Only `tevent.watch` has these three."""
        self.awaits_backward = False
        self.contexts: set[Context] = set()
        """Where models have been called with gradients since the last update."""
        self._taps: WeakValueDictionary[tuple[int, str], Tap] = WeakValueDictionary()
        self._prefixes: WeakKeyDictionary[Block, tuple[str, str]] = WeakKeyDictionary()
        """Those of the layers that a step may want."""
        self._losses: WeakSet[Block] = WeakSet()
        """The layers whose outputs are examined at every step."""
        self._holding_losses: WeakSet[Block] = WeakSet()
        self._idle_taps: dict[int, list[ref[Tap]]] = {}
        """By a model's id, those of its layers that a thinned step has no use for."""
        self.report_result = session.guarded(self._model_returned)
        self._report_call = session.guarded(self._model_called)
        self._record_inputs = session.guarded(session.record_layer)
        self._record_outputs = session.guarded(session.record_outputs)
        self._record_node = session.guarded(self._node_computed)

    def changed(self) -> None:
        self.models.survey()
        collect_parameters(self._session, self.models.parameters.values())
        self._session.replan()

    def layer_names(self, layer: Any) -> list[str]:
        name = self.models.names.get(checked_block(layer))
        return [] if name is None else [name]

    def between_steps(self) -> None:
        if self.models.have_changed():
            self.changed()

    def replanned(self) -> None:
        names, planner = self.models.names, self._session.planner
        wanted = {block: name for block, name in names.items() if planner.may_want_layer(name)}
        losses = {block for block, name in names.items() if planner.gives_loss(f"{name}_output")}
        self._prefixes = WeakKeyDictionary(
            {block: (f"{name}_input", f"{name}_output") for block, name in wanted.items()}
        )
        self._losses = WeakSet(losses)
        self._holding_losses = WeakSet(b for b in names if not losses.isdisjoint(descendants(b)))
        for block in names:  # the script may call any of them in its model's place
            self._tap(block, "forward", call_block, self._block_called)
            if isinstance(block, HybridBlock) and not wanted.keys().isdisjoint(descendants(block)):
                self._tap(block, "_call_cached_op", self._hybridized_block_called, [])
        self._idle_taps = {}
        for root in self.models.roots if self._session.budget else ():
            idle = set(descendants(root)).intersection(names) - losses
            self._idle_taps[id(root)] = [ref(self._taps[id(block), "forward"]) for block in idle]

    def tap_for_routine(self, model: Block) -> Tap | None:
        """The model's, which now keeps those that its call can do without. None with a loss."""
        if model in self._losses or model in self._holding_losses:
            return None
        own, tap = {id(model), *map(id, descendants(model))}, self._taps[id(model), "forward"]
        idle = (each for (key, _), each in self._taps.items() if key in own and each is not tap)
        is_active = vars(model).get("_active")  # then no inner block is called
        tap.kept = [
            (t.attributes, t.name, t, t.method)
            for t in idle
            if not is_active or t.name != "forward"
        ]
        return tap

    def _tap(self, block: Block, method: str, around: _Method, *held: Any) -> None:
        if (id(block), method) not in self._taps:
            tap = Tap(block, method, functools.partial(around, block, *held))
            self._taps[id(block), method] = tap

    def detach(self) -> None:
        while self._taps:
            self._taps.popitem()[1].remove()

    def _block_called(self, block: Block, forward: _Method, *args: Any) -> Any:
        if self.calls.is_inside:
            return self._record_call(block, forward, args)
        if _are_symbolic(args):
            if block in self.models.roots or block in self.models.losses:
                self._check_tracer(block)
            return forward(*args)
        if this_thread.runs_operators:
            if block in self._prefixes or block in self.models.roots:
                self._session.report_gap(
                    "custom operator",
                    f"the calls of {block.name!r} are not seen inside a custom operator, which "
                    "MXNet runs apart from the script's steps",
                )
            return forward(*args)
        sink = self._sink
        if not (is_nested := sink.calls.may_queue):
            self._catch_up()  # with the gradients, before their step ends
        sink.calls.may_queue = True
        try:
            is_model = block in self.models.places
            result = (self._call_model if is_model else self._record_call)(block, forward, args)
        finally:
            sink.calls.may_queue = is_nested
        if not is_nested:
            self._catch_up()
        return result

    def _catch_up(self) -> None:
        """Not `guarded`, whose stopwatch would count the model's own operators as recording."""
        try:
            self._sink.catch_up(raises=True)
        except Exception as error:
            self._session.report_fault(error)

    def _call_model(self, block: Block, forward: _Method, args: tuple[Any, ...]) -> Any:
        self.calls.is_inside, lifted = True, None
        try:
            lifted = self._report_call(block, args)
            result = self._record_call(block, forward, args)
        finally:
            self.calls.is_inside = False
            for tap in lifted or ():
                tap.restore()
        if self._session.clock.mode_is_open or (self.losses and not self.losses.has_layer):
            self.report_result(block, args, result)
        return result

    def _model_returned(self, block: Block, args: tuple[Any, ...], result: Any) -> None:
        self.model_calls.returned(outputs := leaves_of_type(result, NDArray))
        if self.losses:
            call = self.models.places[block], len(leaves_of_type(args, NDArray))
            self.losses.returned(call, outputs, autograd.is_recording())

    @property
    def _plan(self) -> Plan | None:
        """The step's, if it wants the tensors of layers."""
        plan = self._session.plan
        return plan if plan and plan.wants("output") else None

    def _model_called(self, block: Block, args: tuple[Any, ...]) -> list[Tap]:
        """Returns the taps that it has lifted for this call."""
        routine, with_gradients = self._session.routine, autograd.is_recording()
        self.awaits_backward |= with_gradients
        clock = self._session.clock
        if routine and routine.is_on and (clock.passes or clock.has_updated):
            self._sink.catch_up()  # the step may be about to end, and no listener would hear of it
        self._tell_clock(block, leaves_of_type(args, NDArray), with_gradients)
        if (plan := self._session.plan) and self.states and plan.wants("parameter"):
            self._note_states(self.states, block, with_gradients)
        if self._plan:
            return []
        return [
            tap for each in self._idle_taps.get(id(block), ()) if (tap := each()) and tap.lift()
        ]

    def _note_states(self, states: ModelStates, block: Block, with_gradients: bool) -> None:
        """Gluon has one mode for all layers, which a BatchNorm may be built to ignore."""
        is_training, models = autograd.is_training(), self.models
        blocks = [each for each in (block, *descendants(block)) if each in models.names]
        layers = {
            models.names[b]: is_training and not vars(b).get("_kwargs", {}).get("use_global_stats")
            for b in blocks
        }
        own = (p for b in blocks for p in b.params.values() if p in models.parameters)
        trained = {models.parameters[p]: p.grad_req != "null" for p in own}
        states.called(layers, trained, with_gradients)

    def _tell_clock(self, block: Block, arrays: list[NDArray], with_gradients: bool) -> None:
        models, calls = self.models, self.model_calls
        if self.trainers:
            self.trainers.search()
        if with_gradients:
            self.look_for_trainer()  # further calls, each a step, may precede the backward pass
            self.contexts.update(array.ctx for array in arrays[:1])
        elif len(models.roots) > 1:  # one may be a teacher
            for root in models.roots:
                if models.names[root] not in calls.optimized and _has_trainer(root):
                    calls.optimized.add(models.names[root])
        calls.called(*models.places[block], with_gradients, autograd.is_training(), arrays)

    def look_for_trainer(self) -> None:
        clock = self._session.clock
        if not clock.sees_updates and any(p._trainer for p in self.models.parameters):
            clock.optimizer_found()

    def _record_call(self, block: Block, forward: _Method, args: tuple[Any, ...]) -> Any:
        plan = self._session.plan
        if not ((plan or block in self._losses) and (prefixes := self._prefixes.get(block))):
            return forward(*args)
        if plan:
            self._record_inputs(plan, prefixes[0], "input", args)
        result = forward(*args)
        self._record_outputs(prefixes[1], result)
        if self.losses and block in self._losses:
            self.losses.mark(result)
        return result

    def _node_computed(self, requests: list[Request], array: NDArray) -> None:
        if not all(request.needs_one_pass for request in requests):
            array = in_plain_layout(array)  # once for all its names
        self._sink.record_many(requests, [array] * len(requests))

    def _check_tracer(self, block: Block) -> None:
        scope = getattr(_BlockScope._current, "value", None)
        if scope and scope._block._active and scope._block not in self.models.names:
            self._session.report_gap(
                ("traced", id(block)),
                f"the calls of {block.name!r} are not seen, since it is part of the hybridized "
                f"block {scope._block.name!r}; register that block",
            )

    def _hybridized_block_called(
        self, block: HybridBlock, held: list[Twin], call: _Method, *args: Any
    ) -> Any:
        session = self._session
        plan = self._plan or (block in self._holding_losses and session.step_plan)
        if (
            not (plan and session.clock.in_step)
            or session.clock.is_aside
            or this_thread.runs_operators
        ):
            return call(*args)
        awaited = None
        if twin := session.guarded(twin_of)(block, args):
            held[:] = [twin]
            awaited = session.guarded(self._requests_within)(block, twin, plan)
        if not awaited:
            return call(*args)

        def report(entry: Entry, array: NDArray) -> None:
            if requests := awaited.pop(entry, None):
                self._record_node(requests, array)

        places = [i for e, i in twin.outputs.items() if any(r.loss for r in awaited.get(e, ()))]
        if awaited.keys() <= twin.outputs.keys():  # as a loss often is, which spares the twin
            result, obstacle = call(*args), ""
            arrays = leaves_of_type(result, NDArray)
            for entry, index in twin.outputs.items():
                report(entry, arrays[index])
        elif block._callback:
            result, obstacle = call(*args), "it has an op hook of its own"
        else:
            result, obstacle = (
                session.stopwatch.timed(twin.run)(block, call, args, report),
                twin.obstacle,
            )
        if self.losses:
            self.losses.mark([leaves_of_type(result, NDArray)[place] for place in places])
        if awaited:
            names = [request.name for requests in awaited.values() for request in requests]
            self._warn_unseen(block, names, obstacle or "MXNet's graph has dropped or merged them")
        return result

    def _requests_within(
        self, block: HybridBlock, twin: Twin, plan: Plan
    ) -> dict[Entry | None, list[Request]]:
        requests: dict[Entry | None, list[Request]] = {}
        wants_layers = self._plan
        if self._session.budget and wants_layers and dict(block._flags).get("static_alloc"):
            names = filter(None, map(self.models.names.get, set(descendants(block))))
            others = (
                name for name in names if not self._session.planner.gives_loss(f"{name}_output")
            )
            asked = (
                plan.selection.asks_for(f"{n}_{side}")
                for n in others
                for side in ("input", "output")
            )
            if not any(asked):
                wants_layers = None
                self._session.report_gap(
                    "static_alloc",
                    f"the layers inside {block.name!r} are not recorded, since under static_alloc "
                    "that doubles the memory for activations; include_regex='_output' adds them",
                )
        for layer, side, entry in twin.tensors:
            is_loss = layer in self._losses and side == "output"
            if is_loss and self._session.budget and entry not in twin.outputs:
                continue  # it would need the twin at every step; the pass shows a loss too
            if (wants_layers or is_loss) and (name := self.models.names.get(layer)):
                prefix = f"{name}_{side}"
                index = self._session.layer_counts.get(prefix, 0)
                self._session.layer_counts[prefix] = index + 1
                if request := plan.request(f"{prefix}_{index}", side):
                    requests.setdefault(entry, []).append(request)
        return requests

    def _warn_unseen(self, block: HybridBlock, names: list[str], cause: str) -> None:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        self._session.report_gap(
            ("unseen", id(block)),
            f"{', '.join(names[:3])}{more} cannot be recorded inside the hybridized block "
            f"{block.name!r}: {cause}; call hybridize(False) on it to get them",
        )
