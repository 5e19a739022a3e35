"""`tevent.watch`, in the manner of Ignite's own handlers."""

from __future__ import annotations

import os
from typing import Any

from ignite.engine import Engine

from tevent.adapter import BUDGET, HookSource
from tevent.config import ModeKeys
from tevent.ignite._engines import engines_of
from tevent.ignite._handlers import Handlers
from tevent.pytorch import Hook


class TeventHandler:
    """Records a model as `tevent.watch` does, and lets the script name its engines.

    Args:
        model: The model, or a list of them.
        out_dir: As for `tevent.watch`.
        budget: Likewise.
        **hook_arguments: Likewise.

    Attributes:
        hook: It stays open when the trainer completes.

    Example:
        >>> import torch
        >>> handler = TeventHandler(model := torch.nn.Linear(2, 1), out_dir="runs/handler")
        >>> _ = handler.attach(Engine(lambda engine, batch: model(batch)), tag="validation")
        >>> handler.hook.close()
    """

    def __init__(
        self,
        model: Any,
        *,
        out_dir: str | os.PathLike[str] | None = None,
        budget: float | None = BUDGET,
        **hook_arguments: Any,
    ) -> None:
        models = model if isinstance(model, list | tuple) else [model]
        self.hook = HookSource(Hook, None, out_dir, budget, hook_arguments).hook_for(*models)

    def attach(
        self, engine: Engine, mode: ModeKeys | None = None, tag: str | None = None
    ) -> Handlers:
        """Records an engine's steps and results. Others that call the model are found.

        Args:
            engine: A trainer or an evaluator.
            mode: As for `Hook.attach`.
            tag: Likewise.

        Example:
            >>> import torch
            >>> handler = TeventHandler(torch.nn.Linear(2, 1), out_dir="runs/attached")
            >>> handler.attach(Engine(lambda engine, batch: 0.5)).remove()
            >>> handler.hook.close()
        """
        return engines_of(self.hook).attach(engine, mode, tag, close=False)
