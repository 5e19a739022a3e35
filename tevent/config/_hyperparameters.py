"""Turns a hook's `config`, in whatever form a script keeps it, into plain JSON."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import inspect
import json
import math
import numbers
import os
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

from tevent.exceptions import SMDebugTypeError, SMDebugValueError

MOST_BYTES = 256 << 10
"""Of JSON. A reader loads each writer's copy when it opens the run."""
_MOST_LEVELS, _MOST_ARRAY_ELEMENTS, _DESCRIPTION_LENGTH = 32, 1024, 200
_TOO_LARGE = f"a config may take {MOST_BYTES >> 10} KiB as JSON; save_tensor() stores data"


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The contents of a record. A class's own export comes first, since it may hide secrets."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type) or hasattr(value, "shape"):
        return None
    for export in ("to_dict", "model_dump", "_asdict"):
        if hasattr(type(value), export) and isinstance(found := getattr(value, export)(), Mapping):
            return found
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if fields := getattr(type(value), "__attrs_attrs__", None):
        return {field.name: getattr(value, field.name, None) for field in fields}
    return None


def _attributes(value: object) -> dict[str, Any]:
    """For a class, an object or a module that only holds settings."""
    found = {name: getattr(value, name, None) for name in dir(value) if not name.startswith("_")}
    return {
        name: item
        for name, item in found.items()
        if not (inspect.isroutine(item) or inspect.ismodule(item))
    }


def _described(value: Any) -> str:
    """The same in each run, so that two configs compare: it has no memory address."""
    if isinstance(value, type) or inspect.isroutine(value):
        return str(getattr(value, "__qualname__", type(value).__name__))
    text = str(value)
    return type(value).__name__ if " at 0x" in text or len(text) > _DESCRIPTION_LENGTH else text


class _Converter:
    """Counts the bytes as it goes, so that it gives up early on a whole data set."""

    def __init__(self, room: int) -> None:
        self.room = room

    def _entry(self, fields: Mapping[Any, Any], key: Any, path: tuple[str, ...]) -> tuple[str, Any]:
        name = self._value(key, path)
        name = name if isinstance(name, str) else json.dumps(name)
        path = (*path, name)
        try:
            return name, self._value(fields[key], path)
        except SMDebugValueError:
            raise
        except Exception as error:
            raise self._error(path, f"reading it raised {type(error).__name__}: {error}") from error

    def entries(self, fields: Mapping[Any, Any], path: tuple[str, ...]) -> dict[str, Any]:
        plain: dict[str, Any] = {}
        for key in list(fields):
            self.add(plain, fields, key, path)
        return plain

    def add(
        self, plain: dict[str, Any], fields: Mapping[Any, Any], key: Any, path: tuple[str, ...]
    ) -> None:
        name, value = self._entry(fields, key, path)
        if name in plain:
            raise self._error((*path, name), "another key has the same text")
        plain[name] = value

    def _error(self, path: tuple[str, ...], problem: str) -> SMDebugValueError:
        return SMDebugValueError(f"{'.'.join(path[:6])} cannot be stored: {problem}")

    def _spend(self, size: int, path: tuple[str, ...]) -> None:
        self.room -= size + len(", ")
        if self.room < 0:
            raise self._error(path, _TOO_LARGE)

    def _value(self, value: Any, path: tuple[str, ...]) -> Any:
        if len(path) > _MOST_LEVELS:
            raise self._error(path, f"it holds itself, or is over {_MOST_LEVELS} levels deep")
        if isinstance(value, enum.Enum):
            value = value.value if isinstance(value.value, str) else value.name or value.value
        elif isinstance(value, bytes | os.PathLike):
            value = os.fsdecode(value)
        elif hasattr(value, "tolist") and isinstance(getattr(value, "shape", None), tuple):
            is_small = math.prod(value.shape) <= _MOST_ARRAY_ELEMENTS
            value = value.tolist() if is_small else f"{type(value).__name__}{tuple(value.shape)}"

        if (fields := _fields(value)) is not None:
            self._spend(len("{}"), path)
            return self.entries(fields, path)
        if isinstance(value, Sequence | Set) and not isinstance(value, str):
            self._spend(len("[]"), path)
            items = [self._value(item, (*path, str(index))) for index, item in enumerate(value)]
            return sorted(items, key=json.dumps) if isinstance(value, Set) else items
        plain = _leaf(value)
        self._spend(len(json.dumps(plain)), path)
        return plain


def _leaf(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        number = float(value)
        return number if math.isfinite(number) else json.dumps(number)  # such as "NaN"
    text = value if isinstance(value, str) else _described(value)
    return text.encode("utf-8", "backslashreplace").decode()


def checked_config(value: Any, name: str) -> dict[str, Any]:
    """A copy in plain dicts, lists, strings, finite numbers, flags and None."""
    if value is None:
        return {}
    fields = _fields(value)
    if fields is None:
        is_data = isinstance(value, Sequence | Set | Iterator | numbers.Number | os.PathLike)
        if is_data or hasattr(value, "shape") or not (fields := _attributes(value)):
            is_path = isinstance(value, str | os.PathLike)
            raise SMDebugTypeError(
                f"{name} must be a dict, an argparse Namespace, a dataclass or a like object that "
                f"holds hyperparameters, not a {type(value).__name__}"
                + ("; Hook.from_config() reads a file of the hook's settings" if is_path else "")
            )
    return _Converter(MOST_BYTES).entries(fields, (name,))


def storable_config(
    config: Mapping[Any, Any], report: Callable[[object, str], object]
) -> dict[str, Any]:
    """As `checked_config`, after a script's edits in place. An entry that fails is left out.

    `report` gets a key and a message for each such entry.
    """
    converter = _Converter(MOST_BYTES)
    plain: dict[str, Any] = {}
    for key in list(config):
        room = converter.room
        try:
            converter.add(plain, config, key, ("config",))
        except Exception as error:
            converter.room = room
            report(("config", str(error)), str(error))
    return plain
