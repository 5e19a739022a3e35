"""What a run's numbers mean: where a NaN began, where two runs part, how values are spread."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tevent.analysis._diagnosis.finding import Finding
    from tevent.analysis._divergence import Comparison, Divergence, compare_runs, first_divergence
    from tevent.analysis._histograms import Estimate, Histogram, histogram
    from tevent.analysis._nonfinite import NonFinite, first_nonfinite

__all__ = [
    "Comparison",
    "Divergence",
    "Estimate",
    "Finding",
    "Histogram",
    "NonFinite",
    "compare_runs",
    "first_divergence",
    "first_nonfinite",
    "histogram",
]

_HOMES = ("_histograms", "_nonfinite", "_divergence", "_diagnosis.finding")


def _load(name: str) -> Any:
    """Names are loaded on first use, so that a hook can import `_masks` without the rest."""
    for home in _HOMES if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{home}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # a type checker would take any name for valid
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
