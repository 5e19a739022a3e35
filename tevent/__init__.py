"""Records the tensors of a training run to Parquet, and reads them back."""

from tevent import compat
from tevent._core.scan import instruction_set
from tevent.config.collection import Collection, CollectionKeys
from tevent.config.modes import ModeKeys as modes
from tevent.config.reductions import ReductionConfig
from tevent.config.schedule import SaveConfig, SaveConfigMode
from tevent.hook import Hook
from tevent.store.ending import has_training_ended
from tevent.store.repair import repair
from tevent.store.verify import verify
from tevent.trials import create_trial

__version__ = "0.1.0"

__all__ = [
    "Collection",
    "CollectionKeys",
    "Hook",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "compat",
    "create_trial",
    "has_training_ended",
    "instruction_set",
    "modes",
    "repair",
    "verify",
]
