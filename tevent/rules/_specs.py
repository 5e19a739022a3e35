"""Makes a rule from what a hook's `rules`, a configuration file or `--rule` holds."""

from __future__ import annotations

import importlib.util
import inspect
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tevent.config._spelling import did_you_mean, quoted
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.rules._builtin.base import BUILT_IN, BuiltIn
from tevent.rules.rule import Rule
from tevent.trials import Trial

_SPEC = re.compile(r"(?P<name>[^=]*?\.py:\w+|[^:]*)(?::(?P<parameters>.*))?", re.DOTALL)
_NEXT_KEY = re.compile(r",(?=\s*\w+\s*=)")  # any other comma is a part of a value
_ACTION_KEY = re.compile(r"(?<![?&\w])action(s|_str)?\s*=")


def _split(spec: str) -> tuple[str, dict[str, Any]]:
    """The name and the parameters in `NAME:key=value,key=value`."""
    match = _SPEC.fullmatch(spec.strip())
    assert match  # the pattern matches every string
    parameters: dict[str, Any] = {}
    for pair in filter(str.strip, _NEXT_KEY.split(match["parameters"] or "")):
        key, equals, value = (part.strip() for part in pair.partition("="))
        # An action without a comma before it would become a part of another value. Values are
        # shown and stored, and an action may hold a webhook's secret, so that is refused.
        is_pair = equals and key.isidentifier() and not _ACTION_KEY.search(value)
        if not is_pair or key in parameters:
            problem = f"gives {key} twice" if is_pair else "must read NAME:key=value,key=value"
            raise SMDebugValueError(f"the rule {quoted(spec)} {problem}")
        parameters[key] = value
    return match["name"].strip(), parameters


def _module_from(path: Path) -> Any:
    """Imports a file, once."""
    name = f"_tevent_rules_{abs(hash(path.resolve()))}"
    if name not in sys.modules:
        if not path.is_file():
            raise SMDebugValueError(f"there is no file {path}")
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader  # as for any .py file
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _class_named(name: object) -> type[Rule]:
    if not isinstance(name, str):
        raise SMDebugValueError(f'a rule needs a "name", which is a string, not {quoted(name)}')
    if name in BUILT_IN:
        return BUILT_IN[name]
    home, separator, attribute = name.rpartition(":" if ".py:" in name else ".")
    if not home or (separator == "." and "/" in name and attribute != "py") or "://" in name:
        raise SMDebugValueError(f"there is no rule {quoted(name)}{did_you_mean(name, BUILT_IN)}")
    if attribute == "py":
        raise SMDebugValueError(f"name a class in that file, as in {name}:MyRule")
    module = _module_from(Path(home)) if separator == ":" else importlib.import_module(home)
    rules = {n: k for n, k in vars(module).items() if isinstance(k, type) and issubclass(k, Rule)}
    if attribute not in rules:
        hint = did_you_mean(attribute, rules)
        raise SMDebugValueError(f"{home} has no rule {quoted(attribute)}{hint}")
    return rules[attribute]


def _resolved(spec: object) -> tuple[type[Rule], dict[str, Any]]:
    """The class, and the keywords to call it with."""
    given: dict[str, Any] = {}
    if isinstance(spec, type) and issubclass(spec, Rule):
        kind = spec
    elif isinstance(spec, str):
        name, given = _split(spec)
        kind = _class_named(name)
    elif isinstance(spec, Mapping):
        given = dict(spec)
        kind = _class_named(given.pop("name", None))
    else:
        raise SMDebugTypeError(
            f"a rule is a Rule, its class, its name or a dict, not {quoted(spec)}"
        )
    if inspect.isabstract(kind):
        raise SMDebugTypeError(f"{kind.__name__} does not implement invoke_at_step")

    taken = list(inspect.signature(kind).parameters.values())
    if not taken:
        raise SMDebugTypeError(f"{kind.__name__} must take the trial as its first argument")
    keys = [p.name for p in taken[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    for alias in {"action", "actions"}.intersection(given).difference(keys):
        given["action_str"] = given.pop(alias)
    for key in given if taken[-1].kind is not taken[-1].VAR_KEYWORD else ():
        if key not in keys:
            hint = did_you_mean(key, keys)
            raise SMDebugValueError(f"{kind.__name__} has no parameter {quoted(key)}{hint}")
    for needed in (p.name for p in taken if p.name in keys and p.default is p.empty):
        if needed == "action_str":
            given.setdefault(needed, "")
        elif needed not in given:
            raise SMDebugValueError(f"{kind.__name__} needs the parameter {needed}")
    return kind, given


def check_spec(spec: object) -> None:
    """Raises what `rule_from` would, as far as that can be told without a trial."""
    if not isinstance(spec, Rule):
        kind, given = _resolved(spec)
        if issubclass(kind, BuiltIn):  # a custom rule's constructor may use its trial
            kind(None, **given)  # type: ignore[arg-type]


def rule_from(spec: object, trial: Trial) -> Rule:
    """Makes a rule for this trial.

    `spec` is a rule's class, `"NAME:key=value,key=value"`, or a mapping of "name" and parameters.
    NAME may be `module.Class` or `file.py:Class`. A `spec` that is a rule already is reset, and
    moved to the trial.
    """
    if isinstance(spec, Rule):
        spec._bind_trial(trial)
        return spec
    kind, given = _resolved(spec)
    return kind(trial, **given)
