"""Records the tensors of a training run to Parquet, and reads them back."""

import importlib
from typing import TYPE_CHECKING, Any

from tevent import compat, exceptions

if TYPE_CHECKING:
    from tevent._core.scan import instruction_set
    from tevent._seeds import seeded
    from tevent._store.maintenance.repair import repair
    from tevent._store.maintenance.verify import verify
    from tevent._store.write.ending import has_training_ended
    from tevent.config._collection import Collection, CollectionKeys
    from tevent.config._modes import ModeKeys as modes
    from tevent.config._reductions import ReductionConfig
    from tevent.config._schedule import SaveConfig, SaveConfigMode
    from tevent.hook import Hook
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
    "exceptions",
    "has_training_ended",
    "instruction_set",
    "modes",
    "repair",
    "seeded",
    "verify",
]

# Each is loaded on first use, so that `tevent --help` waits for neither NumPy nor pyarrow.
_HOMES = {
    "Collection": "config._collection",
    "CollectionKeys": "config._collection",
    "Hook": "hook",
    "ReductionConfig": "config._reductions",
    "SaveConfig": "config._schedule",
    "SaveConfigMode": "config._schedule",
    "create_trial": "trials",
    "has_training_ended": "_store.write.ending",
    "instruction_set": "_core.scan",
    "modes": "config._modes",
    "repair": "_store.maintenance.repair",
    "seeded": "_seeds",
    "verify": "_store.maintenance.verify",
}
_PACKAGES = ("analysis", "rules", "spark", "trials")


def _load(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"tevent.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tevent' has no attribute {name!r}")
    home = importlib.import_module(f"tevent.{_HOMES[name]}")
    value = globals()[name] = getattr(home, "ModeKeys" if name == "modes" else name)
    return value


if not TYPE_CHECKING:  # which would take any name for valid
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
