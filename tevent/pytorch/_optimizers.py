"""Finds the optimizers and scalers that train the models, and reports their updates."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler

from tevent.adapter import Listener, NonfiniteCapture, OptimizerTurn, Plan, Session, leaves_of_type
from tevent.exceptions import SMDebugTypeError
from tevent.pytorch._backward_watch import after_backward_pass
from tevent.pytorch._compiling import guard_module_hooks, never_compiled
from tevent.pytorch._interception import Interception
from tevent.pytorch._models import Models

Scale = torch.Tensor | None
_OF_UPDATES = {"updates", "optimizer_state"}
# These packages wrap an optimizer only to decide when it steps.
_RELAYS = ("accelerate", "lightning", "pytorch_lightning", "lightning_fabric")


def checked_optimizer(optimizer: Any) -> Any:
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise SMDebugTypeError(f"expected a torch.optim.Optimizer, not {optimizer!r}")
    return optimizer


def checked_scaler(scaler: object) -> Any:
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise SMDebugTypeError(f"scaler must be a torch.amp.GradScaler or None, not {scaler!r}")
    return scaler


def scale_of(scaler: GradScaler | None) -> Scale:
    """None while losses are not scaled. `get_scale()` would wait for the device."""
    return scaler._scale if scaler is not None and scaler.is_enabled() else None


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    """There are none if it has died, and so is None."""
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def _is_relay(optimizer: object) -> bool:
    return type(optimizer).__module__.partition(".")[0] in _RELAYS or any(
        base.__name__ == "LightningOptimizer" for base in type(optimizer).__mro__
    )


def _calling_wrapper(optimizer: object) -> Any:
    """The outermost other optimizer whose `step` is running, such as a Lookahead."""
    found, frame = None, sys._getframe().f_back
    while frame:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if owner is not optimizer and hasattr(owner, "param_groups") and not _is_relay(owner):
            found = owner
        frame = frame.f_back
    return found


class OptimizerWatch:
    """Stands for an optimizer, those that it wraps, and any that replaces it without a word."""

    def __init__(self, optimizer: Any, turn: OptimizerTurn, scaler: GradScaler | None) -> None:
        self.turn, self.scaler = turn, scaler
        self.optimizer = weakref.ref(optimizer)
        """The one that last began an update."""
        self.found_inf: list[torch.Tensor] = []
        """The scaler's flags for the last update, one for each device."""
        self.is_updating = self.is_in_wrapper = self.is_unscaled = self.has_closure = False
        self.has_wrapper = self.is_unfinished = False
        """The second: whether a wrapper, whose end went unseen, may have added to the update."""
        self.last_ids = set(map(id, self.parameters()))

    @property
    def groups(self) -> list[dict[str, Any]]:
        return getattr(self.optimizer(), "param_groups", [])

    def parameters(self) -> list[torch.Tensor]:
        return parameters_of(self.optimizer())

    def learning_rate_name(self, group: int) -> str:
        """`learning_rate2.1` is that of the second optimizer's second group."""
        number = self.turn.number
        return f"learning_rate{number if number > 1 else ''}{f'.{group}' if group else ''}"


class UpdateListener:
    """What `Optimizers` tells the listeners that record gradients and updates."""

    def wrapper_began(self, watch: OptimizerWatch) -> None:
        """The `step` of a wrapper has begun, which may or may not lead to an update."""

    def unscaling(self, watch: OptimizerWatch, scale: Scale) -> None:
        """A scaler is about to divide the optimizer's gradients in place."""

    def unscaled(self, watch: OptimizerWatch) -> None:
        """It has done so."""

    def clipping(self) -> None:
        """One of PyTorch's functions is about to clip gradients."""

    def update_began(self, watch: OptimizerWatch, scale: Scale) -> None:
        """`scale` is the factor that the gradients still carry."""

    def update_ended(self, watch: OptimizerWatch) -> None:
        """It comes again if more of the same `step` has run since, such as a subclass's part."""

    def scaler_stepped(self, watch: OptimizerWatch) -> None:
        """The scaler has made the update, or skipped it."""


class Optimizers(Listener):
    def __init__(self, session: Session, models: Models) -> None:
        self._session, self._clock, self._models = session, session.clock, models
        self.watches: list[OptimizerWatch] = []
        self.listeners: list[UpdateListener] = []
        self._is_deepspeed = False
        self._searched: object = None
        """The step and the models' version at the last search for DeepSpeed's marks."""
        self.scaler_of_pass: GradScaler | None = None
        """The one that has scaled the running backward pass."""
        self._seen_scaling: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._known: weakref.WeakKeyDictionary[Any, OptimizerWatch] = weakref.WeakKeyDictionary()
        self._foreign: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._have_updated: weakref.WeakSet[Any] = weakref.WeakSet()
        self.interception = Interception(session.guarded(self._heard))
        models.on_forget.append(self._forget_parameters)
        self._owed: Plan | None = None
        """The plan of a due step that only accumulated gradients."""
        self._has_updated = self.registers_found = False
        self.on_scaling: Callable[[Any], None] | None = None
        """Gets each loss that a scaler is given."""
        self.events: list[str] = []
        """What the hook's optimizers have done in this step, if it is not much."""

    def register(self, optimizer: Any, scaler: GradScaler | None) -> None:
        """The new optimizer takes over from one with the same parameters, or from one that has
        already updated some of them. Those registered together may overlap, as an InfoGAN's do."""
        own = set(map(id, parameters_of(optimizer)))

        def gives_way(watch: OptimizerWatch) -> bool:
            theirs = set(map(id, watch.parameters())) or watch.last_ids
            is_spent = watch.turn.has_ever_updated or not watch.turn.number
            return theirs == own or (is_spent and not own.isdisjoint(theirs))

        replaced = list(filter(gives_way, self.watches))
        turns = [watch.turn for watch in replaced if watch.turn.number]
        turn = self._clock.optimizer_added(type(optimizer).__name__, turns)
        for watch in replaced:
            self._drop(watch)
        watch = self._known[optimizer] = OptimizerWatch(optimizer, turn, scaler)
        for other in self.watches:  # those that overlap are meant to take turns
            if other.turn.number and not own.isdisjoint(other.last_ids):
                other.turn.is_active = turn.is_active = True
        self.watches.append(watch)
        self._foreign.clear()
        self._is_deepspeed |= any("DeepSpeed" in c.__name__ for c in type(optimizer).__mro__)
        self._note_scaler(scaler)
        if not (_is_relay(optimizer) or "_optimizer_step_pre_hooks" in vars(optimizer)):
            self.interception.include(type(optimizer))
            watch.has_wrapper = True
        self.replanned()

    @property
    def plan(self) -> Plan | None:
        """What is wanted of gradients and updates. They stay due until there is an update."""
        owed, plan = self._owed, self._session.plan
        if owed and plan and owed.selection is (planner := self._session.planner).selection:
            return planner.plan_of(owed.due | plan.due, owed.thinned & plan.thinned)
        return plan or owed

    @property
    def must_await_update(self) -> bool:
        """Whether a step's gradients count only if that step also applies them."""
        is_known = self._clock.expects_updates or bool(self.watches)
        return is_known and self._leaves_steps_without_update

    @property
    def _leaves_steps_without_update(self) -> bool:
        """Whether a step may only accumulate, and the one that updates may not be due."""
        clock = self._clock
        return clock.explicit or not (clock.optimizers or self._session.next_step_is_due_too)

    def hide_gradients(self) -> bool:
        """Whether DeepSpeed keeps them in buffers of its own, in which case this says so."""
        if "deepspeed" in sys.modules and not self._is_deepspeed:
            now = self._clock.step, self._models.version
            if now != self._searched:
                self._searched = now
                parameters = (p for root in self._models.roots for p in root.parameters.values())
                marked = (hasattr(p, "ds_id") or hasattr(p, "_hp_mapping") for p in parameters)
                self._is_deepspeed = any(marked)
        if self._is_deepspeed:
            self._session.report_gap(
                "deepspeed",
                "no gradients are recorded, since DeepSpeed scales, sums and averages them in "
                "buffers of its own",
            )
        return self._is_deepspeed

    def held(self) -> dict[int, set[int]]:
        """The ids of each optimizer's parameters, by its number. Empty if they are not known."""
        if self._is_deepspeed:
            return {}
        held: dict[int, set[int]] = {}
        numbers = {watch: watch.turn.number or k for k, watch in enumerate(self.watches, 1)}
        for each, watch in self._known.items():
            # The one that updates may have only a part, as within a ZeroRedundancyOptimizer.
            if watch.groups and id(watch.optimizer()) in map(id, (each, *vars(each).values())):
                held.setdefault(numbers[watch], set()).update(map(id, parameters_of(each)))
        return held

    def _drop(self, watch: OptimizerWatch) -> None:
        self.watches.remove(watch)
        for optimizer in [each for each, its in self._known.items() if its is watch]:
            del self._known[optimizer]

    def _forget_parameters(self) -> None:
        if self._owed:
            self._owed.forget()

    def replanned(self) -> None:
        self._forget_parameters()
        if self._models.roots or self.watches:
            self.interception.start()
        for watch in self.watches:
            watch.turn.models = self._models.keys_holding(watch.parameters())

    def detach(self) -> None:
        self.interception.stop()
        for watch in list(self.watches):
            self._drop(watch)

    def _tell(self, event: str, *arguments: object) -> None:
        for listener in self.listeners:
            getattr(listener, event)(*arguments)

    # Finding

    def _heard(self, event: str, *arguments: Any) -> None:
        if self._clock.is_stopped:  # as in a forked child
            return
        if self._session.loss_is_given and not self._clock.in_step:  # as in a trainer's trial runs
            return
        if event == "clipping":
            if self.plan:
                self._tell(event)
        elif event == "scaled":
            self._scaled(*arguments)
        elif watch := self._known.get(arguments[0]) or self._find(arguments[0]):
            self.events = [*self.events[:2], event]
            getattr(self, f"_{event}")(watch, *arguments)

    def _find(self, optimizer: Any) -> OptimizerWatch | None:
        """None for one that trains none of the hook's models."""
        own = set(map(id, parameters_of(optimizer)))
        if self._foreign.get(optimizer) == (self._models.version, len(own)):
            return None
        self._models.resurvey(self._models.roots)  # it may be for a new head
        is_ours = not own.isdisjoint(self._models.parameter_ids())
        for watch in sorted(self.watches, key=lambda watch: not watch.is_updating):
            is_kin = watch.turn.number or watch.is_updating or own >= watch.last_ids
            if (is_kin and not own.isdisjoint(watch.last_ids)) or (is_ours and not watch.groups):
                break
        else:
            if not is_ours:
                self._foreign[optimizer] = self._models.version, len(own)
                return None
            turn = OptimizerTurn()
            if self._clock.optimizers or self.registers_found:  # it must end steps too
                turn = self._clock.optimizer_added(type(optimizer).__name__)
                turn.updates = 0
            self.watches.append(watch := OptimizerWatch(optimizer, turn, None))
        watch.turn.models |= self._models.keys_holding(parameters_of(optimizer))
        guard_module_hooks(self._models)  # an optimizer has imported the compiler
        self._known[optimizer] = watch
        return watch

    # Updates. Calls nest: a scaler's step holds the optimizer's, a wrapper's the wrapped one's, and
    # a subclass's its parent's.

    def _wrapper_begins(self, watch: OptimizerWatch, wrapper: Any) -> None:
        watch.is_in_wrapper = True
        if not watch.is_updating:
            self._tell("wrapper_began", watch)
        if not any(hasattr(part, "param_groups") for part in vars(wrapper).values()):
            self._begin(watch, wrapper, None)  # it does the work itself

    def _wrapper_ended(self, watch: OptimizerWatch, wrapper: Any) -> None:
        watch.is_in_wrapper = False
        if watch.is_updating:
            self._update_ended(watch, wrapper)

    def _update_begins(self, watch: OptimizerWatch, optimizer: Any, has_closure: bool) -> None:
        if not watch.is_updating:
            watch.has_closure = has_closure
            watch.scaler = watch.scaler if watch.is_unscaled else None
        self._begin(watch, optimizer, None)
        if optimizer not in self._have_updated:
            self._have_updated.add(optimizer)
            wrapper = None if watch.is_in_wrapper else _calling_wrapper(optimizer)
            if wrapper is not None and "_optimizer_step_pre_hooks" not in vars(wrapper):
                self.interception.include(type(wrapper))
                watch.has_wrapper = True
        watch.is_unfinished = watch.has_wrapper and not watch.is_in_wrapper

    def _begin(self, watch: OptimizerWatch, optimizer: Any, scale: Scale) -> None:
        if not watch.is_updating:
            if watch.optimizer() is not optimizer:
                watch.optimizer = weakref.ref(optimizer)
                watch.last_ids = set(map(id, watch.parameters()))
            self._clock.update_began(watch.turn)
            watch.is_updating = self._has_updated = True
            self._tell("update_began", watch, scale)

    def _update_ended(self, watch: OptimizerWatch, optimizer: Any) -> None:
        if watch.is_in_wrapper:
            return
        if watch.is_updating:
            watch.is_updating = watch.is_unscaled = False
            self._clock.update_ended(watch.turn)
        if self.plan:
            self._tell("update_ended", watch)

    def step_ending(self, plan: Plan) -> None:
        clock, opted_in = self._clock, plan.selection.opted_in & _OF_UPDATES
        # A pass goes unseen while no gradient is due.
        trains = clock.passes or (clock.awaits_pass and clock.step_mode == "TRAIN")
        if trains and not self._has_updated and (opted_in or self._leaves_steps_without_update):
            self._owed = None if clock.is_stalled else self.plan
            may_come = self.watches or clock.passes
            for collection in ("gradients", *opted_in) if may_come else opted_in:
                plan.excuse(collection)

    def attempt_ending(self, failed: bool) -> None:
        if self._owed and not (failed or any(w.turn.has_ever_updated for w in self.watches)):
            lacking = self._owed.selection.opted_in & _OF_UPDATES
            if self.must_await_update and self._models.due(self._owed).gradients:
                lacking |= {"gradients"}
            if lacking:
                cause = "no optimizer has updated the model"
                self._session.report_gap("no update", f"{sorted(lacking)} stayed empty: {cause}")

    def any_step_ending(self) -> None:
        for watch in self.watches:
            if watch.is_unfinished and self.plan:
                self._tell("update_ended", watch)
        if self._has_updated:
            self._has_updated, self._owed = False, None

    def round_began(self) -> None:
        self.scaler_of_pass = None  # a backward pass that raised never ran its callbacks
        for watch in self.watches:
            watch.found_inf, watch.is_unfinished = [], False

    # Scalers

    def _note_scaler(self, scaler: GradScaler | None) -> None:
        capture = self._session.find(NonfiniteCapture)
        if capture and scaler is not None and scaler.is_enabled():
            capture.scales_loss = True

    def _scaled(self, scaler: GradScaler, outputs: Any, unscaled: Any) -> None:
        if self.on_scaling:
            self.on_scaling(unscaled)
        if scaler not in self._seen_scaling:
            self._seen_scaling.add(scaler)
            self._note_scaler(scaler)

        @never_compiled
        def reached(_: object) -> None:
            self.scaler_of_pass = scaler
            after_backward_pass(functools.partial(setattr, self, "scaler_of_pass", None), turns=3)

        if self.plan or self._clock.awaits_call:
            for output in leaves_of_type(outputs, torch.Tensor):
                if output.requires_grad:
                    output.register_hook(torch.utils.hooks.unserializable_hook(reached))  # type: ignore[no-untyped-call]

    def scale_of_pass(self) -> Scale:
        """The factor in the running backward pass. Compiled code scales its loss unseen."""
        for watch in () if self.scaler_of_pass else self.watches:
            if watch.scaler is not None and watch.scaler not in self._seen_scaling:
                return scale_of(watch.scaler)
        return scale_of(self.scaler_of_pass)

    def _unscaling(self, watch: OptimizerWatch, optimizer: Any, scaler: GradScaler) -> None:
        watch.scaler = scaler
        if not watch.is_updating:
            self._tell("unscaling", watch, scale_of(scaler))

    def _unscaled(self, watch: OptimizerWatch, optimizer: Any, scaler: GradScaler) -> None:
        if not watch.is_updating:
            watch.is_unscaled = True
            self._tell("unscaled", watch)

    def _scaler_steps(self, watch: OptimizerWatch, optimizer: Any, scaler: GradScaler) -> None:
        if watch.scaler is not scaler and scaler.is_enabled():
            watch.scaler = scaler
            self._note_scaler(scaler)
        self._begin(watch, optimizer, None if watch.is_unscaled else scale_of(scaler))

    def _scaler_stepped(self, watch: OptimizerWatch, optimizer: Any, scaler: GradScaler) -> None:
        if watch.is_updating:  # it skipped the update
            self._update_ended(watch, optimizer)
        state = scaler._per_optimizer_states.get(id(optimizer)) if scaler.is_enabled() else None
        watch.found_inf = list(state["found_inf_per_device"].values()) if state else []
        if watch.scaler is scaler:
            self._tell("scaler_stepped", watch)
