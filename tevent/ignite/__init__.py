"""Records the engines of PyTorch-Ignite."""

from tevent.adapter import require

require("torch", extra="ignite")
require("ignite", extra="ignite")

from tevent.ignite._watching import TeventHandler
from tevent.ignite.hook import Hook

__all__ = ["Hook", "TeventHandler"]
