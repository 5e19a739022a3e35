"""Rules judge a run step by step: inside training, from another process, or afterwards."""

from tevent.analysis._refreshing import no_refresh
from tevent.exceptions import RuleEvaluationConditionMet
from tevent.rules._builtin.comparison import ReplicaMismatch, SimilarAcrossRuns, UnchangedTensor
from tevent.rules._builtin.data import CheckInputImages, ClassImbalance, Confusion
from tevent.rules._builtin.diagnosis import Diagnosis
from tevent.rules._builtin.diverging_loss import DivergingLoss
from tevent.rules._builtin.generalization import Overfit, Overtraining
from tevent.rules._builtin.layers import DeadRelu, PoorWeightInitialization, SaturatedActivation
from tevent.rules._builtin.loss_not_decreasing import LossNotDecreasing
from tevent.rules._builtin.nonfinite import ExplodingTensor
from tevent.rules._builtin.spikes import GradientSpike, LossSpike
from tevent.rules._builtin.stalled_training import StalledTrainingRule
from tevent.rules._builtin.thresholds import (
    AllZero,
    TensorVariance,
    VanishingGradient,
    WeightUpdateRatio,
)
from tevent.rules.action import Actions
from tevent.rules.req_tensors import RequiredTensors, RequiredTensorsForTrial
from tevent.rules.rule import Rule
from tevent.rules.rule_invoker import invoke_rule
from tevent.trials._run import Firing

__all__ = [
    "Actions",
    "AllZero",
    "CheckInputImages",
    "ClassImbalance",
    "Confusion",
    "DeadRelu",
    "Diagnosis",
    "DivergingLoss",
    "ExplodingTensor",
    "Firing",
    "GradientSpike",
    "LossNotDecreasing",
    "LossSpike",
    "Overfit",
    "Overtraining",
    "PoorWeightInitialization",
    "ReplicaMismatch",
    "RequiredTensors",
    "RequiredTensorsForTrial",
    "Rule",
    "RuleEvaluationConditionMet",
    "SaturatedActivation",
    "SimilarAcrossRuns",
    "StalledTrainingRule",
    "TensorVariance",
    "UnchangedTensor",
    "VanishingGradient",
    "WeightUpdateRatio",
    "invoke_rule",
    "no_refresh",
]
