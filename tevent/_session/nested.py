"""Finds the leaves of nested dicts, lists, tuples and dataclasses."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def _children(value: Any) -> Iterable[tuple[object, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return (
            (field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)
        )
    return None


def named_leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf but None, named by its keys joined with dots."""
    children = _children(value)
    if children is not None:
        for key, child in children:
            yield from named_leaves(child, (*path, str(key)))
    elif value is not None:
        yield ".".join(path), value


def leaves_of_type(
    value: Any, kind: type | tuple[type, ...], holders: tuple[int, ...] = ()
) -> list[Any]:
    """The tensors in nested dicts, lists, tuples and dataclasses, in order.

    Args:
        value: Such as a layer's arguments or its result.
        kind: The tensor type, or several.
        holders: The ids of the enclosing containers. Leave it out.

    Example:
        >>> leaves_of_type({"a": [1.5, "text"], "b": 2.5}, float)
        [1.5, 2.5]
    """
    if isinstance(value, kind):
        return [value]
    if type(value) is tuple and len(value) == 1 and isinstance(value[0], kind):
        return [value[0]]
    children = _children(value)
    if children is None or id(value) in holders:  # a container may hold itself
        return []
    holders = (*holders, id(value))
    return [leaf for _, child in children for leaf in leaves_of_type(child, kind, holders)]
