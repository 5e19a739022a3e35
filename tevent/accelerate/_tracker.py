"""The tracker that a script hands to an `Accelerator`."""

from __future__ import annotations

import os
import weakref
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import GeneralTracker

from tevent.adapter import BUDGET, HookSource, Listener, Patch, TrainerLink
from tevent.pytorch import Hook


def _prepare(_: object, prepare: Any, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = prepare(accelerator, *args, **kwargs)
    for tracker in accelerator.log_with:
        if isinstance(tracker, TeventTracker) and any(True for _ in model.parameters()):
            tracker._watch(model)
    return model


# Accelerate shows a tracker no model, and starts it on the first rank alone.
_PREPARING = Patch(Accelerator, "prepare_model", _prepare)


class TeventTracker(GeneralTracker):  # type: ignore[misc]
    """Calls `tevent.watch` for the models that the `Accelerator` prepares, on every rank.

    Args:
        out_dir: As for `tevent.watch`.
        budget: Likewise.
        **hook_arguments: Likewise.

    Attributes:
        hook: None until a model is prepared. `end_training()` closes it.

    Example:
        >>> accelerator = Accelerator(cpu=True, log_with=TeventTracker(out_dir="runs/accelerate"))
    """

    name, requires_logging_directory = "tevent", False

    def __init__(
        self,
        *,
        out_dir: str | os.PathLike[str] | None = None,
        budget: float | None = BUDGET,
        **hook_arguments: Any,
    ) -> None:
        self._source = HookSource(Hook, None, out_dir, budget, hook_arguments)
        self.hook: Any = None
        self._config: dict[str, Any] = {}
        _PREPARING.add(token := object())
        self._unpatch = weakref.finalize(self, _PREPARING.discard, token)

    @property
    def tracker(self) -> Any:
        """The hook, for `get_tracker("tevent", unwrap=True)`."""
        return self.hook

    def _watch(self, model: Any) -> None:
        if self.hook is None:
            self.hook = self._source.hook_for(model)
            self.hook.session.listen(_Closing(self._unpatch))
            TrainerLink(self.hook).offer_config(self._config)
        elif not TrainerLink(self.hook).watches(model):
            self.hook.watch_models([model], [])

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self._config = values

    def finish(self) -> None:
        if self.hook:
            self.hook.close()


class _Closing(Listener):
    def __init__(self, undo: Any) -> None:
        self._undo = undo

    def detach(self) -> None:
        self._undo()
