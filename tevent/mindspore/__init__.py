"""Records MindSpore networks."""

from tevent.adapter import require

require("mindspore", extra="mindspore")

from tevent.mindspore._callback import TeventCallback
from tevent.mindspore.hook import Hook

__all__ = ["Hook", "TeventCallback"]
