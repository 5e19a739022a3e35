"""Records a loop that is written with Hugging Face Accelerate."""

from tevent.adapter import require

require("accelerate", extra="accelerate")

from tevent.accelerate._tracker import TeventTracker

__all__ = ["TeventTracker"]
