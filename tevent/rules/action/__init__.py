"""What a rule does when it fires."""

from __future__ import annotations

import json
import math
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tevent._logging import get_logger
from tevent._modes import step_words
from tevent.config import _validators
from tevent.config._spelling import did_you_mean, quoted
from tevent.exceptions import (
    SMDebugRuntimeError,
    SMDebugTypeError,
    SMDebugValueError,
    StopTraining,
    TeventWarning,
)
from tevent.rules.action._messages import Send, sender
from tevent.trials import Trial
from tevent.trials._run import Firing
from tevent.trials.trial import run_of

__all__ = ["Actions"]

_RETRY_SECONDS = 30
_KEYS = {
    "log": (),
    # smdebug finds the job by this prefix. Here the job is the one that writes the run.
    "stoptraining": ("training_job_prefix",),
    **dict.fromkeys(("webhook", "email", "sms"), ("endpoint", "min_interval")),
}


def headline(firing: Firing) -> str:
    """A firing in one line, as logs and messages show it."""
    step = f" at {step_words(firing.step, firing.train_step)}" if firing.step >= 0 else ""
    worker = f" on {firing.worker}" if firing.worker else ""
    return f"{firing.rule} fired{step}{worker}: {firing.message}".removesuffix(": ")


def log(firing: Firing) -> None:
    """The action "log"."""
    get_logger().warning("%s", headline(firing))


def _stop(firing: Firing) -> None:
    """The action "stoptraining". A user's callable asks for a stop in the same way."""
    raise StopTraining(firing.message, firing.step, firing.train_step)


@dataclass(repr=False)  # a webhook's address is a secret
class _Action:
    label: str
    function: Callable[[Firing], object] | None = None
    send: Send | None = None
    interval: float = 0
    """The fewest seconds between two messages."""
    not_before: float = -math.inf


def _from_mapping(spec: Mapping[str, Any]) -> _Action:
    # smdebug lower-cases the whole string. Endpoints keep their case here.
    options = {str(key).lower(): value for key, value in spec.items()}
    name = _validators.choice(options.pop("name", None), "an action's name", list(_KEYS))
    if name == "webhook" and "url" in options:
        options["endpoint"] = options.pop("url")
    for key in options:
        if key not in _KEYS[name]:
            hint = did_you_mean(key, _KEYS[name])
            raise SMDebugValueError(f"the action {name} has no key {quoted(key)}{hint}")
    if name in ("log", "stoptraining"):
        return _Action(name, log if name == "log" else _stop)
    endpoint = _validators.text(options.get("endpoint"), f"the endpoint of the action {name}")
    interval = _validators.magnitude(options.get("min_interval", 600), "min_interval")
    label, send = sender(name, endpoint)
    return _Action(label, send=send, interval=interval)


def _parsed(spec: object) -> list[_Action]:
    if isinstance(spec, str):
        text = spec.strip()
        if text.startswith(("{", "[")):
            return _parsed(json.loads(text))
        if text.lower().startswith(("http://", "https://")):
            return _parsed({"name": "webhook", "endpoint": text})
        return _parsed({"name": text} if text else None)
    if isinstance(spec, Mapping):
        return [_from_mapping(spec)]
    if isinstance(spec, list | tuple):
        return [action for item in spec for action in _parsed(item)]
    if callable(spec):
        return [_Action(getattr(spec, "__qualname__", type(spec).__name__), spec)]
    if spec is None:
        return []
    raise SMDebugTypeError(f"an action is a name, a URL, a dict or a callable, not {quoted(spec)}")


class Actions:
    """What a rule does at each step at which it fires. A rule builds its own from `action_str`.

    An action that fails gives one `TeventWarning`, and does not hold up the others.

    Args:
        actions_str: One action, a list of them, or either in JSON. An action is `"log"`;
            `"stoptraining"`; a callable, which is given the `Firing`; a webhook's URL; or a dict
            with a "name" of "webhook", "email" or "sms", an "endpoint", and optionally
            "min_interval", the fewest seconds between two messages (600).
        rule_name: The rule to name in messages.

    Raises:
        SMDebugValueError: An action or one of its keys is unknown, or an endpoint is malformed.

    Example:
        >>> Actions(lambda firing: print(firing.message), "MyRule").invoke("the loss is flat")
        the loss is flat
    """

    def __init__(self, actions_str: object = "", rule_name: str = "") -> None:
        self._rule_name, self._runs = rule_name, 0
        self._actions: list[_Action] = []
        self._add(actions_str)
        self._bind(None)

    def invoke(self, message: str = "") -> None:
        """Runs the actions now, for a firing at no particular step.

        Args:
            message: What to say.

        Example:
            >>> Actions("log", "MyRule").invoke("the loss is flat")  # doctest: +SKIP
        """
        self._run(Firing(self._rule_name, -1, None, None, None, None, message))

    def _add(self, spec: object) -> None:
        try:
            self._actions += _parsed(spec)
        except json.JSONDecodeError as error:
            error.args = (f"the actions of {self._rule_name} are not valid JSON: {error}",)
            error.doc = ""  # which may hold a webhook's address
            raise
        # A stop goes first, so that it does not wait for a slow message.
        self._actions.sort(key=lambda action: action.function is not _stop)

    def _bind(self, trial: Trial | None) -> None:
        """Forgets what was done for an earlier run."""
        self._trial = trial
        self._failed: dict[str, str] = {}
        """The last error of each action that has failed, by its label."""
        self._stopped_attempt: int | None = None
        for action in self._actions:
            action.not_before = -math.inf

    def _run(self, firing: Firing, logs: bool = True) -> None:
        """Runs every action, and then warns of each one that has failed for the first time."""
        self._runs += 1
        news = []
        for action in self._actions:
            try:
                if action.send and time.monotonic() >= action.not_before:
                    self._send(action, action.send, firing)
                elif action.function and (logs or action.function is not log):
                    self._call(action.function, firing)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                if action.label not in self._failed:
                    news.append(f"the action {action.label} of {self._rule_name} failed: {cause}")
                self._failed[action.label] = cause
        for message in news:
            warnings.warn(message, TeventWarning, stacklevel=2)

    def _send(self, action: _Action, send: Send, firing: Firing) -> None:
        pause = min(action.interval, _RETRY_SECONDS)
        try:
            url = None if self._trial is None else run_of(self._trial).url
            send(firing, url, headline(firing) + (f" ({url})" if url else ""))
            pause = action.interval
        finally:
            action.not_before = time.monotonic() + pause

    def _call(self, function: Callable[[Firing], object], firing: Firing) -> None:
        try:
            function(firing)
        except StopTraining as stop:
            self._request_stop(replace(firing, message=stop.reason))

    def _request_stop(self, firing: Firing) -> None:
        if self._trial is None:
            raise SMDebugRuntimeError("there is no run to stop: the rule has no trial")
        run = run_of(self._trial)
        attempt, starts = run.newest_attempt, [writer.start for writer in run.writers.values()]
        first_step = min((s.first_step for s in starts if s.attempt == attempt), default=0)
        # What an earlier attempt recorded is no reason to stop this one.
        if attempt != self._stopped_attempt and not 0 <= firing.step < first_step:
            run.request_stop(headline(firing))
            self._stopped_attempt = attempt
