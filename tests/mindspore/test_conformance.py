import mindspore as ms
import pytest
from mindspore import nn, ops
from mindspore.graph.api import _JitExecutor, _pynative_executor

import tevent.mindspore
from tests.conformance.suite import (
    GRADIENTS,
    LEARNING_RATE,
    PARAMETERS,
    Conformance,
    Job,
    forward_values,
)
from tests.mindspore.models import Net, copied, dataset, weights_of
from tevent import modes


class ValueAndGradJob(Job):
    hook_class = tevent.mindspore.Hook

    def __init__(self, weights):
        self.hook, self.net, self.loss = None, Net(), nn.MSELoss()
        for path, parameter in self.net.parameters_and_names():
            parameter.set_data(ms.Tensor(weights[path]))
        self.optimizer = nn.SGD(self.net.trainable_params(), LEARNING_RATE)
        self.with_loss = nn.WithLossCell(self.net, self.loss)

    def attach(self, hook):
        self.hook = hook
        hook.register_cell(self.net)
        hook.register_cell(self.loss)

    def gradients(self, x, y):
        return ms.value_and_grad(self.with_loss, None, self.optimizer.parameters)(x, y)[1]

    def run(self, mode, batches):
        if self.hook:
            self.hook.set_mode(mode)
        for x, y in batches:
            if mode is modes.TRAIN:
                self.optimizer(self.gradients(ms.Tensor(x), ms.Tensor(y)))
            else:
                self.with_loss(ms.Tensor(x), ms.Tensor(y))

    def observe(self, x, y):
        x, y = ms.Tensor(x), ms.Tensor(y)
        hidden = self.net.fc1(x)
        activated = self.net.act(hidden)
        prediction = self.net.fc2(activated)
        values = {
            **dict(zip(PARAMETERS, self.net.trainable_params(), strict=True)),
            **dict(zip(GRADIENTS, self.gradients(x, y), strict=True)),
            **forward_values(x, y, hidden, activated, prediction, self.loss(prediction, y)),
        }
        return {name: copied(value) for name, value in values.items()}

    def weights(self):
        return weights_of(self.net)

    def traces(self):
        cells = [cell for _, cell in self.with_loss.cells_and_names()]
        return (
            [(sorted(vars(c)), len(c._forward_hook), len(c._forward_pre_hook)) for c in cells],
            [len(parameter.hooks()) for parameter in self.net.get_parameters()],
            nn.Cell.__call__,
            _pynative_executor.grad,
            (_JitExecutor.__call__, ops.HyperMap.__call__, ops.Maximum.__call__),
        )


class GradOperationJob(ValueAndGradJob):
    def gradients(self, x, y):
        return ops.GradOperation(get_by_list=True)(self.with_loss, self.optimizer.parameters)(x, y)


class ModelJob(ValueAndGradJob):
    """The callback does it all."""

    further_names = frozenset({"scalar/eval/mae"})

    def __init__(self, weights):
        super().__init__(weights)
        self.model = ms.train.Model(self.net, self.loss, self.optimizer, metrics={"mae"})

    def attach(self, hook):
        self.hook = hook

    def run(self, mode, batches):
        callbacks = [tevent.mindspore.TeventCallback(self.hook)] if self.hook else None
        if mode is modes.TRAIN:
            self.model.train(1, dataset(batches), callbacks)
        else:
            self.model.eval(dataset(batches), callbacks)


class TestMindSpore(Conformance):
    @pytest.fixture(params=[ValueAndGradJob, GradOperationJob, ModelJob])
    def make_job(self, request):
        return request.param
