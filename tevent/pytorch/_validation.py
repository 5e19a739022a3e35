"""Tells a validation from the parts of training that also run without gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from tevent.adapter import Clock, leaves_of_type
from tevent.pytorch._models import Models
from tevent.pytorch._names import Root

_FEWEST_BATCHES = 3


class Validation:
    def __init__(self, clock: Clock, models: Models) -> None:
        self._clock, self._models = clock, models
        self._trained: dict[Root, bool] = {}
        """The models that backward passes have reached, and whether they were in `eval()` then."""
        self._teachers: set[Root] = set()
        self._may_teach: set[Root] = set()
        """The untrained models that have run once since the last pass or validation loss."""
        self._streak = 0
        self.losses_without_call: set[str] | None = None
        """The losses that have run since training last did, until a model is called."""
        self.idle_call: Root | None = None
        """The model of the last call, if it is trained, and ran without gradients or `eval()`."""
        self._idle_losses = 0, 0
        """The iteration of the last loss of such a call, and how many that has had."""

    def trained(self, parameters: list[torch.Tensor]) -> None:
        """A backward pass has reached these, or an optimizer is about to update them."""
        self.losses_without_call = set()
        while self._may_teach:
            self._teachers.add(self._may_teach.pop())
        for root in self._models.roots:
            if not root.parameter_ids.isdisjoint(map(id, parameters)):
                self._trained[root] = not root.module.training

    def is_training(self) -> bool:
        """Whether the trained models are as in training. Before any is known, whether any is."""
        if trained := [root for root in self._models.roots if root in self._trained]:
            return all(root.module.training or self._trained[root] for root in trained)
        return any(root.module.training for root in self._models.roots)

    def has_left_training(self) -> bool:
        """Whether a model is in `eval()` that was last trained outside of it."""
        return bool(self._trained) and not self.is_training()

    def called(self, root: Root, part: nn.Module | None = None) -> bool:
        """A model, or one of its parts, is about to run. Returns whether that is a validation."""
        self.losses_without_call = self.idle_call = None
        if torch.is_grad_enabled():
            return False
        if (root.module if part is None else part).training:
            if root in self._trained and not self._clock.awaits_pass:
                self.idle_call = root
            return False
        if part is not None:  # a frozen part stays in eval() while the rest is trained
            return not any(other.training for other in root.parts())
        if root in self._trained or not self.is_training():
            return True
        # One that no training step has called is an average of the weights, being validated.
        evaluates = bool(self._trained) and root not in self._teachers
        if evaluates and self._clock.step_mode == "EVAL":
            self._may_teach.discard(root)
        else:
            self._may_teach.add(root)
        return evaluates

    @property
    def is_habit(self) -> bool:
        """Whether all of the last iterations had such losses, as when they choose the batch."""
        return self._streak >= _FEWEST_BATCHES

    def validated_in_training(self, is_like_training: bool) -> Root | None:
        """For a loss without gradients. One for each iteration is more likely a part of training.

        Args:
            is_like_training: Whether its function has also given a loss that was trained on.
        """
        root, self.idle_call = self.idle_call, None
        if root is None:
            return None
        now, (then, count) = self._clock.counters["train_step"], self._idle_losses
        if now != then:
            self._streak = self._streak + 1 if now == then + 1 else 0
        self._idle_losses = now, (count := count + 1 if now == then else 1)
        return root if count >= _FEWEST_BATCHES or (is_like_training and now > then + 1) else None

    def loss_called(self, name: str, arguments: Any) -> None:
        """For a loss without gradients. If no registered model has computed its arguments, some
        other model is being validated, such as an average of the weights. Each batch is a step."""
        self._may_teach.clear()
        clock, seen = self._clock, self.losses_without_call
        if seen is None or clock.named_mode is not None or clock.awaits_pass:
            return
        if any(tensor.requires_grad for tensor in leaves_of_type(arguments, torch.Tensor)):
            return
        if clock.step_mode == "TRAIN" or (name in seen and not clock.explicit):
            seen.clear()
            clock.model_called(False, None, evaluates=True)
        seen.add(name)
