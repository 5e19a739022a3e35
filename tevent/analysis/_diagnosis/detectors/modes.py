"""A model that is trained under `eval()`, or validated without it."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History, Unchecked
from tevent.trials._descriptions import some
from tevent.trials._rows import EVAL

_MODAL_CLASSES = re.compile("Dropout|BatchNorm")
_STEPS = 10


def _modal_layers(h: History) -> list[str]:
    """Those whose results depend on the mode. Not every hook says so; then their classes tell."""
    if not (flags := h.states("training/")):
        raise Unchecked("only tevent.watch records which layers are in training mode")
    if modal := h.states("modal/"):
        return [name for name, (_, values) in modal.items() if values[-1] and name in flags]
    layers = {t.owner for t in h.outputs.tensors if _MODAL_CLASSES.search(t.layer_type)}
    return sorted(layers.intersection(flags))


def _words(h: History, modal: list[str]) -> str:
    tensors = [tensor for tensor in h.outputs.tensors if tensor.owner in modal]
    return named(tensors[0], tensors) if tensors else f"the layers {some(modal, 3)}"


def training(h: History) -> Iterator[Clue]:
    modal, flags = _modal_layers(h), h.states("training/")
    if not modal:
        return
    # A frozen part may stay in eval() on purpose, but then its model or some other part does not.
    is_eval = h.parameters.recorded & h.gradients.recorded
    for steps, values in flags.values():
        is_eval &= np.append(0, values)[np.searchsorted(steps, h.steps, "right")] == 0
    if h.rates:  # without an update it is an attack, or a measure of importance
        is_eval &= np.isin(h.steps, h.rates[0].steps) | (h.updates["l2"] > 0).any(1)
    seen = h.steps[is_eval]
    if len(seen) < 2 or seen[-1] - seen[0] < _STEPS:
        return
    since, (steps, values) = seen[0], flags[modal[0]]
    at = h.onset(since, h.parameters.recorded)
    ends = [end for loss in h.validations[:1] for end in loss.steps if at.earliest <= end < since]
    if ends and since > h.steps[0]:  # the first validation since it was last seen in training mode
        at = h.moment(ends[0] + 1, at.earliest)
    yield Clue(
        "trained_in_eval_mode",
        at,
        f"From {at} on, the model is trained in eval mode, which changes {_words(h, modal)}.",
        series(h, "in training mode", np.append(values, values[-1]), np.append(steps, h.span[1])),
    )


def validation(h: History) -> Iterator[Clue]:
    modal, named = _modal_layers(h), h.states("training/", EVAL)
    is_validated = any(len(loss.steps) > 1 for loss in h.validations) and bool(named)
    # Beside a validation under eval(), such a loss is more likely a probe of the training.
    seen = [] if is_validated else [*h.states("validates_in_training/").values()]
    if all(values[-1] for _, values in named.values()):  # under set_mode(EVAL)
        seen += [named[layer] for layer in modal[:1] if layer in named]
    for steps, values in seen[:1] if modal else ():
        if values[-1]:
            yield Clue(
                "validated_in_training_mode",
                at := h.moment(steps[-1]),
                f"From {at} on, the model is validated in training mode, which changes "
                f"{_words(h, modal)}.",
                series(h, "training loss", h.losses[0])
                if h.losses
                else series(h, "in training mode", values, steps),
            )
