"""Names the extra to install when an optional package is missing."""

from __future__ import annotations

import importlib


def require(package: str, extra: str) -> None:
    """Imports an optional package, or raises an error that says how to install it.

    Args:
        package: Its import name.
        extra: The extra of tevent that holds it.
    """
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"this needs {package}, which is not installed; install tevent with its "
            f'{extra!r} extra, for example pip install ".[{extra}]" in a checkout',
            name=package,
        ) from None
