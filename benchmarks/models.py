"""PyTorch models that the workloads record. All have random weights and no dropout, whose slow
random numbers would make any overhead look smaller."""

from __future__ import annotations

import contextlib
import functools

import torch
from torch import nn

VOCABULARY = 1000


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )


def small_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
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


# Each model's batch has tokens, or else numbers in ten classes. The last shape is for a processor
# that emulates bfloat16, on which a whole batch would take seconds.
MODELS = {
    "small": (small_mlp, (32, 64), (32, 64)),
    "mlp": (mlp, (128, 784), (128, 784)),
    "cnn": (cnn, (32, 3, 32, 32), (1, 3, 32, 32)),
    "transformer": (transformer, (8, 128), (1, 8)),
    "llama": (llama, (4, 128), (1, 8)),
    "narrow": (functools.partial(transformer, 8), (8, 1), (8, 1)),
}
BFLOAT16 = "-bf16"
"""After a model's name, it turns autocast on."""


def emulates_bfloat16() -> bool:
    return not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def batch_shape(name: str, smoke: bool) -> tuple[int, ...]:
    _, whole, cut = MODELS[name.removesuffix(BFLOAT16)]
    return cut if smoke or (name.endswith(BFLOAT16) and emulates_bfloat16()) else whole


class Training:
    """A fresh model with AdamW and random batches, the same each time that it is built."""

    def __init__(self, name: str, smoke: bool) -> None:
        torch.manual_seed(0)
        self.model = MODELS[name.removesuffix(BFLOAT16)][0]()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.criterion = nn.CrossEntropyLoss()
        self.autocast = name.endswith(BFLOAT16)
        shape = 16, *batch_shape(name, smoke)
        if any(isinstance(layer, nn.Embedding) for layer in self.model.modules()):
            self.inputs, self.labels = torch.randint(VOCABULARY, (2, *shape))
        else:
            self.inputs, self.labels = torch.randn(shape), torch.randint(10, shape[:2])
        self.steps = 0

    def step(self) -> None:
        batch = self.steps % len(self.inputs)
        self.optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16) if self.autocast else contextlib.nullcontext():
            output = self.model(self.inputs[batch])
            logits = getattr(output, "logits", output)
            self.loss = self.criterion(logits.flatten(0, -2), self.labels[batch].flatten())
        self.loss.backward()
        self.optimizer.step()
        self.steps += 1


class Weights(nn.Module):
    """Parameters and no computation, so that all the time is the hook's."""

    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        for index, row in enumerate(values):
            self.register_parameter(f"weight{index}", nn.Parameter(row))

    def forward(self) -> tuple[()]:
        return ()
