"""What `compression="zstd"` gains and costs, on a network trained on scikit-learn's digits."""

from __future__ import annotations

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import tevent
from benchmarks.harness import Settings, folder_bytes, in_turn, scratch, seconds
from benchmarks.results import Report, verify


def trained_tensors(width: int, epochs: int) -> dict[str, list[np.ndarray]]:
    """The weights and the ReLU outputs after each of the last half of the epochs."""
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    images = images.float() / 16
    net = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )
    optimizer = torch.optim.Adam(net.parameters(), 3e-4)
    tensors: dict[str, list[np.ndarray]] = {"weights": [], "ReLU outputs": []}
    for epoch in range(epochs):
        for batch in torch.randperm(len(images)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(images[batch]), labels[batch]).backward()
            optimizer.step()
        if epoch >= epochs // 2:
            tensors["weights"] += [layer.weight.detach().numpy().copy() for layer in net[::2]]
            tensors["ReLU outputs"] += [net[:end](images).detach().numpy() for end in (2, 4)]
    return tensors


def run(settings: Settings) -> Report:
    ratios: dict[str, list[float]] = {}

    def save(label: str, arrays: list[np.ndarray], compression: str | None) -> float:
        size = sum(array.nbytes for array in arrays)
        with scratch(settings.local_out) as folder:
            hook = tevent.Hook(folder, compression=compression)
            time = seconds(lambda: (hook.save_tensors(arrays), hook.close()))
            ratios[label] = [size / folder_bytes(folder)]
            stored = tevent.create_trial(folder).tensor("1").value(0)
            verify(np.array_equal(stored, arrays[1]), "the values came back")
        return size / 1e9 / time

    contenders = {}
    for name, arrays in trained_tensors(settings.size(2048, 16), settings.size(16, 1)).items():
        for compression in (None, "zstd"):
            arguments = f"{name}, {compression or 'none'}", arrays, compression
            contenders[arguments[0]] = lambda arguments=arguments: save(*arguments)
    report = Report()
    report.figure("Saving float32, until closed", "GB/s", in_turn(contenders, settings.size(5, 1)))
    report.figure("Compression ratio", "times smaller", ratios)
    return report
