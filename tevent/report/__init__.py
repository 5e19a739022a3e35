"""One HTML file that shows one run or several, offline."""

from tevent.report._page import write_report

__all__ = ["write_report"]
