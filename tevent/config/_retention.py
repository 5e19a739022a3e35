"""What a user may give as `retention`."""

from __future__ import annotations

import datetime
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tevent.config import _validators
from tevent.config._spelling import did_you_mean, quoted
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

_QUANTITY = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", re.IGNORECASE)
_BYTES = {"b": 1} | {
    f"{prefix}{binary}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for binary, base in (("", 1000), ("i", 1024))
}
# A bare "m" could be minutes, months or megabytes.
_SECONDS = {
    unit: seconds
    for units, seconds in (
        ("s sec second seconds", 1),
        ("min minute minutes", 60),
        ("h hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    )
    for unit in units.split()
}
_SIZE, _AGE = 'a size such as "10GB"', 'an age such as "7d", "12h" or "30min"'


@dataclass(frozen=True)
class Retention:
    """How much of a run to keep. None sets no limit."""

    size: float | None = None
    """In bytes."""
    age: float | None = None
    """In seconds before the run's last row."""
    value_steps: int | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())


def _quantity(value: object, name: str, units: Mapping[str, int], expected: str) -> float:
    """A number in a text needs a unit, since a limit that is too low deletes data."""
    if isinstance(value, str):
        if not (match := _QUANTITY.fullmatch(value)) or match[2].lower() not in units:
            raise SMDebugValueError(f"{name} must be {expected}, not {quoted(value)}")
        value = float(match[1]) * units[match[2].lower()]
    return _validators.positive_number(value, name)


def size(value: object, name: str) -> float:
    return _quantity(value, name, _BYTES, _SIZE)


def age(value: object, name: str) -> float:
    seconds = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    return _quantity(seconds, name, _SECONDS, _AGE)


_LIMITS = {"size": size, "age": age, "value_steps": _validators.count}


def checked_retention(value: object, name: str = "retention") -> Retention:
    if value is None or isinstance(value, Retention):
        return value or Retention()
    if isinstance(value, datetime.timedelta):
        return Retention(age=age(value, name))
    if isinstance(value, str):
        amount = _quantity(value, name, _BYTES | _SECONDS, f"{_SIZE}, or {_AGE}")
        return Retention(amount) if value.strip()[-1] in "bB" else Retention(age=amount)
    if not isinstance(value, Mapping):
        raise SMDebugTypeError(
            f"{name} is {_SIZE}, {_AGE}, or a dict with size, age or value_steps; "
            f"not {quoted(value)}"
        )
    for key in value.keys() - _LIMITS.keys():
        raise SMDebugValueError(f"{name} has no limit {quoted(key)}{did_you_mean(key, _LIMITS)}")
    given = {key: limit for key, limit in value.items() if limit is not None}
    return Retention(
        **{key: _LIMITS[key](limit, f"{name}'s {key}") for key, limit in given.items()}
    )
