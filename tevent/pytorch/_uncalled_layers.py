"""Finds the selected layers whose calls have never reached the hook."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from tevent.adapter import Plan
from tevent.config import CollectionKeys
from tevent.pytorch._names import Root, is_callable
from tevent.pytorch._taps import Taps


def uncalled_layers(root: Root, taps: dict[str, Taps], plan: Plan) -> list[str]:
    """Most models have a layer that is never called, so a pattern that selects all layers alike
    counts only where a whole model, or a whole compiled part, was not called."""
    selection, layers = plan.selection, root.layers

    def holders(name: str) -> int:
        probes = f"{name}_input_0", f"{name}_output_0", f"activation_gradient/{name}_output_0"
        bits = selection.holding(probes[0]) | selection.holding(probes[1])
        return (bits | selection.holding(probes[2])) & plan.due

    losses = selection.bits_of([CollectionKeys.LOSSES])
    due = {
        name: each
        for name, each in taps.items()
        if each.attached and is_callable(layers[name]) and holders(name) & ~losses
    }
    unheard = {name for name, each in due.items() if not each.fired}
    catch_all = holders("\0") | losses
    uncalled = {name for name in unheard if name == root.label or holders(name) & ~catch_all}
    for part in _wholes(root.module) if unheard else ():
        inner = {id(module) for module in part.modules() if module is not part}
        names = {name for name in due if id(layers[name]) in inner}
        if names <= unheard:
            uncalled |= names
    for name in uncalled:
        for collection in selection.named_by(holders(name)):
            plan.excuse(collection.name)
    return [name for name in due if name in uncalled]


def _is_graphed(module: nn.Module) -> bool:
    return "make_graphed_callables" in getattr(vars(module).get("forward"), "__qualname__", "")


def _wholes(model: nn.Module) -> Iterator[nn.Module]:
    yield model
    for module in model.modules():
        if "_orig_mod" in module._modules:
            yield module._orig_mod  # type: ignore[misc]
        elif getattr(module, "_compiled_call_impl", None) or _is_graphed(module):
            yield module
