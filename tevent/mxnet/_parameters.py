"""Records parameters as a step begins, or as soon as they are initialised."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import Any
from weakref import WeakSet

from mxnet.gluon import Parameter

from tevent.adapter import Listener, Plan, Request, Session, parameter_request
from tevent.mxnet._names import Models
from tevent.mxnet._replicas import is_initialized, value_of
from tevent.mxnet._taps import Tap


def _trains(parameter: Parameter) -> bool:
    return bool(parameter.grad_req != "null")


class Parameters(Listener):
    def __init__(self, session: Session, models: Models) -> None:
        self._session, self._models = session, models
        self._initialization_taps: WeakSet[Tap] = WeakSet()

    def step_began(self, plan: Plan) -> None:
        self.record(plan)

    def step_widened(self, earlier: Plan, plan: Plan) -> None:
        parameters = self._models.parameters.items()
        self.record(plan, {p for p, n in parameters if parameter_request(earlier, n, _trains(p))})

    def record(self, plan: Plan, already_recorded: Container[Parameter] = ()) -> None:
        requests, values = [], []
        for parameter, name in self._models.parameters.items():
            request = parameter_request(plan, name, _trains(parameter))
            if request and parameter not in already_recorded:
                if is_initialized(parameter):
                    requests.append(request)
                    values.append(value_of(parameter))
                else:
                    around = functools.partial(self._initialized, parameter, request)
                    self._initialization_taps.add(Tap(parameter, "_init_impl", around))
        self._session.sink.record_many(requests, values)

    def _initialized(
        self, parameter: Parameter, request: Request, initialize: Callable[..., Any], *args: Any
    ) -> None:
        initialize(*args)
        self._session.guarded(self._record)(request, parameter)

    def _record(self, request: Request, parameter: Parameter) -> None:
        self._session.sink.record(request, value_of(parameter))

    def step_ending(self, plan: Plan) -> None:
        self.detach()

    def detach(self) -> None:
        while self._initialization_taps:
            self._initialization_taps.pop().remove()
