"""Turns what a user hands to a hook into something that the core reads."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tevent._core.view import View, view_of
from tevent.exceptions import SMDebugTypeError


class Strings(NamedTuple):
    items: list[str]
    shape: tuple[int, ...]


def source_of(value: Any) -> View | Strings:
    """A lone number or string has shape (1,)."""
    if isinstance(value, str):
        return Strings([str(value)], (1,))
    if isinstance(value, int | float | complex | np.generic):
        value = np.array([value])
    elif isinstance(value, list | tuple | range):
        value = np.array(value)
    elif getattr(value, "requires_grad", False) is True and hasattr(value, "detach"):
        value = value.detach()

    if not isinstance(value, np.ndarray):
        try:
            return view_of(value)
        except (SMDebugTypeError, BufferError):
            if hasattr(value, "asnumpy"):
                value = value.asnumpy()
            elif hasattr(value, "__array__"):
                value = np.asarray(value)
            else:
                raise
    if value.dtype.kind == "S":
        value = np.char.decode(value, "utf-8")
    if value.dtype.kind in "UT":
        return Strings(value.ravel().tolist(), value.shape)
    return view_of(value)
