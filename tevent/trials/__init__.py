"""Reads runs back, finished or running. Begin with `create_trial`."""

from tevent.trials._run import StepState
from tevent.trials._series import Statistics
from tevent.trials._tensor import Tensor
from tevent.trials.trial import Trial, create_trial

LocalTrial = S3Trial = Trial

__all__ = ["LocalTrial", "S3Trial", "Statistics", "StepState", "Tensor", "Trial", "create_trial"]
