"""PyTorch models that the workloads record."""

from __future__ import annotations

import torch
from torch import nn

VOCABULARY = 1000


def transformer(width: int = 256) -> nn.Module:
    """Without dropout, whose slow random numbers would make any overhead look smaller."""
    blocks = (
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(4)
    )
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY))


class Weights(nn.Module):
    """Parameters and no computation, so that all the time is the hook's."""

    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        for index, row in enumerate(values):
            self.register_parameter(f"weight{index}", nn.Parameter(row))

    def forward(self) -> tuple[()]:
        return ()
