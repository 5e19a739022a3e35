"""Questions asked of a run."""

from tevent.analysis._divergence import Comparison, Divergence, compare_runs, first_divergence
from tevent.analysis._histograms import Estimate, Histogram, histogram
from tevent.analysis._nonfinite import NonFinite, first_nonfinite

__all__ = [
    "Comparison",
    "Divergence",
    "Estimate",
    "Histogram",
    "NonFinite",
    "compare_runs",
    "first_divergence",
    "first_nonfinite",
    "histogram",
]
