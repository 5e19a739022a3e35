import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    """The LeNet of the goldens."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Sequential(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
            nn.Sequential(nn.Conv2d(6, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        )
        self.flatten = nn.Flatten()
        self.fc1, self.relu1 = nn.Linear(400, 120), nn.ReLU()
        self.fc2, self.relu2 = nn.Linear(120, 84), nn.ReLU()
        self.fc3 = nn.Linear(84, 10)

    def forward(self, x):
        x = self.relu1(self.fc1(self.flatten(self.features(x))))
        return self.fc3(self.relu2(self.fc2(x)))


def batch():
    return torch.randn(4, 1, 28, 28), torch.randint(0, 10, (4,))


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def same(recorded, tensor):
    return np.array_equal(recorded, tensor.detach().numpy())
