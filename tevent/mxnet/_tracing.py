"""Finds the Symbols that a hybridized block's layers take and give."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mxnet.gluon import Block, HybridBlock
from mxnet.name import NameManager
from mxnet.symbol import Symbol

from tevent.adapter import leaves_of_type
from tevent.mxnet._names import descendants
from tevent.mxnet._taps import Tap


class Sighting(NamedTuple):
    layer: Block
    side: str  # "input" or "output"
    symbol: Symbol


def trace(block: HybridBlock, args: Sequence[Any]) -> tuple[Symbol, list[Sighting]]:
    """The block's graph, and each tensor in the order in which an unhybridized call meets it."""
    sightings: list[Sighting] = []

    def note(layer: Block, side: str, nested: Any) -> None:
        for group in leaves_of_type(nested, Symbol):
            count = len(group.list_outputs())
            singles = [group] if count == 1 else [group[index] for index in range(count)]
            sightings.extend(Sighting(layer, side, symbol) for symbol in singles)

    def layer_called(layer: Block, forward: Callable[..., Any], *inputs: Any) -> Any:
        note(layer, "input", inputs)
        outputs = forward(*inputs)
        note(layer, "output", outputs)
        return outputs

    with contextlib.ExitStack() as undo:
        for layer in set(descendants(block)):
            undo.callback(Tap(layer, "forward", functools.partial(layer_called, layer)).remove)
        if block._cached_graph:  # traced earlier, unobserved: trace again, and leave no mark
            for name in ("_cached_graph", "_in_format", "_out_format"):
                undo.callback(setattr, block, name, getattr(block, name))
            undo.enter_context(NameManager())
            block._cached_graph = ()
        _, graph = block._get_graph(*args)
    return graph, sightings


def same_computation(first: Symbol, second: Symbol) -> bool:
    return first is second or _structure(first) == _structure(second)


def _structure(graph: Symbol) -> Any:
    """Without what each trace numbers anew: operators' names, and versions of mutable inputs."""
    document = json.loads(graph.tojson())
    for node in document["nodes"]:
        if node["op"] != "null":
            del node["name"]
            node["inputs"] = [entry[:2] for entry in node["inputs"]]
    return document
