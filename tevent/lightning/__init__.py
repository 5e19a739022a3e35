"""Records a Lightning `Trainer`, of the package `lightning` or `pytorch_lightning`."""

from tevent.adapter import require

require("torch", extra="lightning")

from tevent.lightning._callback import TeventCallback

__all__ = ["TeventCallback"]
