"""Reports the registered optimizers' updates to the clock, also those that a scaler skips."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from tevent.adapter import Clock, OptimizerTurn
from tevent.exceptions import SMDebugTypeError
from tevent.pytorch._compiling import never_compiled

UNKNOWN_SCALE = "the optimizers have different scalers, so it is not known which one scaled it"


def checked_optimizer(optimizer: object) -> Optimizer:
    """Accelerate and Lightning wrap the optimizer that does the work."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        if "_optimizer_step_pre_hooks" in vars(optimizer):
            break
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise SMDebugTypeError(f"expected a torch.optim.Optimizer, not {optimizer!r}")
    return optimizer


def checked_scaler(scaler: object) -> Any:
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise SMDebugTypeError(f"scaler must be a torch.amp.GradScaler or None, not {scaler!r}")
    return scaler


class _ScalerStep:
    """Stands in for one scaler's `step`, which takes no hooks and may not call the optimizer's."""

    def __init__(self, scaler: Any) -> None:
        self._scaler, self._step, self._shadowed = scaler, scaler.step, vars(scaler).get("step")
        self.watches: list[OptimizerWatch] = []
        scaler.step = self

    @never_compiled
    def __call__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        watches = [w for w in self.watches if w.optimizer is checked_optimizer(optimizer)]
        for watch in watches:
            watch.begin()
        result = self._step(optimizer, *args, **kwargs)
        for watch in watches:
            watch.scaler_stepped(id(optimizer))
        return result

    def release(self, watch: OptimizerWatch) -> None:
        self.watches.remove(watch)
        if not self.watches and vars(self._scaler).get("step") is self:
            del self._scaler.step
            if self._shadowed:
                self._scaler.step = self._shadowed

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the scaler steps as if it had never been watched."""
        return functools.partial, (type(self._scaler).step, self._scaler)


_Event = Callable[["OptimizerWatch"], None]
_Events = tuple[_Event, _Event, _Event]


class OptimizerWatch:
    """`events` are called before an update, after it (twice, if `step` calls its parent class's),
    and after the scaler's `step`."""

    def __init__(
        self, optimizer: Optimizer, scaler: Any, clock: Clock, turn: OptimizerTurn, events: _Events
    ) -> None:
        self.optimizer, self.scaler, self._clock, self.turn = optimizer, scaler, clock, turn
        self._before, self._after, self._scaled = events
        self.has_updated = False
        self.found_inf: list[torch.Tensor] = []
        """The scaler's flags for the last update, one for each device."""
        self._updating = False
        self._handles = (
            optimizer.register_step_pre_hook(self.begin),
            optimizer.register_step_post_hook(self._end),
        )
        if scaler is not None:
            known = vars(scaler).get("step")
            self._scaler_step = known if isinstance(known, _ScalerStep) else _ScalerStep(scaler)
            self._scaler_step.watches.append(self)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self.scaler is not None:
            self._scaler_step.release(self)

    def parameters(self) -> Iterator[torch.Tensor]:
        for group in self.optimizer.param_groups:
            yield from group["params"]

    def learning_rate_name(self, group: int) -> str:
        """`learning_rate2.1` is that of the second optimizer's second group."""
        number = self.turn.number
        return f"learning_rate{number if number > 1 else ''}{f'.{group}' if group else ''}"

    @property
    def scale(self) -> torch.Tensor | None:
        """None while losses are not scaled. `get_scale()` would wait for the device."""
        return self.scaler._scale if self.scaler is not None and self.scaler.is_enabled() else None

    # Calls nest: a scaler's step holds the optimizer's, and a subclass's may hold its parent's.

    @never_compiled
    def begin(self, *_: object) -> None:
        if not self._updating:
            self._clock.update_began(self.turn)
            self._before(self)
            self._updating = True

    @never_compiled
    def _end(self, *_: object) -> None:
        if self._updating:
            self._updating, self.has_updated = False, True
            self._clock.update_ended(self.turn)
        self._after(self)

    def scaler_stepped(self, key: int) -> None:
        if self._updating:  # it skipped the update
            self._end()
        state = self.scaler._per_optimizer_states.get(key) if self.scaler.is_enabled() else None
        self.found_inf = list(state["found_inf_per_device"].values()) if state else []
        self._scaled(self)


class Optimizers(list[OptimizerWatch]):
    def add(self, optimizer: Optimizer, scaler: Any, clock: Clock, events: _Events) -> None:
        """The new optimizer takes over from one with the same parameters, or from one that has
        already updated some of them. Those registered together may overlap, as an InfoGAN's do."""
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}

        def gives_way(watch: OptimizerWatch) -> bool:
            theirs = set(map(id, watch.parameters()))
            return theirs == own or (watch.has_updated and not own.isdisjoint(theirs))

        replaced = list(filter(gives_way, self))
        turn = clock.optimizer_added(type(optimizer).__name__, [watch.turn for watch in replaced])
        for watch in replaced:
            watch.remove()
            self.remove(watch)
        self.append(OptimizerWatch(optimizer, scaler, clock, turn, events))

    def updated_parameters(self) -> set[int]:
        return {id(p) for watch in self if watch.turn.updates for p in watch.parameters()}

    def scales(self) -> list[torch.Tensor | None]:
        """The distinct ones. With several, only an optimizer's own parameters have a known one."""
        return list({id(watch.scale): watch.scale for watch in self}.values()) or [None]
