"""Checks of the hook's arguments."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

from tevent._store.write.options import COMPRESSIONS, StoreOptions
from tevent.config import _validators
from tevent.config._collection import Collection
from tevent.config._schedule import SaveConfig
from tevent.config._snapshot import WatchedList
from tevent.config._spelling import did_you_mean
from tevent.exceptions import SMDebugTypeError, SMDebugValueError


def choice(value: object, name: str, valid: Sequence[str]) -> str:
    if not isinstance(value, str) or value.strip().lower() not in valid:
        raise SMDebugValueError(f"{name} cannot be {value!r}{did_you_mean(value, valid)}")
    return value.strip().lower()


def _positive(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise SMDebugTypeError(f"{name} must be a number, not {value!r}")
    if not float(value) > 0:
        raise SMDebugValueError(f"{name} must be above zero, not {value!r}")
    return float(value)


def store_options(
    flush_seconds: object, max_buffer_bytes: object, compression: object, fsync: object
) -> StoreOptions:
    cap = _positive(max_buffer_bytes, "max_buffer_bytes")
    if math.isinf(cap):
        raise SMDebugValueError("max_buffer_bytes must be finite")
    codec = choice(compression or "none", "compression", (*COMPRESSIONS, "none"))
    return StoreOptions(
        _positive(flush_seconds, "flush_seconds"),
        int(cap),
        None if codec == "none" else codec,
        _validators.flag(fsync, "fsync"),
    )


def rule_specs(value: object) -> list[object]:
    """One rule, or several. Their faults show now, though they are bound at the first step."""
    specs = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    if specs:
        from tevent.rules._specs import check_spec

        for spec in specs:
            check_spec(spec)
    return specs


def save_config(value: object, name: str) -> SaveConfig:
    return SaveConfig() if value is None else SaveConfig.coerce(value)


def collection_name(value: object) -> str:
    name = value.name if isinstance(value, Collection) else value
    if not isinstance(name, str):
        raise SMDebugTypeError(f"a collection's name must be a string, not {value!r}")
    return name


def flattened(value: Any) -> Iterator[object]:
    """A lone item, or the items of lists nested to any depth."""
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        yield from () if value is None else (value,)
    else:
        for item in value:
            yield from flattened(item)


def collection_names(value: object, name: str) -> list[str]:
    return WatchedList(dict.fromkeys(map(collection_name, flattened(value))), collection_name)


def tensor_name(value: object) -> str:
    if not isinstance(value, str):
        raise SMDebugTypeError(f"a tensor's name must be a string, not {value!r}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise SMDebugValueError(f"the tensor name {value!r} is not valid Unicode") from None
    return str.__str__(value) if type(value) is not str else value
