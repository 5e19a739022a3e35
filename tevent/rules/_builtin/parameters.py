"""The types of the built-in rules' parameters. Each carries the function that reads a value, which
may be a string."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Annotated, Any

from tevent.config import _validators
from tevent.config._modes import ModeKeys, str_to_mode_keys
from tevent.config._patterns import checked_patterns, split_patterns
from tevent.config._spelling import quoted
from tevent.exceptions import SMDebugValueError


def number(value: object, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    read = math.nan
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            read = float(value)
        except ValueError:
            read = math.nan
    if not least <= read <= most:
        bounds = f" from {least:g} to {most:g}" if most < math.inf else f", {least:g} or more"
        raise SMDebugValueError(
            f"{name} must be a number{bounds if least > -math.inf else ''}, not {quoted(value)}"
        )
    return read


at_least_zero = functools.partial(number, least=0)


def _names(value: object, name: str) -> list[str]:
    return [
        _validators.text(getattr(item, "name", item), name) for item in _validators.listed(value)
    ]


def _patterns(value: Any, name: str) -> list[str]:
    return checked_patterns(split_patterns(value) if isinstance(value, str) else value)


def _mode(value: object, name: str) -> ModeKeys:
    return value if isinstance(value, ModeKeys) else str_to_mode_keys(str(value))


Number = Annotated[float, number]
Magnitude = Annotated[float, at_least_zero]
OptionalMagnitude = Annotated[float | None, at_least_zero]
Percent = Annotated[float, functools.partial(number, least=0, most=100)]
Share = Annotated[float, functools.partial(number, least=0, most=1)]
Whole = Annotated[int, _validators.whole_number]
Count = Annotated[int, functools.partial(_validators.whole_number, least=1)]
OptionalCount = Annotated[int | None, functools.partial(_validators.whole_number, least=1)]
Several = Annotated[int, functools.partial(_validators.whole_number, least=2)]
Text = Annotated[str, _validators.text]
Flag = Annotated[bool, _validators.flag]
Mode = Annotated[ModeKeys, _mode]
Names = Annotated[Sequence[str] | None, _names]
Patterns = Annotated[Sequence[str] | None, _patterns]
