"""What a rule does when it fires."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from tevent.config import _validators
from tevent.config._spelling import did_you_mean, quoted
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning
from tevent.rules.action._local import Action, Call, Log, StopTraining
from tevent.rules.action._messages import SnsMessage, Webhook
from tevent.trials import Trial
from tevent.trials._run import Firing

__all__ = ["Actions"]

_MESSAGE_KEYS = ("endpoint", "min_interval")
_KINDS: dict[str, tuple[Callable[..., Action], tuple[str, ...]]] = {
    "log": (Log, ()),
    "stoptraining": (StopTraining, ("training_job_prefix",)),
    "webhook": (Webhook, _MESSAGE_KEYS),
    "email": (SnsMessage, _MESSAGE_KEYS),
    "sms": (SnsMessage, _MESSAGE_KEYS),
}


def _from_mapping(spec: Mapping[str, Any]) -> Action:
    # smdebug lower-cases the whole string. Endpoints keep their case here.
    options = {str(key).lower(): value for key, value in spec.items()}
    name = _validators.choice(options.pop("name", None), "an action's name", list(_KINDS))
    kind, keys = _KINDS[name]
    if name == "webhook" and "url" in options:
        options["endpoint"] = options.pop("url")
    for key in options:
        if key not in keys:
            raise SMDebugValueError(
                f"the action {name} has no key {quoted(key)}{did_you_mean(key, keys)}"
            )
    return kind(name, **options)


def _parsed(spec: object) -> list[Action]:
    if isinstance(spec, str):
        text = spec.strip()
        if text.startswith(("{", "[")):
            return _parsed(json.loads(text))
        if text.lower().startswith(("http://", "https://")):
            return [Webhook("webhook", text)]
        return [_from_mapping({"name": text})] if text else []
    if isinstance(spec, Mapping):
        return [_from_mapping(spec)]
    if isinstance(spec, list | tuple):
        return [action for item in spec for action in _parsed(item)]
    if callable(spec):
        return [Call(spec)]
    if spec is None:
        return []
    raise SMDebugTypeError(f"an action is a name, a URL, a dict or a callable, not {quoted(spec)}")


class Actions:
    """`actions_str` is a name, a URL, a dict, a callable, a list of those, or the same in JSON."""

    def __init__(self, actions_str: object = "", rule_name: str = "") -> None:
        self._rule_name = rule_name
        self._actions: list[Action] = []
        self._trial: Trial | None = None
        self._failed: dict[str, str] = {}
        self._runs = 0
        self._add(actions_str)

    def _add(self, spec: object) -> None:
        try:
            self._actions += _parsed(spec)
        except json.JSONDecodeError as error:
            error.args = (f"the actions of {self._rule_name} are not valid JSON: {error}",)
            error.doc = ""  # which may hold a webhook's address
            raise
        # A stop does not wait for a slow message.
        self._actions.sort(key=lambda action: not isinstance(action, StopTraining))

    def _bind(self, trial: Trial | None) -> None:
        self._trial, self._failed = trial, {}
        for action in self._actions:
            action.reset()

    def invoke(self, message: str = "") -> None:
        """For a rule that sends a message of its own."""
        self._run(Firing(self._rule_name, -1, None, None, None, None, message))

    def _run(self, firing: Firing, notable: bool = True) -> None:
        """Runs every action, and then warns of each one that has failed for the first time."""
        self._runs += 1
        news = []
        for action in self._actions:
            try:
                action.run(firing, self._trial, notable)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                if action.label not in self._failed:
                    news.append(f"the action {action.label} of {self._rule_name} failed: {cause}")
                self._failed[action.label] = cause
        for message in news:
            warnings.warn(message, TeventWarning, stacklevel=2)
