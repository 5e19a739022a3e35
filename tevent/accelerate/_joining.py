"""What `tevent.watch` takes from an `Accelerator`: whole losses, logs and checkpoints."""

from __future__ import annotations

import json
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tevent.adapter import Hook, Listener, TrainerLink

# A registered object's state would make `load_state` refuse the checkpoint without tevent.
_STATE_FILE = "tevent.json"
_FLUSH_SECONDS = 10.0  # a store that is away must not hold up a checkpoint


class Checkpoints(Listener):
    def __init__(self, hook: Hook) -> None:
        self._hook, self._link = hook, TrainerLink(hook)
        self._handles: list[Any] = []

    def follow(self, accelerator: Any, saves: bool) -> None:
        """For one call. Accelerate tells only its hooks which folder it has chosen."""
        self.detach()
        guarded = self._hook.session.guarded
        if not saves:
            self._handles = [accelerator.register_load_state_pre_hook(guarded(self._loading))]
        elif accelerator.is_main_process:
            self._handles = [accelerator.register_save_state_pre_hook(guarded(self._saving))]

    def _saving(self, models: Any, weights: Any, folder: str) -> None:
        Path(folder, _STATE_FILE).write_text(json.dumps(self._hook.state_dict()))
        self._hook.session.flush(_FLUSH_SECONDS)

    def _loading(self, models: Any, folder: str) -> None:
        """A script that has trained is loading its best model, which abandons no step."""
        file, turns = Path(folder, _STATE_FILE), self._hook.session.clock.optimizers
        if file.exists() and not any(turn.has_ever_updated for turn in turns):
            self._link.resume_from(json.loads(file.read_text()))

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def record_logs(hook: Hook, values: Mapping[str, Any], prefix: str = "") -> None:
    for key, value in values.items():
        name, shape = f"{prefix}{key}", getattr(value, "shape", None)
        value = value[0] if shape == (1,) else value
        is_number = isinstance(value, numbers.Real) or shape in ((), (1,))
        if isinstance(value, Mapping):
            record_logs(hook, value, f"{name}.")
        elif is_number and name != "learning_rate":  # the hook has its own
            TrainerLink(hook).record_metric(name, value)


def join(hook: Hook, accelerator: Any, method: str, args: Any, kwargs: Any) -> None:
    """See `tevent.pytorch._trainer_search`."""
    session = hook.session
    if method == "backward":
        session.tell("differentiating", args[0] if args else kwargs["loss"])
    elif accelerator._models and not any(map(TrainerLink(hook).watches, accelerator._models)):
        return
    elif method == "log":
        record_logs(hook, args[0] if args else kwargs["values"])
    elif method == "init_trackers":
        TrainerLink(hook).offer_config((args[1] if args[1:] else kwargs.get("config")) or {})
    else:
        checkpoints = session.find(Checkpoints) or session.listen(Checkpoints(hook))
        checkpoints.follow(accelerator, saves=method == "save_state")
