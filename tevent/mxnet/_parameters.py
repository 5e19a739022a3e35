"""Records parameters as a step begins, and their gradients after each backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import Any

from mxnet import autograd
from mxnet.gluon import Parameter

from tevent.adapter import Listener, Plan, Request, Session
from tevent.mxnet._backward_watch import BackwardWatch
from tevent.mxnet._blocks import Blocks
from tevent.mxnet._replicas import gradient_of, is_initialized, value_of
from tevent.mxnet._taps import Tap


class _Due:
    """What one plan wants of the registered models' parameters."""

    def __init__(self, plan: Plan, names: dict[Parameter, str]) -> None:
        self.values: dict[Parameter, Request] = {}
        self.gradients: dict[Parameter, Request] = {}
        for parameter, name in names.items():
            if request := plan.request(name, "parameter"):
                self.values[parameter] = request
            if request := plan.request(f"gradient/{name}", "gradient"):
                self.gradients[parameter] = request


class Parameters(Listener):
    def __init__(self, session: Session, blocks: Blocks) -> None:
        self._session, self._blocks = session, blocks
        self._initialization_taps: list[Tap] = []
        self._backward: BackwardWatch | None = None
        self._began_under_autograd = False

    def step_began(self, plan: Plan) -> None:
        self._began_under_autograd = autograd.is_recording()
        self.watch(plan)

    def watch(self, plan: Plan, already_recorded: Container[Parameter] = ()) -> None:
        names = self._blocks.models.parameters  # each survey makes a new dict
        due = plan.derived(names, lambda: _Due(plan, names))
        if self._backward:
            self._backward.stop()
        if due.gradients:
            report = functools.partial(self._gradient_written, due)
            self._backward = BackwardWatch(list(due.gradients), report)
        for parameter, request in due.values.items():
            if parameter in already_recorded:
                continue
            if is_initialized(parameter):
                self._session.sink.record(request, value_of(parameter))
            else:
                around = functools.partial(self._initialized, parameter, request)
                self._initialization_taps.append(Tap(parameter, "_init_impl", around))

    def _initialized(
        self, parameter: Parameter, request: Request, initialize: Callable[..., Any], *args: Any
    ) -> None:
        initialize(*args)
        self._session.sink.record(request, value_of(parameter))

    def _gradient_written(self, due: _Due, parameter: Parameter, replicas: list[int]) -> None:
        if self._session.plan:
            self._session.sink.record(due.gradients[parameter], gradient_of(parameter, replicas))

    def step_ending(self, plan: Plan) -> None:
        watch = self._backward
        self.detach()
        ended_by_a_call = self._blocks.calls.inside_root and autograd.is_recording()
        if watch and not watch.saw_backward and self._began_under_autograd and ended_by_a_call:
            self._session.warn_once(
                "several calls",
                f"step {self._session.clock.step} has no gradients, since the next call of a model "
                "ended it before any backward pass; call begin_step() once for each batch",
            )

    def detach(self) -> None:
        for tap in self._initialization_taps:
            tap.remove()
        if self._backward:
            self._backward.stop()
        self._initialization_taps, self._backward = [], None
