"""The validators of every argument, file and rule parameter.

A validator is called as `validator(value, name)`. It returns the value as a plain Python type,
or raises an error that calls it `name`. Numbers, flags and lists may come as strings, as they do
from SageMaker and from a command line.
"""

from __future__ import annotations

import contextlib
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tevent.config._modes import ModeKeys, str_to_mode_keys
from tevent.config._patterns import checked_patterns, split_patterns
from tevent.config._spelling import did_you_mean, quoted
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

Validator = Callable[[Any, str], Any]

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _as_number(value: object) -> int | float | None:
    """A string or a NumPy number as an int if it is whole, else as a float. NaN is no number."""
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        if isinstance(value, str | numbers.Integral):
            with contextlib.suppress(ValueError):
                return int(value)  # float() would round above 2**53
        with contextlib.suppress(ValueError):
            if (number := float(value)) == number:
                return int(number) if number.is_integer() else number
    return None


def _numeric(kind: type, expected: str, **bounds: Any) -> Validator:
    """A validator of ints or floats within `bounds`, which are those of `msgspec.Meta`."""
    bounded: Any = Annotated[kind, Meta(**bounds)]

    def validate(value: object, name: str) -> Any:
        try:
            return msgspec.convert(_as_number(value), bounded)
        except msgspec.ValidationError:
            raise SMDebugValueError(f"{name} must be {expected}, not {quoted(value)}") from None

    return validate


whole_number = _numeric(int, "a whole number, 0 or more", ge=0)
count = _numeric(int, "a whole number, 1 or more", ge=1)
seed = _numeric(int, "a whole number below 2**32", ge=0, lt=2**32)  # NumPy takes no more
magnitude = _numeric(float, "a number, 0 or more", ge=0)
_positive = _numeric(float, "above zero", gt=0)
_finite = _numeric(float, "finite", le=sys.float_info.max)


def step_number(value: Any, name: str, least: int) -> int:
    """A training loop may count in a NumPy integer or a tensor, but not in text or floats."""
    try:
        number = operator.index(value)
    except TypeError:
        raise SMDebugTypeError(f"{name} must be a whole number, not {value!r}") from None
    if not least <= number < 2**62:
        raise SMDebugValueError(f"{name} must be {least} or more and fit 62 bits, not {number}")
    return number


def positive_number(value: object, name: str) -> float:
    if _as_number(value) is None and not isinstance(value, float):
        raise SMDebugTypeError(f"{name} must be a number, not {quoted(value)}")
    return float(_positive(value, name))


def byte_count(value: object, name: str) -> int:
    """A fraction of a byte is dropped, so that `0.1 * 2**30` will do."""
    return int(_finite(positive_number(value, name), name))


def flag(value: object, name: str) -> bool:
    """`value` as a bool; words such as "yes" count. An error calls it `name`."""
    word = str(value).strip().lower()
    return _FLAGS[word if word in _FLAGS else choice(value, name, ("true", "false"))]


def str2bool(v: object) -> bool:
    """smdebug's parser of a script's own flags, for argparse's `type`."""
    word = str(v).lower()
    return word in ("t", "y", "on") or (word not in ("f", "n", "off") and flag(v, "a flag"))


def choice(value: object, name: str, valid: Sequence[str]) -> str:
    """One of the lower-case words in `valid`."""
    if isinstance(value, str) and (word := value.strip().lower()) in valid:
        return word
    raise SMDebugValueError(f"{name} cannot be {quoted(value)}{did_you_mean(value, valid)}")


def text(value: object, name: str) -> str:
    """`value` as a string that is not blank, without the space around it. `name` is for errors."""
    if not isinstance(value, str) or not value.strip():
        raise SMDebugValueError(f"{name} must be a string that is not blank, not {quoted(value)}")
    return value.strip()


def mapping(value: object, name: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise SMDebugTypeError(f"{name} must be a dict (a JSON object), not {quoted(value)}")
    return value


def listed(value: object) -> list[Any]:
    """The items of a sequence, a set or a comma-separated string. Anything else is one item."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray | Mapping):
        return list(value)
    return [] if value is None else [value]


def flattened(value: Any) -> Iterator[Any]:
    """A lone item, or the items of lists nested to any depth. Strings are not split."""
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        yield from () if value is None else (value,)
    else:
        for item in value:
            yield from flattened(item)


def names(value: object, name: str) -> list[str]:
    """A list of names. An object that has a name, such as a collection, stands for it."""
    return [text(getattr(item, "name", item), f"each of {name}") for item in listed(value)]


def patterns(value: Any, name: str) -> list[str]:
    """A list of regexes. A string is split at the commas that are no part of a regex."""
    try:
        return checked_patterns(split_patterns(value) if isinstance(value, str) else value)
    except (SMDebugTypeError, SMDebugValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def mode(value: object, name: str) -> ModeKeys:
    """A mode, or its name."""
    return value if isinstance(value, ModeKeys) else str_to_mode_keys(str(value))


def tensor_name(value: object, only_selects: bool = False) -> str:
    """A name that Parquet can store, or any string if it `only_selects` tensors."""
    if not isinstance(value, str):
        raise SMDebugTypeError(f"a tensor's name must be a string, not {value!r}")
    try:
        value.encode()
    except UnicodeEncodeError:
        if not only_selects:
            raise SMDebugValueError(f"the tensor name {value!r} is not valid Unicode") from None
    return str.__str__(value) if type(value) is not str else value


# Types for the fields of a dataclass, such as a built-in rule. Each carries its validator.
Number = Annotated[float, _numeric(float, "a number")]
Magnitude = Annotated[float, magnitude]
OptionalMagnitude = Annotated[float | None, magnitude]
Percent = Annotated[float, _numeric(float, "a number from 0 to 100", ge=0, le=100)]
Share = Annotated[float, _numeric(float, "a number from 0 to 1", ge=0, le=1)]
Whole = Annotated[int, whole_number]
Count = Annotated[int, count]
OptionalCount = Annotated[int | None, count]
Several = Annotated[int, _numeric(int, "a whole number, 2 or more", ge=2)]
Text = Annotated[str, text]
Flag = Annotated[bool, flag]
Mode = Annotated[ModeKeys, mode]
Names = Annotated[Sequence[str] | None, names]
Patterns = Annotated[Sequence[str] | None, patterns]
