"""An ordinary PyTorch job, which sets no mode, accumulates gradients and validates."""

import math

import torch

import tevent.pytorch
from tests.runs import every_step

TRAINING = {0: [1, 3], 1: [2, 8], 2: [math.nan, 1], 3: [1, 2]}
"""The losses of each iteration's micro-batches."""
VALIDATION = {2: [10, 20, 60], 4: [4, 5, 9]}
"""The losses of the batches of the evaluation that follows so many iterations."""
LOSS = "L1Loss_output_0"


def train(out_dir, steps_are_updates=True, **arguments):
    """Without `steps_are_updates` the optimizer is not registered, so each call is a step."""
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU())
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    criterion, optimizer = torch.nn.L1Loss(), torch.optim.SGD(model.parameters(), lr=0)

    def loss_of(target):
        return criterion(model(torch.zeros(1, 1)), torch.full((1, 1), float(target)))

    with every_step(out_dir, tevent.pytorch.Hook, save_all=True, **arguments) as hook:
        hook.register_module(model)
        hook.register_loss(criterion)
        if steps_are_updates:
            hook.register_optimizer(optimizer)
        for done, targets in enumerate(TRAINING.values(), 1):
            model.train()
            optimizer.zero_grad()
            for target in targets:
                loss_of(target).backward()
            optimizer.step()
            model.eval()
            with torch.no_grad():
                for target in VALIDATION.get(done, ()):
                    loss_of(target)
    return out_dir
