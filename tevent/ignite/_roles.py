"""Tells trainers from evaluators, which Ignite builds from one class."""

from __future__ import annotations

import dis
import gc
import inspect
import itertools
from collections.abc import Iterable
from typing import Any

from ignite.engine import Engine
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from tevent.config import ModeKeys


def stock_mode(engine: Engine) -> ModeKeys | None:
    """For the engines of `create_supervised_trainer` and `create_supervised_evaluator`."""
    name = getattr(engine._process_function, "__qualname__", "")
    if name.startswith("supervised_training_step"):
        return ModeKeys.TRAIN
    return ModeKeys.EVAL if name.startswith("supervised_evaluation_step") else None


def stock_period(engine: Engine) -> int | None:
    """The iterations to an update, for a trainer of `create_supervised_trainer`."""
    if stock_mode(engine) is not ModeKeys.TRAIN:
        return None
    arguments = inspect.getclosurevars(engine._process_function).nonlocals
    return arguments.get("gradient_accumulation_steps")


def calls_backward(engine: Engine) -> bool:
    """Whether the engine's own function does. One that calls it through another does not count."""
    code = getattr(inspect.unwrap(engine._process_function), "__code__", None)
    return code is not None and "backward" in code.co_names


def returns_loss(engine: Engine) -> bool:
    """Whether the engine's function, or the `output_transform` of a stock trainer, ends as in
    `return loss.item()`. Any other number may be one that should rise, such as a reward."""
    function = inspect.unwrap(engine._process_function)
    if stock_mode(engine):
        function = inspect.getclosurevars(function).nonlocals.get("output_transform")
    code = getattr(function, "__code__", None)
    steps = dis.get_instructions(code) if code else ()
    return any(
        step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        and following.opname == "RETURN_VALUE"
        and "loss" in str(step.argval).lower()
        for step, following in itertools.pairwise(filter(_may_change_value, steps))
    )


def _may_change_value(step: dis.Instruction) -> bool:
    if step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return step.argval not in ("item", "detach", "cpu", "float", "mean", "data")
    return step.opname not in ("PRECALL", "CALL", "CALL_METHOD", "CALL_FUNCTION")


def runs_long(engine: Engine) -> bool:
    """Whether it has several epochs or was resumed, unlike an evaluator at its first iteration."""
    return (engine.state.max_epochs or 1) > 1 or engine.state.iteration > 1


def have_optimizer(models: Iterable[Any]) -> bool:
    """Looks through the whole heap, since an optimizer shows itself only when it first updates."""
    own = {id(parameter) for model in models for parameter in model.parameters()}
    objects = gc.get_objects() if own else []
    return any(
        not own.isdisjoint(map(id, group["params"]))
        for each in objects
        if Optimizer in type(each).__mro__
        for group in vars(each).get("param_groups", ())
    )


def _writes(models: Iterable[Any]) -> list[tuple[int, int | None]]:
    parameters = (p for model in models for p in model.parameters() if p.requires_grad)
    return [(p._version, None if p.grad is None else p.grad._version) for p in parameters]


class Observation:
    """Looks at what one iteration does, for an engine that has given no other sign."""

    def __init__(self, models: Iterable[Any]) -> None:
        self._models, self._writes_before, self._has_updated = models, _writes(models), False
        self.remove = register_optimizer_step_post_hook(self._updated).remove

    def _updated(self, *_: object) -> None:
        self._has_updated = True

    def mode(self) -> ModeKeys | None:
        if self._has_updated or _writes(self._models) != self._writes_before:
            return ModeKeys.TRAIN
        return ModeKeys.EVAL if {model.training for model in self._models} == {False} else None
