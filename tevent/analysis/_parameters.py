"""Reads the parameters of a rule, which SageMaker passes as strings."""

from __future__ import annotations

from collections.abc import Iterable

from tevent.config import _validators


def parse_bool(arg: object, default: bool) -> bool:
    return default if arg is None else _validators.flag(arg, "the parameter")


def parse_list_from_str(arg: str | Iterable[str] | None, delimiter: str = ",") -> list[str]:
    """Items are not stripped."""
    if not arg:
        return []
    return arg.split(delimiter) if isinstance(arg, str) else list(arg)
