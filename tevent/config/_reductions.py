"""What is kept of a tensor: its values, or only numbers derived from them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tevent.config._snapshot import Config, Field, SettingList
from tevent.config._spelling import did_you_mean
from tevent.config._validators import choice, flag, listed, mapping
from tevent.exceptions import SMDebugValueError

_Operations = Field[list[str], str | Iterable[str] | None]

ALLOWED_REDUCTIONS = ["min", "max", "mean", "std", "variance", "sum", "prod", "median"]
ALLOWED_NORMS = ["l1", "l2"]
REDUCTION_FLAGS = ("save_raw_tensor", "save_shape", "histogram", "digest")

# Each list of a ReductionConfig: the prefix of its stored spellings, and what it may hold.
REDUCTION_LISTS = {
    "reductions": ("", ALLOWED_REDUCTIONS),
    "abs_reductions": ("abs_", ALLOWED_REDUCTIONS),
    "norms": ("", ALLOWED_NORMS),
    "abs_norms": ("abs_", ALLOWED_NORMS),
}
# Each spelling of the JSON forms, such as "abs_max", "l1" or "l1_norm": its list and operation.
_SPELLINGS = {
    prefix + operation + suffix: (list_name, operation)
    for list_name, (prefix, operations) in REDUCTION_LISTS.items()
    for operation in operations
    for suffix in (["", "_norm"] if operation in ALLOWED_NORMS else [""])
}


def _operation(list_name: str, value: object) -> str:
    _, allowed = REDUCTION_LISTS[list_name]
    spelling = value.strip().lower() if isinstance(value, str) else ""
    if spelling in allowed:
        return spelling
    if spelling in _SPELLINGS:
        right_list, operation = _SPELLINGS[spelling]
        hint = f"; did you mean {right_list}=[{operation!r}]?"
    else:
        hint = did_you_mean(value, allowed)
    raise SMDebugValueError(f"{list_name} cannot hold {value!r}{hint}")


def operations(value: object, name: str) -> list[str]:
    """Validates the list of a ReductionConfig that is called `name`."""
    return SettingList(_operation(name, item) for item in listed(value))


def stored_reductions(value: object, name: str) -> list[str]:
    """Validates reductions as JSON spells them, all in one list."""
    return [choice(item, name, list(_SPELLINGS)) for item in listed(value)]


def _boolean(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise SMDebugValueError(f"{name} must be True or False, not {value!r}")
    return value


@dataclass(eq=False, repr=False)
class ReductionConfig(Config):
    """Says what is kept of a tensor besides its shape and the statistics that every row has.

    With a ReductionConfig, the values are dropped unless `save_raw_tensor` is set. Each argument
    is also an attribute, which may be edited at any time.

    Args:
        reductions: Any of "min", "max", "mean", "std", "variance", "sum", "prod" and "median",
            for `Tensor.reduction_values` to list.
        abs_reductions: The same, of the absolute values.
        norms: Any of "l1" and "l2", over the flattened elements.
        abs_norms: The same, of the absolute values.
        save_raw_tensor: Keep the values too.
        save_shape: Accepted for smdebug's sake. The shape is always stored.
        histogram: Also count the finite values by sign and power of two.
        digest: Store a hash of the bytes, even if the values are not kept.

    Raises:
        SMDebugValueError: A reduction is unknown, or a flag is not a bool.

    Example:
        >>> ReductionConfig(["mean", "std"], abs_reductions="max").names()
        ('mean', 'std', 'abs_max')
    """

    reductions: _Operations = Field(operations)
    abs_reductions: _Operations = Field(operations)
    norms: _Operations = Field(operations)
    abs_norms: _Operations = Field(operations)
    save_raw_tensor: Field[bool, bool] = Field(_boolean, default=False)
    save_shape: Field[bool, bool] = Field(_boolean, default=False)
    histogram: Field[bool, bool] = Field(_boolean, default=False)
    digest: Field[bool, bool] = Field(_boolean, default=False)

    def names(self) -> tuple[str, ...]:
        """Returns each reduction once, as a run spells it: "max", "abs_max", "l1", "abs_l2"."""
        spellings = (
            prefix + operation
            for list_name, (prefix, _) in REDUCTION_LISTS.items()
            for operation in getattr(self, list_name)
        )
        return tuple(dict.fromkeys(spellings))

    def _flags(self) -> dict[str, bool]:
        return {name: getattr(self, name) for name in REDUCTION_FLAGS}

    def to_json_dict(self) -> dict[str, Any]:
        """Returns the flags, and `names()` as "reductions". `from_dict` reads it back."""
        return {"reductions": list(self.names()), **self._flags()}

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> ReductionConfig:
        """Builds one from a dict.

        Args:
            params: What `to_json_dict` returns, or the same keys as SageMaker's JSON spells them.
                Unknown keys are ignored.

        Example:
            >>> ReductionConfig.from_dict({"reductions": "min,abs_max", "histogram": "true"})
            ReductionConfig(reductions=['min'], abs_reductions=['max'], histogram=True)
        """
        params = mapping(params, "reduction_config")
        arguments: dict[str, Any] = {name: [] for name in REDUCTION_LISTS}
        for spelling in stored_reductions(params.get("reductions"), "a reduction"):
            list_name, operation = _SPELLINGS[spelling]
            arguments[list_name].append(operation)
        for name in REDUCTION_FLAGS:
            if params.get(name) is not None:
                arguments[name] = flag(params[name], name)
        return cls(**arguments)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReductionConfig):
            return NotImplemented
        return set(self.names()) == set(other.names()) and self._flags() == other._flags()

    def __repr__(self) -> str:
        given = [name for name in (*REDUCTION_LISTS, *REDUCTION_FLAGS) if getattr(self, name)]
        return f"ReductionConfig({', '.join(f'{n}={getattr(self, n)!r}' for n in given)})"


def get_reduction_tensor_name(
    tensorname: str, reduction_name: str, abs: bool, remove_colon_index: bool = True
) -> str:
    """Returns smdebug's name for a reduction of a tensor. tevent keeps reductions in columns.

    Args:
        tensorname: The tensor's name.
        reduction_name: A reduction or a norm, such as "max".
        abs: Whether it is taken of the absolute values.
        remove_colon_index: Drop an ending such as ":0" from the tensor's name.

    Example:
        >>> get_reduction_tensor_name("w:0", "max", abs=True)
        'smdebug/reductions/abs_max/w'
    """
    if remove_colon_index:
        tensorname = re.sub(r":\d+\Z", "", tensorname)
    return f"smdebug/reductions/{'abs_' if abs else ''}{reduction_name}/{tensorname}"
