"""All that an adapter for a framework or a trainer may use, beside `tevent.config`.

It is provisional: a release may change it, with a note in the changelog. docs/adapters.md builds
a whole adapter.
"""

from tevent._core.recorder import Request
from tevent._core.view import Lender
from tevent._extras import require
from tevent._session.budget import BUDGET
from tevent._session.clock import Clock
from tevent._session.layers import LayerCallback
from tevent._session.listener import Listener
from tevent._session.nested import leaves_of_type
from tevent._session.plan import Plan
from tevent._session.rounds import OptimizerTurn
from tevent._session.routine import Routine
from tevent._session.session import Session
from tevent._session.sink import NO_VALIDATION_LOSS, Sink
from tevent._session.sources import asnumpy, bytes_reached, refuse_storage
from tevent._warnings import warn_safely
from tevent.adapter._calls import ModelCalls
from tevent.adapter._gradient_change import GradientChange
from tevent.adapter._hook_source import HookSource
from tevent.adapter._losses import FoundLosses
from tevent.adapter._names import unused_label
from tevent.adapter._parameter_collections import collect_parameters, parameter_request
from tevent.adapter._patches import Patch
from tevent.adapter._states import ModelStates
from tevent.adapter._trainer import TrainerLink, callers
from tevent.adapter._updates import FoundOptimizers
from tevent.config._modes import checked_mode
from tevent.config._naming import FINAL
from tevent.config._spelling import did_you_mean
from tevent.config._validators import flag as checked_flag
from tevent.config._validators import text as checked_text
from tevent.hook import Hook
from tevent.hook._capture import NonfiniteCapture
from tevent.hook._hook import current_hook, del_hook, set_hook
from tevent.hook._watching import watching_hook

__all__ = [
    "BUDGET",
    "FINAL",
    "NO_VALIDATION_LOSS",
    "Clock",
    "FoundLosses",
    "FoundOptimizers",
    "GradientChange",
    "Hook",
    "HookSource",
    "LayerCallback",
    "Lender",
    "Listener",
    "ModelCalls",
    "ModelStates",
    "NonfiniteCapture",
    "OptimizerTurn",
    "Patch",
    "Plan",
    "Request",
    "Routine",
    "Session",
    "Sink",
    "TrainerLink",
    "asnumpy",
    "bytes_reached",
    "callers",
    "checked_flag",
    "checked_mode",
    "checked_text",
    "collect_parameters",
    "current_hook",
    "del_hook",
    "did_you_mean",
    "leaves_of_type",
    "parameter_request",
    "refuse_storage",
    "require",
    "set_hook",
    "unused_label",
    "warn_safely",
    "watching_hook",
]
