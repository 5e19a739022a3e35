"""Each detector reads a `History` and yields clues, or raises `Unchecked`. It is listed here with
the kinds that it looks for."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tevent.analysis._diagnosis.detectors import (
    attention,
    batches,
    depth,
    detached,
    initialization,
    inputs,
    learning_rate,
    loop,
    loss_inputs,
    modes,
    overfitting,
    precision,
    progress,
    spikes,
    stillness,
    units,
    weights,
)
from tevent.analysis._diagnosis.finding import Clue
from tevent.analysis._diagnosis.history import History

Detector = Callable[[History], Iterable[Clue]]

OF_TRENDS: dict[Detector, tuple[str, ...]] = {
    loop.not_cleared: ("gradients_not_cleared",),
    loop.endless_step: (),
    stillness.find: ("no_update", "not_in_optimizer"),
    detached.find: ("detached",),
    modes.training: ("trained_in_eval_mode",),
    modes.validation: ("validated_in_training_mode",),
    learning_rate.too_high: ("learning_rate_too_high",),
    learning_rate.zero: ("learning_rate_zero",),
    weights.crushed: ("weight_decay_too_high",),
    precision.updates_lost: ("updates_lost",),
    precision.scale_collapsed: ("loss_scale_collapsed",),
    precision.near_overflow: ("near_overflow",),
    units.dead: ("dead_units",),
    units.saturated: ("saturated_units",),
    depth.find: ("vanishing_gradients", "exploding_gradients"),
    initialization.find: ("bad_initialization",),
    loss_inputs.find: ("double_softmax", "loss_broadcast"),
    attention.find: ("growing_attention_logits",),
    inputs.not_normalized: ("inputs_not_normalized",),
    batches.repeated: ("repeated_batch",),
    progress.stuck: ("no_progress",),
    progress.diverged: ("divergence",),
    overfitting.find: ("overfitting",),
}
"""These read the whole stretch, which may be thinned."""

OF_EVENTS: dict[Detector, tuple[str, ...]] = {
    spikes.find: ("loss_spike",),
    inputs.corrupt: ("corrupt_batch",),
    weights.tampered: ("unexplained_change",),
}
"""These read every recorded step, some thousands at a time."""
