"""Names that every framework's models get in the same way."""

from __future__ import annotations

import itertools
from collections.abc import Container


def unused_label(name: str, taken: Container[str], separator: str = "") -> str:
    """The name or, if that is taken, the name with the lowest free number from 2 on.

    Args:
        name: Such as a model's class name.
        taken: The labels in use.
        separator: Goes before the number.

    Example:
        >>> unused_label("Net", {"Net"})
        'Net2'
    """
    numbered = (f"{name}{separator}{number}" for number in itertools.count(2))
    return next(label for label in itertools.chain([name], numbered) if label not in taken)
