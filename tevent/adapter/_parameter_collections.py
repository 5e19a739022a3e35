"""Sorts the parameters of a framework in which running statistics are parameters too."""

from __future__ import annotations

from collections.abc import Iterable

from tevent._core.recorder import Request
from tevent._session.plan import Plan
from tevent._session.session import Session
from tevent._store.format import FROZEN
from tevent.config._collection import BUILT_IN_COLLECTIONS, WATCHED, CollectionKeys

_BUFFERS = (
    *("running_mean", "running_var", "num_batches_tracked"),
    *("moving_mean", "moving_variance"),
)


def is_buffer(name: str) -> bool:
    return name.endswith(_BUFFERS)


def parameter_request(plan: Plan, name: str, is_trained: bool) -> Request | None:
    """As `Plan.request`. Under `tevent.watch` it also knows buffers and frozen parameters.

    Args:
        plan: The step's plan.
        name: The parameter's.
        is_trained: Whether it takes gradients.
    """
    if not is_trained and plan.selection.watched:
        if is_buffer(name):
            return plan.request(name, "buffer")
        if FROZEN in plan.thinned and plan.selection.is_thinned:
            return None
    return plan.request(name, "parameter")


def collect_parameters(session: Session, names: Iterable[str]) -> None:
    """Adds a norm's `beta` to `biases`, and each other parameter that both lack to `weights`.

    Under `tevent.watch` it adds running statistics to `buffers` too.
    A collection whose pattern the script has replaced is left alone. `Session.replan` must follow.

    Args:
        session: The hook's session.
        names: The names of all parameters.

    Example:
        >>> import tevent
        >>> with tevent.Hook("runs/norm") as hook:
        ...     collect_parameters(hook.session, ["norm.gamma", "norm.beta"])
        ...     hook.get_collection("weights").matches("norm.gamma")
        True
    """
    manager = session.planner.settings.collection_manager
    for name in names:
        if is_buffer(name) and WATCHED in manager.collections:
            manager.get(CollectionKeys.BUFFERS).add_tensor_name(name)
        if "weight" not in name and "bias" not in name:
            key = CollectionKeys.BIASES if name.endswith("beta") else CollectionKeys.WEIGHTS
            collection = manager.get(key)
            if BUILT_IN_COLLECTIONS[key][0] in collection.include_regex:
                collection.add_tensor_name(name)
