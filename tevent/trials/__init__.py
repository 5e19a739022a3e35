"""Reads runs back, finished or running."""

from tevent.trials._tensor import StepState, Tensor
from tevent.trials.trial import Trial, create_trial

LocalTrial = S3Trial = Trial

__all__ = ["LocalTrial", "S3Trial", "StepState", "Tensor", "Trial", "create_trial"]
