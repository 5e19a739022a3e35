"""What a tensor's name and kind say of its place in the model."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tevent.config._naming import HAND_SAVED_KINDS

LAYER_KINDS = ("input", "output", "loss")
LOSS_SCALE, STEP_SKIPPED = "scalar/loss_scale", "scalar/step_skipped"
RATES = re.compile(r"scalar/learning_rate[\d.]*")
# A fused layer, such as `ConvReLU2d`, has a ReLU's output and not its input.
RELU_CLASSES = r"(?i)^(?!.*leaky|[pr]relu).*relu"
SQUASHING_CLASSES = r"(?i)^(tanh|sigmoid)$"

_LAYER_TENSOR = re.compile(r"(.+)_(?:in|out)put_\d+", re.DOTALL)


def is_setting(name: str, kind: str = "") -> bool:
    """Whether it is a learning rate, or a loss scaler's row. `Rows.where` also passes a kind."""
    return bool(RATES.fullmatch(name)) or name in (LOSS_SCALE, STEP_SKIPPED)


def layer_of(name: str) -> str | None:
    """`fc1` for `fc1_output_0`."""
    match = _LAYER_TENSOR.fullmatch(name)
    return match[1] if match else None


def module_of(name: str, kind: str, layers: Iterable[str]) -> str | None:
    """The layer that a tensor belongs to. That of a parameter must be among `layers`."""
    if kind in LAYER_KINDS:
        return layer_of(name)
    if kind in HAND_SAVED_KINDS:
        return None
    stem = name if kind == "parameter" else name.partition("/")[2].partition("/")[0]
    if kind == "activation_gradient":
        return layer_of(stem)
    # PyTorch has `Net_block.fc.weight` for the layer `block.fc`, and MXNet `conv0_weight`.
    dotted = f".{stem.replace('_', '.')}"
    owners = []
    for layer in layers:
        part = f".{layer.replace('_', '.')}."
        end = dotted.rfind(part) + len(part) - 1
        if part in dotted and "." not in stem[end:]:
            owners.append((end, len(layer), layer))
    return max(owners)[2] if owners else None
