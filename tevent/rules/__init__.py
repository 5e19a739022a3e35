"""Rules judge a run step by step: inside training, from another process, or afterwards."""

from tevent.analysis.refreshing import no_refresh
from tevent.exceptions import RuleEvaluationConditionMet
from tevent.rules.action import Actions
from tevent.rules.activations import DeadRelu, SaturatedActivation
from tevent.rules.changes import UnchangedTensor, WeightUpdateRatio
from tevent.rules.classes import ClassImbalance, Confusion
from tevent.rules.comparison import ReplicaMismatch, SimilarAcrossRuns
from tevent.rules.generalization import Overfit, Overtraining
from tevent.rules.initialization import PoorWeightInitialization
from tevent.rules.inputs import CheckInputImages
from tevent.rules.magnitudes import AllZero, TensorVariance, VanishingGradient
from tevent.rules.nonfinite import ExplodingTensor
from tevent.rules.progress import LossNotDecreasing
from tevent.rules.req_tensors import RequiredTensors, RequiredTensorsForTrial
from tevent.rules.rises import DivergingLoss
from tevent.rules.rule import Rule
from tevent.rules.rule_invoker import invoke_rule
from tevent.rules.spikes import GradientSpike, LossSpike
from tevent.rules.stalls import StalledTrainingRule
from tevent.store.signals import Firing

__all__ = [
    "Actions",
    "AllZero",
    "CheckInputImages",
    "ClassImbalance",
    "Confusion",
    "DeadRelu",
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
