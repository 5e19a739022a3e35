import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Loss
from torch import nn

import tevent
import tevent.ignite
from tests.runs import every_step

EPOCH = 4


class Job:
    """Ignite's stock engines on a linear regression. Every instance is the same."""

    def __init__(self, learning_rate=0.1, accumulation=1):
        with tevent.seeded(0):
            self.model, self.loss = nn.Linear(3, 1), nn.MSELoss()
            self.data = [(x, x.sum(1, keepdim=True)) for x in torch.randn(EPOCH, 8, 3)]
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=learning_rate)
        self.trainer = create_supervised_trainer(
            self.model, self.optimizer, self.loss, gradient_accumulation_steps=accumulation
        )
        self.evaluator = create_supervised_evaluator(self.model, {"loss": Loss(self.loss)})

    def evaluate_on(self, event=Events.EPOCH_COMPLETED):
        self.trainer.add_event_handler(event, lambda: self.evaluator.run(self.data[:2]))
        return self

    def hook(self, out_dir, engines=None, close=None, **arguments):
        hook = every_step(out_dir, tevent.ignite.Hook, save_all=True, **arguments)
        hook.register_module(self.model)
        hook.register_loss(self.loss)
        hook.register_optimizer(self.optimizer)
        hook.attach(self.trainer, close=close)
        for engine in [self.evaluator] if engines is None else engines:
            hook.attach(engine)
        return hook

    def run(self, epochs):
        return self.trainer.run(self.data, max_epochs=epochs)


def series(trial, name, mode=tevent.modes.GLOBAL):
    return dict(zip(*(a.tolist() for a in trial.tensor(name).series(mode=mode)), strict=True))
