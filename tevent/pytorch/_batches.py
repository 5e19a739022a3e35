"""A call's arguments as JSON beside a list of tensors. No pickle, since a run is only data."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from tevent.exceptions import SMDebugValueError
from tevent.pytorch._memory import copy_of


def encode(value: Any, tensors: list[Any]) -> Any:
    """Appends a copy of each tensor to `tensors`, since the call may change it in place."""
    if isinstance(value, torch.Tensor):
        tensors.append(copy := copy_of(value))
        is_dense = copy.layout is torch.strided and not copy.is_nested
        return {
            "tensor": len(tensors) - 1,
            "device": copy.device.type,
            "strides": copy.stride() if is_dense else None,
            "requires_grad": value.requires_grad,
        }
    if isinstance(value, np.ndarray | np.generic):
        tensors.append(np.array(value))
        return {"array": len(tensors) - 1}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {"dict": [encode(item, tensors) for item in value.items()]}
    kind = type(value)
    if (names := _field_names(kind)) is not None:
        fields = {name: encode(getattr(value, name), tensors) for name in names}
        return {"class": [kind.__module__, kind.__qualname__], "fields": fields}
    if isinstance(value, list | tuple):
        items = [encode(item, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    return {"unknown": kind.__name__}


def _field_names(kind: Any) -> list[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def tensor_of(array: Any) -> torch.Tensor:
    """Bit for bit, also for the dtypes that `torch.from_numpy` does not know."""
    if not array.size:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def decode(node: Any, load: Callable[[int], Any], device: torch.device) -> Any:
    """Tensors that were not on the CPU go to `device`."""
    if isinstance(node, list):
        return [decode(item, load, device) for item in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        tensor = tensor_of(load(node["tensor"]))
        if node["strides"] is not None:  # the layout decides which kernels run
            laid_out = torch.empty_strided(tensor.shape, node["strides"], dtype=tensor.dtype)
            tensor = laid_out.copy_(tensor)
        tensor = tensor if node["device"] == "cpu" else tensor.to(device)
        # Not a leaf, which no in-place operation would accept.
        return tensor.requires_grad_().clone() if node["requires_grad"] else tensor
    if "array" in node:
        return load(node["array"])
    if "dict" in node:
        return dict(decode(node["dict"], load, device))
    if "tuple" in node:
        return tuple(decode(node["tuple"], load, device))
    if "class" in node:
        fields = {name: decode(field, load, device) for name, field in node["fields"].items()}
        return _instance(*node["class"], fields=fields)
    raise SMDebugValueError(f"the batch held a {node['unknown']}, which a capture cannot keep")


def _instance(module: str, name: str, *, fields: dict[str, Any]) -> Any:
    """Imports nothing, and calls none of the class's own code."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = vars(kind).get(part) if kind else None
    if not isinstance(kind, type) or list(_field_names(kind) or ()) != list(fields):
        raise SMDebugValueError(f"the batch held a {module}.{name}; import that class to replay it")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    instance: Any = object.__new__(kind)
    for field, value in fields.items():
        object.__setattr__(instance, field, value)
    return instance
