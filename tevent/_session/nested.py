"""Finds the leaves of nested dicts, lists, tuples and dataclasses, and of pytrees."""

from __future__ import annotations

import dataclasses
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def _children(value: Any) -> Iterable[tuple[object, Any]] | None:
    # PyTorch 2.6 can compile neither a union of types nor `is_dataclass` of a constant.
    if value is None or isinstance(value, (int, float, str)):
        return None
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (tuple, list)):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return (
            (field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)
        )
    return None


def _registered_children(value: Any) -> list[tuple[Any, Any]] | None:
    """Each child with its library's key, if JAX or PyTorch knows the class as a pytree node."""
    jax = sys.modules.get("jax.tree_util")
    if jax and not jax.all_leaves([value]):
        found, _ = jax.tree_flatten_with_path(value, is_leaf=lambda node: node is not value)
        return [(path[0], child) for path, child in found]
    nodes = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {})
    if node := nodes.get(type(value)):
        if getattr(node, "flatten_with_keys_fn", None):
            return list(node.flatten_with_keys_fn(value)[0])
        return [(None, child) for child in node.flatten_fn(value)[0]]
    return None


def _pytree_children(value: Any) -> Iterable[tuple[object, Any]] | None:
    """As `_children`, but a class that is registered says which of its fields are data."""
    own = _children(value)
    if type(value) in (dict, list, tuple, OrderedDict, defaultdict):
        return own
    if hasattr(value, "todense"):  # JAX's sparse arrays, whose indices are no data
        return None
    if (registered := _registered_children(value)) is None:
        return own
    fields = dict(getattr(value, "__dict__", {}) if own is None else own)
    children = []
    for index, (key, child) in enumerate(registered):
        kind = type(key).__name__
        if kind == "GetAttrKey":
            name = key.name
        elif kind in ("DictKey", "MappingKey"):
            name = key.key
        elif same := [field for field, held in fields.items() if held is child]:
            name = same[0]  # it was registered without names
        elif isinstance(value, Mapping):  # it flattens deeper than its own keys
            return value.items()
        else:
            name = index
        fields.pop(name, None)
        children.append((name, child))
    return children


def named_leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf but None, named by its keys joined with dots."""
    children = _pytree_children(value)
    if children is not None:
        for key, child in children:
            yield from named_leaves(child, (*path, str(key)))
    elif value is not None:
        yield ".".join(path), value


def leaves_of_type(
    value: Any, kind: type | tuple[type, ...], holders: tuple[int, ...] | None = ()
) -> list[Any]:
    """The tensors in nested dicts, lists, tuples and dataclasses, in order.

    Args:
        value: Such as a layer's arguments or its result.
        kind: The tensor type, or several.
        holders: The ids of the enclosing containers. Leave it out, or give None for a compiler
            that cannot trace `id`.

    Example:
        >>> leaves_of_type({"a": [1.5, "text"], "b": 2.5}, float)
        [1.5, 2.5]
    """
    if isinstance(value, kind):
        return [value]
    if type(value) is tuple and len(value) == 1 and isinstance(value[0], kind):
        return [value[0]]
    children = _children(value)
    if children is None or (holders and id(value) in holders):  # a container may hold itself
        return []
    holders = None if holders is None else (*holders, id(value))
    return [leaf for _, child in children for leaf in leaves_of_type(child, kind, holders)]
