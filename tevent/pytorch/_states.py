"""For `tevent.watch`: which parameters are trained, and which layers are in training mode."""

from __future__ import annotations

from typing import Any

from tevent.adapter import Listener, Session
from tevent.pytorch._models import Models


class States(Listener):
    def __init__(self, session: Session, models: Models) -> None:
        self._session, self._models = session, models
        self._flags: dict[tuple[str, str], list[bool]] = {}
        """As they last were, by the model's label and the mode."""

    def replanned(self) -> None:
        self._flags.clear()

    attempt_began = replanned

    def model_called(self, model: Any) -> None:
        session = self._session
        if not (session.plan and session.plan.wants("parameter")):
            return
        root = next(root for root in self._models.roots if root.module is model)
        layers, parameters = root.layers, root.parameters
        flags = [m.training for m in layers.values()] + [
            p.requires_grad for p in parameters.values()
        ]
        if self._flags.get(key := (root.label, session.clock.step_mode)) != flags:
            self._flags[key] = flags
            for name, layer in layers.items():
                session.record_state(f"training/{name}", layer.training, name)
            for name, parameter in parameters.items():
                session.record_state(f"trainable/{name}", parameter.requires_grad, name)
