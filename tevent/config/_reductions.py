"""What is kept of a tensor: its values, or only numbers derived from them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from tevent.config import _validators
from tevent.config._snapshot import Setting, WatchedList
from tevent.config._spelling import did_you_mean
from tevent.exceptions import SMDebugValueError

__all__ = [
    "ALLOWED_NORMS",
    "ALLOWED_REDUCTIONS",
    "REDUCTION_FLAGS",
    "ReductionConfig",
    "get_reduction_tensor_name",
]

ALLOWED_REDUCTIONS = ["min", "max", "mean", "std", "variance", "sum", "prod", "median"]
ALLOWED_NORMS = ["l1", "l2"]
REDUCTION_FLAGS = ("save_raw_tensor", "save_shape", "histogram", "digest")

# Each list of a ReductionConfig: the prefix of its stored spellings, and what it may hold.
_LISTS = {
    "reductions": ("", ALLOWED_REDUCTIONS),
    "abs_reductions": ("abs_", ALLOWED_REDUCTIONS),
    "norms": ("", ALLOWED_NORMS),
    "abs_norms": ("abs_", ALLOWED_NORMS),
}
# Each spelling of the JSON forms, such as "abs_max", "l1" or "l1_norm": its list and operation.
_SPELLINGS = {
    prefix + operation + suffix: (list_name, operation)
    for list_name, (prefix, operations) in _LISTS.items()
    for operation in operations
    for suffix in (["", "_norm"] if operation in ALLOWED_NORMS else [""])
}


def _operation(list_name: str, value: object) -> str:
    _, allowed = _LISTS[list_name]
    spelling = value.strip().lower() if isinstance(value, str) else ""
    if spelling in allowed:
        return spelling
    if spelling in _SPELLINGS:
        right_list, operation = _SPELLINGS[spelling]
        hint = f"; did you mean {right_list}=[{operation!r}]?"
    else:
        hint = did_you_mean(value, allowed)
    raise SMDebugValueError(f"{list_name} cannot hold {value!r}{hint}")


def _operations(value: object, name: str) -> list[str]:
    return WatchedList(_validators.listed(value), partial(_operation, name))


def _boolean(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise SMDebugValueError(f"{name} must be True or False, not {value!r}")
    return value


class ReductionConfig:
    """The reductions to list for a tensor. Its values are kept only with `save_raw_tensor`.

    The `abs_` lists apply to the absolute values. Norms are over the flattened elements.
    """

    reductions = Setting(_operations)
    abs_reductions = Setting(_operations)
    norms = Setting(_operations)
    abs_norms = Setting(_operations)
    save_raw_tensor = Setting(_boolean)
    save_shape = Setting(_boolean)
    histogram = Setting(_boolean)
    digest = Setting(_boolean)

    def __init__(
        self,
        reductions: str | Iterable[str] | None = None,
        abs_reductions: str | Iterable[str] | None = None,
        norms: str | Iterable[str] | None = None,
        abs_norms: str | Iterable[str] | None = None,
        save_raw_tensor: bool = False,
        save_shape: bool = False,
        histogram: bool = False,
        digest: bool = False,
    ) -> None:
        self.reductions = reductions
        self.abs_reductions = abs_reductions
        self.norms = norms
        self.abs_norms = abs_norms
        self.save_raw_tensor = save_raw_tensor
        self.save_shape = save_shape
        self.histogram = histogram
        self.digest = digest

    def names(self) -> tuple[str, ...]:
        """Each reduction once, as it is stored: "max", "abs_max", "l1", "abs_l2"."""
        spellings = (
            prefix + operation
            for list_name, (prefix, _) in _LISTS.items()
            for operation in getattr(self, list_name)
        )
        return tuple(dict.fromkeys(spellings))

    def _flags(self) -> dict[str, bool]:
        return {name: getattr(self, name) for name in REDUCTION_FLAGS}

    def to_json_dict(self) -> dict[str, Any]:
        return {"reductions": list(self.names()), **self._flags()}

    def to_json(self) -> str:
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> ReductionConfig:
        """Reads `to_json_dict`'s form and the configuration file's. Unknown keys are ignored."""
        params = _validators.mapping(params, "reduction_config")
        arguments: dict[str, Any] = {name: [] for name in _LISTS}
        for item in _validators.listed(params.get("reductions")):
            list_name, operation = _SPELLINGS[
                _validators.choice(item, "a reduction", [*_SPELLINGS])
            ]
            arguments[list_name].append(operation)
        for name in REDUCTION_FLAGS:
            if params.get(name) is not None:
                arguments[name] = _validators.flag(params[name], name)
        return cls(**arguments)

    @classmethod
    def from_json(cls, json_str: str) -> ReductionConfig:
        return cls.from_dict(json.loads(json_str))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReductionConfig):
            return NotImplemented
        return set(self.names()) == set(other.names()) and self._flags() == other._flags()

    def __repr__(self) -> str:
        given = [name for name in (*_LISTS, *REDUCTION_FLAGS) if getattr(self, name)]
        return f"ReductionConfig({', '.join(f'{n}={getattr(self, n)!r}' for n in given)})"


def get_reduction_tensor_name(
    tensorname: str, reduction_name: str, abs: bool, remove_colon_index: bool = True
) -> str:
    """smdebug's name for a reduction of a tensor. tevent itself keeps reductions in columns."""
    if remove_colon_index:
        tensorname = re.sub(r":\d+\Z", "", tensorname)
    return f"smdebug/reductions/{'abs_' if abs else ''}{reduction_name}/{tensorname}"
