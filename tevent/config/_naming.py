"""Tells losses and gradients by their kind or, if they were saved by hand, by their name."""

from __future__ import annotations

import functools
import re

GRADIENT_KINDS = ("gradient", "activation_gradient")
HAND_SAVED_KINDS = ("custom", "scalar")
FINAL = "final/"  # the prefix of a parameter that is saved as the job ends

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_GRADIENT = re.compile(r"\bgrad(ient)?s?(norms?)?\b")
_LOSS = re.compile(r"(?<!\b[fg])loss(es)?\b(?!.* (scal|weight|bias|coef|mask|input|grad))")
_remembered = functools.lru_cache(1 << 16)  # readers ask about the same names again and again


def _words(name: str) -> str:
    return " ".join(_WORDS.findall(name)).lower()


@_remembered
def names_a_loss(name: str) -> bool:
    """True for `val_loss` or `loss/train`, but not for `loss_scale` or `loss_fn.weight`."""
    return bool(_LOSS.search(_words(name)))


@_remembered
def names_a_gradient(name: str) -> bool:
    """True for `grads.w` or `scalar/gradNorm`, but not for `grad_penalty_loss`."""
    return bool(_GRADIENT.search(_words(name))) and not names_a_loss(name)


def is_loss(name: str, kind: str) -> bool:
    return kind == "loss" or (kind in HAND_SAVED_KINDS and names_a_loss(name))
