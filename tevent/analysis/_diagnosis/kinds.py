"""The kinds of finding: what to try for each, and what each can lead to."""

from __future__ import annotations

from typing import NamedTuple

OUTCOMES = frozenset({"loss_spike", "divergence", "nonfinite", "no_progress", "overfitting"})
"""These are harm. The other kinds are its causes."""
_STALL = frozenset({"no_progress", "overfitting", "updates_lost"})
_DEATH = _STALL | {"dead_units", "saturated_units", "vanishing_gradients", "divergence"}
_COLLAPSE = _DEATH | {"loss_spike", "nonfinite", "loss_scale_collapsed", "near_overflow"}
_UPSET = _COLLAPSE | {"exploding_gradients", "growing_attention_logits"}
_HUGE = _UPSET | {"learning_rate_too_high", "corrupt_batch"}


class Kind(NamedTuple):
    leads_to: frozenset[str]
    advice: str
    is_passing: bool = False
    """Whether it is one event, which explains only what follows soon."""


# Of two clues that begin together and could each explain the other, the one listed first does.
KINDS = {
    "learning_rate_zero": Kind(
        _STALL | {"no_update"},
        "Check the schedule's length, and whether scheduler.step() belongs at each step or at each "
        "epoch.",
    ),
    "no_update": Kind(
        _STALL | {"gradients_not_cleared", "not_in_optimizer"},
        "Call optimizer.step() after backward() and before zero_grad(), on an optimizer that holds "
        "this model's parameters.",
    ),
    "gradients_not_cleared": Kind(_HUGE, "Call optimizer.zero_grad() once for each update."),
    "not_in_optimizer": Kind(
        _STALL | {"unexplained_change", "loss_spike", "divergence", "corrupt_batch"},
        "Build the optimizer after the model's last change, or use add_param_group(). If the layer "
        "is meant to be frozen, call requires_grad_(False) on it.",
    ),
    "detached": Kind(
        _DEATH,
        "Look for a detach(), .data, .numpy(), torch.tensor(...) or no_grad() on the way to the "
        "loss. If a layer is meant to be frozen, call requires_grad_(False) on it.",
    ),
    "double_softmax": Kind(
        _DEATH | {"growing_attention_logits"},
        "Give the loss what it expects: raw logits for CrossEntropyLoss and BCEWithLogitsLoss, and "
        "log_softmax for NLLLoss.",
    ),
    "loss_broadcast": Kind(_DEATH, "Give both the same shape, as with squeeze(-1)."),
    "trained_in_eval_mode": Kind(
        _HUGE, "Call model.train() before training, and again after each validation."
    ),
    "validated_in_training_mode": Kind(
        frozenset({"overfitting"}), "Call model.eval() before validating."
    ),
    "repeated_batch": Kind(
        _STALL,
        "Check that the loop advances its loader: next(iter(loader)) and a seed that is set at "
        "every step both give the first batch again.",
    ),
    "odd_rank": Kind(
        _HUGE | {"inputs_not_normalized"},
        "Compare that rank's data, seed and settings with the others', and try another machine.",
    ),
    "replicas_differ": Kind(
        _STALL | {"unexplained_change"},
        "Check that every rank calls the DDP wrapper and not the bare model, and that no rank "
        "clips, skips or loads anything by itself.",
    ),
    "inputs_not_normalized": Kind(
        _HUGE, "Scale the inputs to a mean of about 0 and a deviation of about 1."
    ),
    "bad_initialization": Kind(
        _HUGE, "Initialise that layer like its siblings, with a deviation of about 1/sqrt(fan_in)."
    ),
    "unexplained_change": Kind(
        _HUGE,
        "Look for code that writes to this parameter: a load_state_dict(), a new initialisation, "
        "or an operation in place on .data.",
        is_passing=True,
    ),
    "weight_decay_too_high": Kind(
        _DEATH | {"learning_rate_too_high"}, "Lower the weight decay tenfold or more."
    ),
    "corrupt_batch": Kind(
        _HUGE, "Look at that step's batch and its labels, and skip or mend it.", is_passing=True
    ),
    "exploding_gradients": Kind(
        _HUGE,
        "Clip the gradients, initialise the weights smaller, or add normalisation layers.",
    ),
    "learning_rate_too_high": Kind(_HUGE, "Lower the learning rate's peak tenfold."),
    "growing_attention_logits": Kind(
        _COLLAPSE, "Normalise the queries and keys, cap the logits, or lower the learning rate."
    ),
    "near_overflow": Kind(
        _COLLAPSE, "Use bfloat16, compute that layer in float32, or normalise what feeds it."
    ),
    "loss_scale_collapsed": Kind(
        _STALL | {"nonfinite", "no_update"},
        "Use bfloat16, or run the operation that overflows in float32, outside autocast.",
    ),
    "dead_units": Kind(
        _DEATH,
        "Lower the learning rate, check that layer's bias, or use an activation that leaks, such "
        "as GELU.",
    ),
    "saturated_units": Kind(
        _DEATH, "Normalise what feeds that layer, or initialise its weights smaller."
    ),
    "vanishing_gradients": Kind(
        _STALL,
        "Add residual connections or normalisation layers, use ReLU for sigmoid, or initialise "
        "the weights larger.",
    ),
    "updates_lost": Kind(
        _STALL | {"no_update"},
        "Keep the parameters in float32 and use autocast, or use an optimizer that rounds "
        "stochastically.",
    ),
    "nonfinite": Kind(
        _DEATH | {"no_update", "loss_scale_collapsed", "loss_spike"},
        "Look for a log, a root, a division or an overflow there; capture_on_nonfinite=True keeps "
        "the step to replay.",
    ),
    "loss_spike": Kind(
        _HUGE - {"corrupt_batch"},
        "Look at the batches just before it, clip the gradients, or lower the learning rate.",
        is_passing=True,
    ),
    "divergence": Kind(
        _HUGE, "Go back to a checkpoint from before it, with a lower learning rate or clipping."
    ),
    "no_progress": Kind(
        frozenset(),
        "Check that the labels belong to their inputs and that the learning rate is not far too "
        "low; then try to fit one batch.",
    ),
    "overfitting": Kind(
        frozenset(),
        "Use the checkpoint from about that step, or add data, augmentation or regularisation.",
    ),
}
