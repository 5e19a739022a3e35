"""What a tensor's name and kind say of its place in the model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from tevent.config.patterns import checked_patterns

Patterns = str | Iterable[str] | None

GRADIENT_KINDS = ("gradient", "activation_gradient")
LAYER_KINDS = ("input", "output", "loss")
HAND_SAVED_KINDS = ("custom", "scalar")
LOSS_SCALE, STEP_SKIPPED = "scalar/loss_scale", "scalar/step_skipped"

_LAYER_TENSOR = re.compile(r"(.+)_(?:in|out)put_\d+", re.DOTALL)
_GRADIENT = re.compile(r"(?<![a-z])grad", re.IGNORECASE)


def chooser(regex: Patterns = None, ignore: Patterns = None) -> Callable[[str], bool]:
    """Whether a name matches one of `regex`, if that is given, and none of `ignore`."""
    wanted = list(map(re.compile, checked_patterns("" if regex is None else regex)))
    unwanted = list(map(re.compile, checked_patterns([] if ignore is None else ignore)))
    return lambda name: (
        any(p.search(name) for p in wanted) and not any(p.search(name) for p in unwanted)
    )


def names_a_gradient(name: str) -> bool:
    """For a tensor saved by hand, such as `grads.w` or `scalar/grad_norm`."""
    return bool(_GRADIENT.search(name))


def is_loss(name: str, kind: str) -> bool:
    by_name = "loss" in name.lower() and not name.startswith(LOSS_SCALE)
    return kind == "loss" or (kind == "scalar" and by_name)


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
