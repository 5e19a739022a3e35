"""What to record, and when: collections, schedules, reductions and modes."""

from tevent.config._collection import Collection, CollectionKeys, CollectionManager
from tevent.config._modes import ModeKeys
from tevent.config._reductions import ReductionConfig
from tevent.config._schedule import SaveConfig, SaveConfigMode

__all__ = [
    "Collection",
    "CollectionKeys",
    "CollectionManager",
    "ModeKeys",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
]
