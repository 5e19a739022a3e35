"""What the adapters of training libraries share: their metrics, their steps and their stops."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tevent._core.recorder import Request
from tevent._session.counters import GLOBAL
from tevent._session.nested import named_leaves
from tevent.config._collection import CollectionKeys
from tevent.config._naming import names_a_loss
from tevent.exceptions import SMDebugTypeError

if TYPE_CHECKING:
    from tevent.hook import Hook


def _is_series(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, numbers.Number) for item in value)


def numeric_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The numbers and tensors in `value`. A list of numbers is one tensor."""
    if isinstance(value, Mapping | tuple | list) and not _is_series(value):
        keys = value if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
        children = value.values() if isinstance(value, Mapping) else value
        for key, child in zip(keys, children, strict=True):
            yield from numeric_leaves(f"{name}.{key}", child)
    elif _is_series(value):
        yield name, value
    else:
        for path, leaf in named_leaves(value, (name,)):
            if not isinstance(leaf, str) and (is_number(leaf) or hasattr(leaf, "shape")):
                yield path, leaf


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0


def record_number(hook: Hook, name: str, value: Any) -> None:
    """The script did not hand it over, so it is not to fail over it."""
    try:
        hook.save_scalar(name, value)
    except SMDebugTypeError as error:
        hook._skip(f"scalar/{name}", error)


def record_metric(hook: Hook, name: str, value: Any) -> None:
    """Whatever the schedules say: a number as `scalar/<name>`, a tensor as `metrics/<name>`."""
    for path, leaf in numeric_leaves(name, value):
        if is_number(leaf):
            record_number(hook, path, leaf)
        elif hook._plan_for_saving():
            hook._enrol(f"metrics/{path}", (CollectionKeys.METRICS,))
            request = Request(f"metrics/{path}", "custom", keep=True, loss=names_a_loss(path))
            hook._record(request, leaf)


def resume_at(hook: Hook, train_step: int) -> bool:
    """Tells the hook the coming TRAIN step, if the global step follows from that. Going back, it
    does so only in a run of nothing but training: the other steps in between are not known."""
    counters = hook._counters
    lead = train_step - (counters["TRAIN"] + 1)
    if lead < 0 and counters[GLOBAL] != counters["TRAIN"]:
        return False
    hook._load_counters({**counters, **{name: counters[name] + lead for name in (GLOBAL, "TRAIN")}})
    return True


def all_ranks_stop(hook: Hook) -> bool:
    """A rank that left its loop alone would leave the others waiting for it."""
    if hook._stop._synchronised or hook._attempt.rank.world_size == 1:
        return hook.should_stop
    if hook._attempt.writer and hook.should_stop:
        hook._warn_once(
            "unsynchronised stop",
            "a rule has asked for a stop, but several ranks stop only with sync_stop=True",
        )
    return False
