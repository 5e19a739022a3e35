"""PyTorch models that the workloads record. All have random weights and no dropout, whose slow
random numbers would make any overhead look smaller."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

VOCABULARY = 1000


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.norm1 = _convolution(inputs, outputs, 3, stride)
        self.conv2, self.norm2 = _convolution(outputs, outputs, 3, 1)
        self.relu1, self.relu2 = nn.ReLU(), nn.ReLU()
        self.down = nn.Sequential(*_convolution(inputs, outputs, 1, 2)) if stride > 1 else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.norm2(self.conv2(self.relu1(self.norm1(self.conv1(x)))))
        return self.relu2(y + (self.down(x) if self.down else x))


def cnn() -> nn.Module:
    """ResNet-8, with 32, 64 and 128 channels."""
    blocks = Residual(32, 32), Residual(32, 64), Residual(64, 128)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(*_convolution(3, 32, 3, 1), nn.ReLU(), *blocks, *head)


def transformer(width: int = 256) -> nn.Module:
    blocks = (
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(4)
    )
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY))


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes, **heads))


@dataclass(frozen=True)
class Task:
    """A model, and the shape of its batch: of tokens, or else of numbers in ten classes."""

    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    takes_tokens: bool = False

    def batch(self, smoke: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Random inputs and labels."""
        if self.takes_tokens:
            inputs, labels = torch.randint(VOCABULARY, (2, *((1, 2) if smoke else self.shape)))
            return inputs, labels.flatten()
        inputs = torch.randn(2 if smoke else self.shape[0], *self.shape[1:])
        return inputs, torch.randint(10, (len(inputs),))


TASKS = {
    "mlp": Task(mlp, (128, 784)),
    "cnn": Task(cnn, (32, 3, 32, 32)),
    "transformer": Task(transformer, (8, 128), takes_tokens=True),
    "llama": Task(llama, (4, 128), takes_tokens=True),
}


class Weights(nn.Module):
    """Parameters and no computation, so that all the time is the hook's."""

    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        for index, row in enumerate(values):
            self.register_parameter(f"weight{index}", nn.Parameter(row))

    def forward(self) -> tuple[()]:
        return ()
