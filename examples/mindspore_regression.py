"""Records a MindSpore network, first in a loop of its own and then under `Model.train`.

python examples/mindspore_regression.py [OUT_DIR]
"""

import sys
import time

import mindspore as ms
import numpy as np
from mindspore import nn

import tevent
import tevent.mindspore


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.hidden, self.tanh, self.head = nn.Dense(3, 8), nn.Tanh(), nn.Dense(8, 1)

    def construct(self, x):
        return self.head(self.tanh(self.hidden(x)))


@tevent.seeded
def train(out_dir):
    inputs = np.random.standard_normal((320, 3)).astype(np.float32)
    data = ms.dataset.NumpySlicesDataset((inputs, inputs.sum(1, keepdims=True))).batch(16)
    net, loss = Net(), nn.MSELoss()
    optimizer = nn.SGD(net.trainable_params(), learning_rate=0.05)

    schedule = tevent.SaveConfig(save_interval=10)
    with tevent.mindspore.Hook(out_dir, save_config=schedule, save_all=True) as hook:
        hook.register_cell(net)
        hook.register_loss(loss)

        hook.set_mode(tevent.modes.TRAIN)
        step = ms.value_and_grad(lambda x, y: loss(net(x), y), None, optimizer.parameters)
        for x, y in data.create_tuple_iterator():
            _, gradients = step(x, y)
            optimizer(gradients)

        model = ms.train.Model(net, loss, optimizer)
        model.train(2, data, callbacks=tevent.mindspore.TeventCallback(hook))


out_dir = sys.argv[1] if len(sys.argv) > 1 else time.strftime("runs/mindspore-%Y%m%d-%H%M%S")
train(out_dir)
trial = tevent.create_trial(out_dir)
steps, losses = trial.tensor("MSELoss_output_0").series()
_, norms = trial.tensor("gradient/Net_hidden.weight").series("l2")
for step, loss, norm in zip(steps, losses, norms, strict=True):
    print(f"step {step:2}: loss {loss:.4f}, gradient l2 {norm:.4f}")
