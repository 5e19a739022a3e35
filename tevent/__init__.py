"""Records the tensors of a training run to Parquet, and reads them back.

Example:
    >>> with tevent.Hook("runs/first") as hook:
    ...     hook.save_scalar("loss", 0.25)
    >>> tevent.create_trial("runs/first").tensor_names()
    ['scalar/loss']
"""

import importlib
from typing import TYPE_CHECKING, Any

from tevent import compat, exceptions

if TYPE_CHECKING:
    from tevent._core.scan import instruction_set
    from tevent._retention.compaction import compact
    from tevent._seeds import seeded
    from tevent._store.maintenance.repair import repair
    from tevent._store.maintenance.verify import verify
    from tevent._store.write.ending import has_training_ended
    from tevent._watch import watch
    from tevent.analysis._diagnosis.diagnosis import diagnose
    from tevent.config import (
        Collection,
        CollectionKeys,
        ReductionConfig,
        SaveConfig,
        SaveConfigMode,
    )
    from tevent.config import ModeKeys as modes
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
    "compact",
    "compat",
    "create_trial",
    "diagnose",
    "exceptions",
    "has_training_ended",
    "instruction_set",
    "modes",
    "repair",
    "seeded",
    "verify",
    "watch",
]

# Names are loaded on first use, so that `tevent --help` waits for neither NumPy nor pyarrow. Those
# of `__all__` that this table lacks come from tevent.config.
_HOMES = {
    "Hook": "hook",
    "create_trial": "trials",
    "diagnose": "analysis._diagnosis.diagnosis",
    "has_training_ended": "_store.write.ending",
    "instruction_set": "_core.scan",
    "compact": "_retention.compaction",
    "repair": "_store.maintenance.repair",
    "seeded": "_seeds",
    "verify": "_store.maintenance.verify",
    "watch": "_watch",
}
_PACKAGES = ("analysis", "rules", "spark", "trials")


def _load(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"tevent.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'tevent' has no attribute {name!r}")
    home = importlib.import_module(f"tevent.{_HOMES.get(name, 'config')}")
    value = globals()[name] = getattr(home, "ModeKeys" if name == "modes" else name)
    return value


if not TYPE_CHECKING:  # a type checker would then accept any name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
