"""What the adapters of training libraries share: their metrics, their steps and their stops."""

from __future__ import annotations

import contextlib
import enum
import functools
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from tevent._core.recorder import Request
from tevent._session.counters import EVAL, GLOBAL, TRAIN, TRAIN_STEP, counters_of_state
from tevent._session.nested import named_leaves
from tevent._session.resuming import stored_counters, stored_step
from tevent.config import CollectionKeys
from tevent.config._naming import names_a_loss
from tevent.exceptions import SMDebugError, SMDebugTypeError
from tevent.hook import Hook
from tevent.hook._watching import Recipe

_FLUSH_SECONDS = 10.0
_LOSS = "loss_output"


def _is_series(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, numbers.Number) for item in value)


def _numeric_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The numbers and tensors in `value`. A list of numbers is one tensor."""
    if isinstance(value, Mapping | tuple | list) and not _is_series(value):
        keys = value if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
        children = value.values() if isinstance(value, Mapping) else value
        for key, child in zip(keys, children, strict=True):
            yield from _numeric_leaves(f"{name}.{key}", child)
    elif _is_series(value):
        yield name, value
    else:
        for path, leaf in named_leaves(value, (name,)):
            if not isinstance(leaf, str) and (_is_number(leaf) or hasattr(leaf, "shape")):
                yield path, leaf


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0


def callers() -> Iterator[FrameType]:
    """The running frames, from the innermost. They show what a trainer tells no callback."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


class TrainerLink:
    """What the adapter of a training library, which owns the loop, asks of a hook.

    Args:
        hook: Any hook.

    Example:
        >>> import tevent
        >>> with tevent.Hook("runs/trainer") as hook:
        ...     link = TrainerLink(hook)
        ...     link.training_began()
        ...     hook.begin_step()
        ...     link.record_metric("eval/accuracy", 0.9)
        ...     link.training_completed()
    """

    def __init__(self, hook: Hook) -> None:
        self._hook = hook  # and none of its parts, so that a pickled link gets an inert copy
        self._offered: dict[str, Any] = {}

    @property
    def raises_stop(self) -> bool:
        """Whether a step raises `StopTraining`. Set it to False if the trainer ends its loop."""
        return self._hook._stop.raises

    @raises_stop.setter
    def raises_stop(self, raises: bool) -> None:
        self._hook._stop.raises = raises

    @property
    def is_watching(self) -> bool:
        """Whether the hook is one of `tevent.watch`."""
        return bool(self._hook.session.planner.selection.watched)

    def watches(self, model: Any) -> bool:
        """Whether it is such a hook, and records a trainer's model, a part of it, or its holder.

        Args:
            model: A PyTorch module.
        """
        models = self._hook.session.models
        if not (self.is_watching and hasattr(model, "modules")):
            return False
        parts = (part for each in models if hasattr(each, "modules") for part in each.modules())
        return any(part in models for part in model.modules()) or any(p is model for p in parts)

    def take_over(
        self,
        is_between_steps: Callable[[], bool] | None = None,
        is_accumulating: Callable[[], bool] | None = None,
        gives_loss: bool = True,
    ) -> None:
        """From now on the adapter names the steps, and ends the loop for a stop.

        Args:
            is_between_steps: As for `Clock`.
            is_accumulating: Likewise.
            gives_loss: Whether the adapter records the loss, in place of what `watch` would find.
        """
        session, clock = self._hook.session, self._hook.session.clock
        clock.explicit, self.raises_stop = True, False
        clock.is_between_steps, clock.is_accumulating = is_between_steps, is_accumulating
        session.loss_is_given = gives_loss and self.is_watching

    def hand_back(self) -> None:
        """The trainer's loop has ended, so calls count steps again. For `watch` they give modes."""
        session, clock = self._hook.session, self._hook.session.clock
        clock.is_between_steps = clock.is_accumulating = None
        clock.explicit = session.loss_is_given = False
        if self.is_watching:
            clock.named_mode = None

    def hand_over(self) -> Callable[[list[Any]], None]:
        """Leaves the run of `tevent.watch` to the processes that the trainer is about to start.

        Returns:
            What each of them calls with its models, which opens its fork or copy of the hook.
        """
        recipe = self._hook.session.find(Recipe)
        assert recipe
        self._hook.session.give_way()
        return functools.partial(recipe.revive, self._hook)

    def record_loss(self, loss: Any, index: int = 0) -> None:
        """Records a batch's loss as `loss_output_<index>`, which each micro-batch repeats.

        Args:
            loss: A tensor of one number.
            index: Tells a batch's losses apart, such as a GAN's.
        """
        session = self._hook.session
        count = session.layer_counts.get(_LOSS, 0)  # a registered module may have this name too
        session.layer_counts[_LOSS] = count + index
        session.record_result("loss", loss)
        session.layer_counts[_LOSS] = count

    def all_ranks_stop(self) -> bool:
        """Whether to leave the loop now. Call it on every rank after each training iteration, with
        `raises_stop` off. All ranks then get True at the same one."""
        return self._hook._stop.all_ranks_stop()

    def training_began(self) -> None:
        """From now on, a job that gets a signal has failed unless `training_completed` follows."""
        self._hook.session.notice.trainer_began()

    def training_completed(self) -> None:
        """The trainer has run all of its steps, so no earlier signal cut it short."""
        self._hook.session.notice.trainer_reached_its_end()

    def resume_at(self, train_step: int, updates: int | None = None) -> bool:
        """Tells the hook the coming TRAIN step.

        Args:
            train_step: The number of training steps that the trainer has behind it.
            updates: How many of them updated, for a run that does not show it. By default all.

        Returns:
            False, with nothing changed, if that goes back past steps of other modes to a step that
            has no rows, since the global step is then unknown.
        """
        session = self._hook.session
        now = session.clock.counters
        lead = train_step - (now[TRAIN] + 1)
        counters = self._stored_counters(train_step) if lead < 0 else None
        if counters is None:
            if lead < 0 and now[GLOBAL] != now[TRAIN]:
                return False
            counters = {**now, GLOBAL: now[GLOBAL] + lead, TRAIN: train_step - 1}
            if lead:
                counters[TRAIN_STEP] = train_step if updates is None else updates
        self._load(counters)
        return True

    def resume_from(self, state: Mapping[str, Any]) -> None:
        """As `Hook.load_state_dict`, but it keeps the evaluations between the checkpoint and the
        next training step, since no trainer repeats those.

        Args:
            state: What `Hook.state_dict` returned.
        """
        counters, now = counters_of_state(state), self._hook.session.clock.counters
        last = counters[TRAIN]
        if now[TRAIN] < 0 <= last:  # the checkpoint is another run's, so this one's steps are added
            for mode in GLOBAL, EVAL, "PREDICT":
                counters[mode] += now[mode] + 1
        elif 0 <= last <= now[TRAIN]:
            later = now if last == now[TRAIN] else self._stored_counters(last + 1)
            if later and later[GLOBAL] > counters[GLOBAL]:
                counters = {**later, TRAIN_STEP: counters[TRAIN_STEP]}
        self._load(counters)

    def step_of(self, name: str, count: int) -> int:
        """The TRAIN step at which the run shows a trainer's count, or else the one after its last.

        Args:
            name: The scalar that holds the count, without `scalar/`.
            count: Its value.
        """
        session = self._hook.session
        with contextlib.suppress(SMDebugError, OSError):  # the store may be away
            if (step := stored_step(session.attempt.folder, f"scalar/{name}", count)) is not None:
                return step
        return session.clock.counters[TRAIN] + 1

    def _stored_counters(self, train_step: int) -> dict[str, int] | None:
        session = self._hook.session
        session.flush(_FLUSH_SECONDS)
        with contextlib.suppress(SMDebugError, OSError):  # the store may be away
            return stored_counters(session.attempt.folder, train_step, session.clock.counters)
        return None

    def _load(self, counters: dict[str, int]) -> None:
        session, now = self._hook.session, self._hook.session.clock.counters
        has_trained = now[TRAIN] != session.attempt.earlier_counters()[TRAIN]
        if session.clock.has_stepped and not has_trained and counters[GLOBAL] < now[GLOBAL]:
            session.report_gap(
                "early evaluation",
                "the evaluation before training is hidden with the abandoned steps, since the "
                f"trainer goes back to TRAIN step {counters[TRAIN] + 1}",
            )
        session.load_counters(counters)

    @property
    def updates(self) -> int:
        """The `train_step` of the coming step. A trainer that counts its updates may set it."""
        return self._hook.session.clock.counters[TRAIN_STEP]

    @updates.setter
    def updates(self, count: int) -> None:
        clock = self._hook.session.clock
        clock.counters, clock.sees_updates = {**clock.counters, TRAIN_STEP: count}, True

    def offer_config(self, arguments: Mapping[str, Any]) -> None:
        """Adds a trainer's settings to `hook.config`, where the script's own keys win.

        Args:
            arguments: Only numbers, flags and enums are taken, since a string may hold a secret.
        """
        if self._hook.session.attempt.begun:  # the run has its config
            return
        config = self._hook.config
        for key, value in arguments.items():
            is_free = key not in config or (key, config[key]) in self._offered.items()
            if is_free and isinstance(value, enum.Enum | int | float):
                plain = value.value if isinstance(value, enum.Enum) else value
                config[key] = self._offered[key] = plain

    def record_metric(self, name: str, value: Any) -> None:
        """Records a metric whatever the schedules say.

        Args:
            name: A number is stored as `scalar/<name>`, and a tensor as `metrics/<name>`.
            value: A number, a tensor, or dicts and lists of them.
        """
        for path, leaf in _numeric_leaves(name, value):
            if _is_number(leaf):
                self._record_number(path, leaf)
            elif self._hook.session.plan_for_saving():
                self._hook.session.planner.enrol(f"metrics/{path}", (CollectionKeys.METRICS,))
                request = Request(f"metrics/{path}", "custom", keep=True, loss=names_a_loss(path))
                self._hook.session.sink.record(request, leaf)

    def record_output(self, name: str, value: Any) -> None:
        """Records what a step's function returned: numbers always, and tensors when they are due.

        Args:
            name: A number is stored as `scalar/<name>`, and a tensor as `<name>`.
            value: A number, a tensor, or dicts and lists of them.
        """
        for path, leaf in _numeric_leaves(name, value):
            if _is_number(leaf):
                self._record_number(path, leaf)
            elif (plan := self._hook.session.step_plan) and (
                request := plan.request(path, "output")
            ):
                self._hook.session.sink.record(request, leaf)

    def _record_number(self, name: str, value: Any) -> None:
        try:
            self._hook.save_scalar(name, value)
        except SMDebugTypeError as error:  # the script did not hand it over, so must not fail
            self._hook.session.sink.skip(f"scalar/{name}", error)
