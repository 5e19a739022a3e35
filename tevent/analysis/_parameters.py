"""Reads the parameters of a rule, which SageMaker passes as strings."""

from __future__ import annotations

from collections.abc import Iterable

from tevent.config import _validators


def parse_bool(arg: object, default: bool) -> bool:
    """Reads a flag.

    Args:
        arg: A bool, a string such as "True" or "false", or None.
        default: What None stands for.

    Raises:
        SMDebugValueError: `arg` is none of these.

    Example:
        >>> parse_bool("False", True), parse_bool(None, True)
        (False, True)
    """
    return default if arg is None else _validators.flag(arg, "the parameter")


def parse_list_from_str(arg: str | Iterable[str] | None, delimiter: str = ",") -> list[str]:
    """Reads a list.

    Args:
        arg: A string to split, a list, or None. The space around items is kept, as in smdebug.
        delimiter: What separates the items of a string.

    Example:
        >>> parse_list_from_str("weights,biases")
        ['weights', 'biases']
    """
    if not arg:
        return []
    return arg.split(delimiter) if isinstance(arg, str) else list(arg)
