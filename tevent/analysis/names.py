"""What a tensor's name and kind say of its place in the model."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable

from tevent.config.patterns import checked_patterns

Patterns = str | Iterable[str] | None

GRADIENT_KINDS = ("gradient", "activation_gradient")
LAYER_KINDS = ("input", "output", "loss")
HAND_SAVED_KINDS = ("custom", "scalar")
LOSS_SCALE, STEP_SKIPPED = "scalar/loss_scale", "scalar/step_skipped"

_LAYER_TENSOR = re.compile(r"(.+)_(?:in|out)put_\d+", re.DOTALL)
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_GRADIENT = re.compile(r"grad(ient)?s?(norms?)?")
_remembered = functools.lru_cache(1 << 16)  # each piece of a run asks of the same names


def chooser(regex: Patterns = None, ignore: Patterns = None) -> Callable[[str], bool]:
    """Whether a name matches one of `regex`, if that is given, and none of `ignore`."""
    wanted = list(map(re.compile, checked_patterns("" if regex is None else regex)))
    unwanted = list(map(re.compile, checked_patterns([] if ignore is None else ignore)))
    return functools.cache(
        lambda name: (
            any(p.search(name) for p in wanted) and not any(p.search(name) for p in unwanted)
        )
    )


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


@_remembered
def names_a_gradient(name: str) -> bool:
    """For a tensor saved by hand: `grads.w` or `scalar/gradNorm`, but not `grad_penalty_loss`."""
    return any(map(_GRADIENT.fullmatch, _words(name))) and not names_a_loss(name)


@_remembered
def names_a_loss(name: str) -> bool:
    """For a tensor saved by hand: `val_loss`, but not `loss_fn.weight`."""
    return _words(name)[-1:] in (["loss"], ["losses"])


def is_loss(name: str, kind: str) -> bool:
    if kind == "scalar":
        letters = "".join(_words(name))
        return "loss" in letters and "lossscal" not in letters
    return kind == "loss" or (kind == "custom" and names_a_loss(name))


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
