"""Runs a hybridized block so that the inputs and outputs of its layers can be seen."""

from __future__ import annotations

import copy
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mxnet.gluon import Block, HybridBlock
from mxnet.ndarray import CachedOp, NDArray
from mxnet.symbol import Group, Symbol

from tevent.adapter import leaves_of_type
from tevent.mxnet._monitor import listening, monitor
from tevent.mxnet._names import descendants
from tevent.mxnet._tracing import Sighting, same_computation, trace

Entry = bytes | str
"""A tensor of the graph: bytes for an output of a node, str for the name of a variable."""


class LayerTensor(NamedTuple):
    layer: Block
    side: str
    entry: Entry | None


# By the id of either operator, so that two hooks on one block share its twin.
_twins: weakref.WeakValueDictionary[int, Twin] = weakref.WeakValueDictionary()


def twin_of(block: HybridBlock, args: Sequence[Any]) -> Twin:
    """The caller holds it for as long as it may be wanted again."""
    return _twins.get(id(block._cached_op)) or Twin(block, args)


class Twin:
    """A second cached operator with the same computation, which reports its nodes' outputs.

    The block's own operator is left alone: an op hook cannot be taken off again, it slows every
    call, and under `static_shape` it misses most nodes. If there can be no twin, `obstacle` says
    why, and no tensor has an entry.
    """

    def __init__(self, block: HybridBlock, args: Sequence[Any]) -> None:
        self.obstacle = ""
        self.outputs: dict[Entry, int] = {}
        """The tensors that the block's own operator returns, with their places in its result."""
        self._operator: CachedOp | None = None
        self._entries: dict[bytes, bytes] = {}
        try:
            graph, sightings = trace(block, args)
            if block._cached_op is None:
                block._build_cache(*args)
            if same_computation(graph, block._cached_graph[1]):
                self._build(block, graph, sightings)
            else:
                self._give_up(block, "its graph differs from its code, as after optimize_for()")
        except Exception as error:  # if the block is at fault, its own call raises it again
            self._give_up(block, f"tracing it raised {error!r}")
        self._own_operator = block._cached_op  # held, so that its id cannot be reused
        for operator in filter(None, (self._own_operator, self._operator)):
            _twins[id(operator)] = self

    def _give_up(self, block: HybridBlock, obstacle: str) -> None:
        self.obstacle = obstacle
        self.tensors = [
            LayerTensor(layer, side, None)
            for layer in descendants(block)
            for side in ("input", "output")
        ]

    def _build(self, block: HybridBlock, graph: Symbol, sightings: list[Sighting]) -> None:
        output_count = len(graph.list_outputs())
        symbols = [graph, *(sighting.symbol for sighting in sightings)]
        own = copy.deepcopy(Group(symbols, type(graph)))
        document = json.loads(own.tojson())
        returned = [head[:2] for head in document["heads"][:output_count]]
        self.tensors = []
        for position, (layer, side, _) in enumerate(sightings, output_count):
            number, output, _ = document["heads"][position]
            node = document["nodes"][number]
            entry = (
                node["name"] if node["op"] == "null" else self._label(own[position], number, output)
            )
            self.tensors.append(LayerTensor(layer, side, entry))
            if [number, output] in returned:
                self.outputs[entry] = returned.index([number, output])

        self._variables = dict(zip(graph.list_inputs(), block._cached_op_args, strict=True))
        is_data = [flag for flag, _ in block._cached_op_args]
        flags = {
            "data_indices": [index for index, flag in enumerate(is_data) if flag],
            "param_indices": [index for index, flag in enumerate(is_data) if not flag],
            **dict(block._flags),
            "static_shape": False,
        }
        outputs = Group([own[index] for index in range(output_count)], type(graph))
        operator = CachedOp(outputs, list(flags.items()))
        monitor(operator)
        self._operator = operator

    def _label(self, symbol: Symbol, node_number: int, output: int) -> bytes:
        """Renames the node, since a layer that is called twice gives two nodes one name."""
        symbol._set_attr(name=f"tevent{node_number}")
        entry = f"tevent{node_number}_{output}".encode()
        # The op hook names an output if its operator does, and numbers it otherwise.
        self._entries[entry] = self._entries[symbol.list_outputs()[0].encode()] = entry
        return entry

    def run(
        self,
        block: HybridBlock,
        call: Callable[..., Any],
        args: Sequence[Any],
        report: Callable[[Entry, NDArray], None],
    ) -> Any:
        """Does `call(*args)` on the twin. `report` must be done with each array when it returns."""
        if self._operator is None:
            return call(*args)
        data = leaves_of_type(args, NDArray)
        for name in dict.fromkeys(tensor.entry for tensor in self.tensors):
            if name in self._variables:
                is_data, source = self._variables[name]
                report(name, data[source] if is_data else source.data())  # type: ignore[arg-type]

        def node_queued(name: bytes, array: NDArray) -> None:
            if entry := self._entries.get(name):
                report(entry, array)

        block._cached_op = self._operator
        try:
            with listening(node_queued):
                return call(*args)
        finally:
            block._cached_op = self._own_operator
