import pytest
from ignite.engine import Engine

import tevent.ignite
from tests.conformance.suite import Conformance
from tests.conformance.torch_job import TorchJob
from tevent import modes

pytestmark = pytest.mark.slow


class IgniteJob(TorchJob):
    """The engines set the modes and the steps."""

    hook_class = tevent.ignite.Hook
    further_names = frozenset({"scalar/learning_rate", "scalar/train/output", "scalar/eval/output"})

    def __init__(self, weights):
        super().__init__(weights)
        self.engines = {
            modes.TRAIN: Engine(lambda engine, batch: self.train_on(batch)),
            modes.EVAL: Engine(lambda engine, batch: self.evaluate_on(batch)),
        }

    def attach(self, hook):
        super().attach(hook)
        hook.register_optimizer(self.optimizer)
        for engine in self.engines.values():
            hook.attach(engine, close=False)

    def steps(self, mode, batches):
        self.engines[mode].run(batches)

    def traces(self):
        handlers = [engine._event_handlers for engine in self.engines.values()]
        return super().traces(), [sum(map(len, table.values())) for table in handlers]


class TestIgnite(Conformance):
    @pytest.fixture
    def make_job(self):
        return IgniteJob
