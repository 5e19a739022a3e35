"""Reads numbers, flags, words and lists, as typed values or as the strings that people write.

`name` is what an error calls the setting.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tevent.config._spelling import did_you_mean, quoted
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

__all__ = ["choice", "flag", "listed", "mapping", "positive_number", "text", "whole_number"]

_FLAG_SPELLINGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _finite_number(value: object) -> int | float | None:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, str):
        try:
            return int(value)  # float() would round above 2**53
        except ValueError:
            pass
    try:
        number = float(value)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def whole_number(value: object, name: str, least: int = 0) -> int:
    number = _finite_number(value)
    if number is None or number != int(number) or number < least:
        raise SMDebugValueError(
            f"{name} must be a whole number, {least} or more, not {quoted(value)}"
        )
    return int(number)


def positive_number(value: object, name: str) -> float:
    number = _finite_number(value)
    if number is None or number <= 0:
        raise SMDebugValueError(f"{name} must be a number above 0, not {quoted(value)}")
    return number


def flag(value: object, name: str) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in _FLAG_SPELLINGS:
        hint = did_you_mean(value, ["true", "false"])
        raise SMDebugValueError(f"{name} cannot be {quoted(value)}{hint}")
    return _FLAG_SPELLINGS[spelling]


def choice(value: object, name: str, valid: Sequence[str]) -> str:
    """One of the lower-case words in `valid`."""
    if isinstance(value, str) and (word := value.strip().lower()) in valid:
        return word
    raise SMDebugValueError(f"{name} cannot be {quoted(value)}{did_you_mean(value, valid)}")


def text(value: object, name: str) -> str:
    """A string that is not blank, without the space around it."""
    if not isinstance(value, str) or not value.strip():
        raise SMDebugValueError(f"{name} must be a string that is not blank, not {quoted(value)}")
    return value.strip()


def listed(value: object) -> list[Any]:
    """The items of a sequence, a set or a comma-separated string. Anything else is one item."""
    if value is None:
        return []
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray | Mapping):
        return list(value)
    return [value]


def mapping(value: object, name: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise SMDebugTypeError(f"{name} must be a dict (a JSON object), not {quoted(value)}")
    return value
