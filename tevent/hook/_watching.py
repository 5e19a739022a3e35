"""Builds the hook behind `tevent.watch`, for any framework."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from tevent._session.budget import Budget
from tevent._session.routine import Routine
from tevent._store.files.folder import Location
from tevent.config import Collection, CollectionKeys, ReductionConfig, SaveConfig, _validators
from tevent.config._collection import WATCHED
from tevent.exceptions import SMDebugValueError
from tevent.hook._hook import Hook

_H = TypeVar("_H", bound=Hook)
BUDGET = 0.02
_COLLECTIONS = (
    *(CollectionKeys.WEIGHTS, CollectionKeys.BIASES, CollectionKeys.GRADIENTS),
    *(CollectionKeys.UPDATES, CollectionKeys.BUFFERS),
)


def checked_budget(budget: object) -> float | None:
    share = None if budget is None else _validators.positive_number(budget, "budget")
    if share is not None and share >= 1:
        raise SMDebugValueError(
            f"budget must be a share of the training time below 1, such as 0.02 for 2%, not "
            f"{budget!r}; None records everything"
        )
    return share


def watching_hook(
    hook_class: type[_H],
    out_dir: Location | None = None,
    budget: float | None = BUDGET,
    arguments: Mapping[str, Any] | None = None,
) -> _H:
    """A hook with the collections, the schedule and the budget of `tevent.watch`, and no model yet.

    Args:
        hook_class: The framework's `Hook`.
        out_dir: As for `tevent.watch`.
        budget: Likewise.
        arguments: The other arguments of `hook_class`.

    Example:
        >>> watching_hook(Hook, "runs/watching").close()
    """
    share = checked_budget(budget)
    defaults = {"reduction_config": ReductionConfig(), "save_config": SaveConfig(save_interval=1)}
    arguments = {**defaults, **(arguments or {})}
    asked = arguments.get("include_collections")
    arguments["include_collections"] = [asked, *_COLLECTIONS, Collection(WATCHED, [".*"])]
    hook = hook_class(out_dir or os.environ.get("TEVENT_DIR") or "tevent-runs/run", **arguments)
    session = hook.session
    session.planner.excuse(*_COLLECTIONS, WATCHED)
    if share is not None:
        session.budget = session.listen(Budget(session, share))
        session.routine = Routine(session)
    return hook
