"""Has `weights` and `biases` hold the parameters that their patterns miss."""

from __future__ import annotations

from collections.abc import Iterable

from tevent._session.session import Session
from tevent.config._collection import BUILT_IN_COLLECTIONS, CollectionKeys


def collect_parameters(session: Session, names: Iterable[str]) -> None:
    """Adds a norm's `beta` to `biases`, and each other parameter that both lack to `weights`.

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
    for name in names:
        if "weight" not in name and "bias" not in name:
            key = CollectionKeys.BIASES if name.endswith("beta") else CollectionKeys.WEIGHTS
            collection = session.planner.settings.collection_manager.get(key)
            if BUILT_IN_COLLECTIONS[key][0] in collection.include_regex:
                collection.add_tensor_name(name)
