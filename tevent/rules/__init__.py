"""Rules judge a run step by step: inside training, from another process, or afterwards."""

from tevent.analysis.refreshing import no_refresh
from tevent.exceptions import RuleEvaluationConditionMet
from tevent.rules.action import Actions
from tevent.rules.nonfinite import ExplodingTensor
from tevent.rules.req_tensors import RequiredTensors, RequiredTensorsForTrial
from tevent.rules.rule import Rule
from tevent.rules.rule_invoker import invoke_rule
from tevent.store.signals import Firing

__all__ = [
    "Actions",
    "ExplodingTensor",
    "Firing",
    "RequiredTensors",
    "RequiredTensorsForTrial",
    "Rule",
    "RuleEvaluationConditionMet",
    "invoke_rule",
    "no_refresh",
]
