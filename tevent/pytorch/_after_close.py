"""Notices that a model went on training after its hook had closed, without a hook on the model."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from tevent.adapter import Listener, Session


def _versions(model: nn.Module) -> list[Any]:
    """PyTorch counts each tensor's changes in place, such as updates and sums of gradients."""
    tensors = (tensor for p in model.parameters() if p.is_leaf for tensor in (p, p.grad))
    try:
        return [None if tensor is None else tensor._version for tensor in tensors]
    except Exception:  # such as for a lazy parameter, or an inference tensor, which has no count
        return []


class AfterClose(Listener):
    """smdebug's scripts may call `close()` after each epoch, and nothing else on the hook."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._at_close: list[tuple[weakref.ref[nn.Module], list[Any]]] = []

    def detach(self) -> None:
        self._at_close = [(weakref.ref(model), _versions(model)) for model in self._session.models]

    def has_trained(self) -> bool:
        models = ((reference(), versions) for reference, versions in self._at_close)
        return any(model is not None and _versions(model) != then for model, then in models)
