"""Sums gradients as they are before the script's own tensor hooks, which may clip them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from tevent.adapter import Session
from tevent.pytorch._compiling import never_compiled


class RawGradients:
    """Only the parameters that have such hooks cost anything: a copy of the gradient each."""

    def __init__(self, session: Session) -> None:
        self._clock, self._add = session.clock, session.guarded(self._add_up)
        self._handles: dict[int, RemovableHandle] = {}
        self.sums: dict[int, torch.Tensor] = {}
        self._states: dict[int, object] = {}
        """What `_state` gave for each parameter when its sum was last taken."""

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            hooks = parameter._backward_hooks
            if hooks and parameter.requires_grad and id(parameter) not in self._handles:
                others = list(hooks)
                hook = unserializable_hook(never_compiled(self._hook_for(parameter)))  # type: ignore[no-untyped-call]
                self._handles[id(parameter)] = parameter.register_hook(hook)  # type: ignore[no-untyped-call]
                for key in others:  # hooks run in the order of their insertion
                    hooks[key] = hooks.pop(key)

    def _hook_for(self, parameter: torch.Tensor) -> Callable[[torch.Tensor], None]:
        return lambda gradient: self._add(parameter, gradient)

    def _state(self, parameter: torch.Tensor) -> object:
        gradient = parameter.grad
        version = None if gradient is None else gradient._version
        return id(gradient), version, self._clock.counters["train_step"]

    def _add_up(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        key, gradient = id(parameter), gradient.detach()
        goes_on = self._states.pop(key, None) == self._state(parameter)
        earlier = self.sums[key] if goes_on else parameter.grad
        self.sums[key] = gradient.clone() if earlier is None else earlier.detach() + gradient

    def take(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """The sum, after a backward pass that has reached the parameter."""
        if (total := self.sums.get(id(parameter))) is not None:
            self._states[id(parameter)] = self._state(parameter)
        return total

    def unwatch_all(self) -> None:
        handles, self._handles, self.sums, self._states = self._handles, {}, {}, {}
        for handle in handles.values():
            handle.remove()
