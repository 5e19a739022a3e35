"""Tells whether the tensor that `backward` is called on is made of recorded losses alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

_MOST_NODES = 1024
_TRAINED_OPERANDS = {"AddBackward": 2, "MulBackward": 1, "DivBackward": 1}


def mark(loss: torch.Tensor) -> bool:
    """Notes in autograd's graph, so as to keep none of it alive, that a loss is recorded.
    Returns False for one that has no place there."""
    if (node := loss.grad_fn) is not None:
        node.metadata["tevent", loss.output_nr] = True  # type: ignore[index]
    return node is not None


def _terms(tensor: torch.Tensor) -> Iterator[tuple[Any, int]]:
    """The nodes and outputs of which it is a weighted sum. It looks no further than a mark."""
    waiting: list[tuple[Any, int]] = [(tensor.grad_fn, tensor.output_nr)]
    for _ in range(_MOST_NODES):
        if not waiting:
            return
        node, output = waiting.pop()
        if node is not None and ("tevent", output) not in node.metadata:
            sources = [source for source in node.next_functions if source[0] is not None]
            if len(sources) == _TRAINED_OPERANDS.get(node.name()[:-1]):
                waiting += sources
                continue
        yield node, output
    yield from waiting


def is_recorded(tensor: torch.Tensor) -> bool:
    return all(node and ("tevent", output) in node.metadata for node, output in _terms(tensor))


def is_multiple(tensor: torch.Tensor, of: torch.Tensor) -> bool:
    """Whether it is that tensor, perhaps divided by the number of micro-batches."""
    return of.grad_fn is not None and list(_terms(tensor)) == [(of.grad_fn, of.output_nr)]
