"""Questions asked of a run."""

from tevent.analysis.divergence import Comparison, Divergence, compare_runs, first_divergence
from tevent.analysis.histograms import Estimate, Histogram, histogram
from tevent.analysis.nonfinite import NonFinite, first_nonfinite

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
