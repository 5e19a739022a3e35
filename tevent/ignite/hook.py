"""The Ignite hook."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any

import ignite.distributed as idist
from ignite.engine import Engine

from tevent import adapter, pytorch
from tevent.config import ModeKeys
from tevent.ignite._engines import Engines
from tevent.ignite._handlers import Handlers

__all__ = ["Hook"]

_TIMESTAMP = "{timestamp}"
_Location = str | os.PathLike[str] | None


def _with_timestamp(out_dir: _Location) -> _Location:
    if not isinstance(out_dir, str | os.PathLike) or _TIMESTAMP not in os.fspath(out_dir):
        return out_dir
    own = os.fspath(out_dir).replace(_TIMESTAMP, time.strftime("%Y%m%d-%H%M%S"))
    # Ignite's broadcast sizes a string in characters and fills it with bytes, so it gets ASCII.
    return os.fsdecode(bytes.fromhex(str(idist.broadcast(os.fsencode(own).hex(), src=0))))


class Hook(pytorch.Hook):
    """A PyTorch hook whose steps are the iterations of the engines that it is attached to.

    Args:
        out_dir: `{timestamp}` in it becomes the time on rank 0, so every rank must then build
            the hook.
        *args: The other arguments of `tevent.Hook`.
        **kwargs: Likewise, by name.

    Example:
        >>> trainer = Engine(lambda engine, batch: 0.5)  # its output is scalar/train/output
        >>> _ = Hook("runs/ignite").attach(trainer)
        >>> trainer.run([1, 2, 3]).iteration
        3
    """

    def __init__(self, out_dir: _Location = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(_with_timestamp(out_dir), *args, **kwargs)

    def add_listeners(self, session: adapter.Session) -> None:
        super().add_listeners(session)
        self._engines = session.listen(Engines(self))

    def attach(
        self,
        engine: Engine,
        mode: ModeKeys | None = None,
        tag: str | None = None,
        close: bool | None = None,
    ) -> Handlers:
        """Makes each of an engine's iterations a step, and records its output and metrics.

        Args:
            engine: A trainer or an evaluator.
            mode: By default TRAIN for an engine that trains, and EVAL for the others.
            tag: Goes before the names of its results. By default the mode's name in lower case.
            close: Whether the hook closes when the engine completes. By default only a trainer's.

        Returns:
            A handle whose `remove()` takes the hook off this engine.

        Example:
            >>> trainer, evaluator = (Engine(lambda engine, batch: 0.5) for _ in range(2))
            >>> with Hook("runs/engines") as hook:
            ...     _ = hook.attach(trainer), hook.attach(evaluator, tag="validation")
        """
        return self._engines.attach(engine, mode, tag, close)

    def state_dict(self) -> dict[str, Any]:
        """The step counters. It also stores all rows, so that a restart from here has no gap."""
        if not self.session.clock.is_stopped:
            self._engines.checkpoint_begins()
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on after a checkpoint, and after the evaluations that followed it at once.

        Args:
            state: What `state_dict` returned.
        """
        if self.session.require_open():
            self._engines.link.resume_from(state)
        self._engines.iteration_offset = 0

    def close(self) -> None:
        if self.session.clock.is_stopped:
            self._engines.detach()  # a hook that closed itself has left a handler that warns
        super().close()
