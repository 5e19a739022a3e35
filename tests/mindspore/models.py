import mindspore as ms
import numpy as np
from mindspore import nn


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Dense(3, 5), nn.Tanh(), nn.Dense(5, 2)

    def construct(self, x):
        return self.fc2(self.act(self.fc1(x)))


def copied(tensor):
    return tensor.asnumpy().copy()


def weights_of(net):
    return {path: copied(value) for path, value in net.parameters_and_names()}


def batch(rng):
    return [ms.Tensor(rng.standard_normal((4, width)).astype(np.float32)) for width in (3, 2)]


def dataset(batches):
    columns = tuple(np.concatenate(column) for column in zip(*batches, strict=True))
    rows = ms.dataset.NumpySlicesDataset(columns, ["x", "y"], shuffle=False)
    return rows.batch(len(batches[0][0]))
