"""Healthy runs whose losses do not fall. Each draws its own models, and says if they learnt."""

from __future__ import annotations

import random
from statistics import fmean

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.exam.script import Recording, watching


def network(inputs: int, outputs: int, draw: random.Random) -> nn.Module:
    width, activation = draw.choice([24, 32, 48]), draw.choice([nn.ReLU, nn.LeakyReLU, nn.Tanh])
    hidden = nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def gan(seed: int, recording: Recording | None) -> bool:
    """Healthy if the samples' mean and covariance get twice as close to the data's."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    maker, judge = models = [network(6, 4, draw), network(4, 1, draw)]
    making, judging = (
        torch.optim.Adam(model.parameters(), rate, betas=(0.5, 0.999))
        for model, rate in zip(models, (7e-4, 2e-3), strict=True)
    )
    data = torch.randn(4096, 4) @ torch.randn(4, 4) / 3 + torch.randn(4)
    criterion, ones = nn.BCEWithLogitsLoss(), torch.ones(64, 1)

    def distance() -> float:
        fake = maker(torch.randn(4096, 6)).detach()
        return float((fake.mean(0) - data.mean(0)).norm() + (fake.T.cov() - data.T.cov()).norm())

    before = distance()
    with watching(models, recording):
        for rows in torch.randint(4096, (400, 64)):
            fake = maker(torch.randn(64, 6))
            judging.zero_grad()
            loss = criterion(judge(data[rows]), ones) + criterion(judge(fake.detach()), 1 - ones)
            loss.backward()
            judging.step()
            making.zero_grad()
            criterion(judge(fake), ones).backward()
            making.step()
    return distance() < before / 2


def reinforcement(seed: int, recording: Recording | None) -> bool:
    """A policy gradient for walking to the origin. Healthy if the walks end a fifth closer."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    model, critic = network(2, 5, draw), draw.random() < 0.5
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    moves, ends = 0.4 * torch.cat([torch.eye(2), -torch.eye(2)]), []
    with watching(model, recording):
        for _ in range(250):
            places, actions = [torch.randn(8, 2)], []
            with torch.no_grad():
                for _ in range(4):
                    actions.append(model(places[-1])[:, :4].softmax(-1).multinomial(1)[:, 0])
                    places.append(places[-1] + moves[actions[-1]])
            distances = torch.stack(places).norm(dim=-1)
            returns = (distances[:-1] - distances[-1] + 0.3 * torch.randn(4, 8)).flatten()
            logits, value = model(torch.cat(places[:-1])).split(4, -1)
            policy = torch.distributions.Categorical(logits=logits)
            advantage = returns - (value[:, 0].detach() if critic else returns.mean())
            loss = -(policy.log_prob(torch.cat(actions)) * advantage).mean()
            loss = loss - 0.02 * policy.entropy().mean()
            if critic:
                loss = loss + 0.5 * F.mse_loss(value[:, 0], returns)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            ends.append(distances[-1].mean().item())
    return fmean(ends[-30:]) < 0.8 * fmean(ends[:10])


GAMES = {"gan": gan, "reinforcement": reinforcement}
