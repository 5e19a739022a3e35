"""Turns the due collections into the core's requests, once for each combination of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tevent._core.recorder import Request
from tevent.config._collection import CollectionKeys
from tevent.config._naming import HAND_SAVED_KINDS, is_loss
from tevent.config._selection import Selection

_T = TypeVar("_T")
Layer = tuple[str | None, str]
"""A layer's path in its model, and the name of its class."""

_REPLACED = ("gradient", "update", "optimizer_state")  # by a later row of the same step
_OWNER = re.compile(
    r"optimizer_state/(.*)/[^/]*"
    r"|(?:activation_gradient/)?(.*)_(?:in|out)put_\d+"
    r"|(?:gradient/|update/|buffer/|final/)?(.*)",
    re.DOTALL,
)


def _is_model(layer: str | None = None, layer_type: str | None = None) -> bool:
    """A model's own path is empty, unless it is prefixed with a label such as `Net2`."""
    return layer == "" or (layer is not None and layer.rstrip("0123456789") == layer_type)


class Plan:
    """What is wanted at the steps at which one set of collections is due.

    A plan remembers its answers, so a pattern meets each name once. The session makes them.

    Args:
        selection: The hook's collections.
        due: Those that are due, as bits of `selection`.
        matched: Collects the names of the collections that have held a tensor.
        layers: As `Planner.layers`.
        thinned: The kinds of row that the budget leaves out of these steps. `"frozen"` among them
            stands for the parameters that are not trained, which an adapter must leave out itself.

    Example:
        >>> import tevent
        >>> with tevent.Hook("runs/plan", include_collections=["weights"]) as hook:
        ...     hook.begin_step()
        ...     hook.save_scalar("loss", 0.5)
        ...     plan = hook.session.plan
        ...     [bool(plan.request(name, "parameter")) for name in ("fc.weight", "fc.bias")]
        [True, False]
    """

    def __init__(
        self,
        selection: Selection,
        due: int,
        matched: set[str],
        layers: Mapping[str, Layer],
        thinned: frozenset[str] = frozenset(),
    ) -> None:
        self.selection, self._matched, self._layers = selection, matched, layers
        self.due, self.thinned = due, thinned
        self.wants_tensors = self.wants("gradient")  # no kind is thinned less
        self._derived: tuple[object, Any] = (None, None)
        self._requests: dict[tuple[str, str, tuple[str, ...]], Request | None] = {}
        self.layer_requests: dict[tuple[str, str], list[Request | None]] = {}
        """The same by prefix and kind, so that a layer's call need not spell out a name."""
        self.on_host: dict[Request, Request] = {}
        """Requests with a digest, in place of some without. On a GPU it would take a copy."""

    def request(self, name: str, kind: str, collections: tuple[str, ...] = ()) -> Request | None:
        """What `Sink.record` is to do with a tensor.

        Args:
            name: The name that it is stored under.
            kind: A kind of row, such as `"parameter"`, `"gradient"`, `"input"` or `"output"`.
            collections: Those that it belongs to whether they are active or not. `default` only
                takes in what no other collection holds.

        Returns:
            None if the tensor is not due, unless it is a loss, which is examined at every step.
        """
        key = name, kind, collections
        try:
            return self._requests[key]
        except KeyError:
            request = self._requests[key] = self._decide(*key)
            return request

    def excuse(self, collection: str) -> None:
        """Spares a collection the warning that it has matched nothing.

        Args:
            collection: The name of one that is empty for a known reason.
        """
        self._matched.add(collection)

    def derived(self, version: object, derive: Callable[[], _T]) -> _T:
        """Keeps one thing that an adapter works out from this plan, such as its due parameters.

        Args:
            version: Stands for the models as they are. Another object makes the result stale.
            derive: Works the result out.
        """
        if self._derived[0] is not version:
            self._derived = version, derive()
        result: _T = self._derived[1]
        return result

    def forget(self) -> None:
        """Lets go of its answers, and of what `derived` keeps."""
        self._derived, self._requests = (None, None), {}
        self.layer_requests, self.on_host = {}, {}

    def _due_of(self, kind: str) -> int:
        return self.due & ~self.selection.every_step if kind in self.thinned else self.due

    def wants(self, kind: str) -> bool:
        """Whether any tensor of a kind may be due.

        Args:
            kind: As for `request`.
        """
        return bool(self._due_of(kind) & self.selection.active)

    def _layer_of(self, name: str, kind: str) -> dict[str, Any]:
        match = None if kind in HAND_SAVED_KINDS else _OWNER.fullmatch(name)
        layer = match and self._layers.get(match[match.lastindex or 0])
        return dict(zip(("layer", "layer_type"), layer or (), strict=False))

    def _decide(self, name: str, kind: str, collections: tuple[str, ...]) -> Request | None:
        selection = self.selection
        holding, layer = selection.holding(name), self._layer_of(name, kind)
        if kind == "input" and not _is_model(**layer):  # it repeats some output
            holding &= ~selection.watched
        if not (holding and collections == (CollectionKeys.DEFAULT,)):
            holding |= selection.bits_of(collections)
        holders = {collection.name for collection in selection.named_by(holding)}
        self._matched.update(holders)
        loss = CollectionKeys.LOSSES in holders or is_loss(name, kind)
        if loss and kind == "output":
            kind = "loss"
        due = holding & self._due_of(kind)
        # The pattern of `losses` may also take in a parameter, which is not worth a look each step.
        if not (due or (loss and kind in ("loss", *HAND_SAVED_KINDS))):
            return None
        wanted = vars(selection.wanted(due or holding)) | layer
        made = Request(name, kind, **wanted, replaces=kind in _REPLACED, loss=loss, due=bool(due))
        if kind == "input" and due & selection.watched:
            self.on_host[made] = made.changed(digest=True)
        return made
