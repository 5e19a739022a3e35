"""Trains a digit classifier with PyTorch-Ignite, under a hook that a YAML file configures.

python examples/ignite_digits.py examples/ignite_digits.yaml save_config.train.save_interval=5
"""

import argparse
from collections import OrderedDict

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver, TerminateOnNan
from ignite.metrics import Accuracy, Loss
from sklearn.datasets import load_digits
from torch import nn

import tevent
import tevent.ignite


def loaders():
    images, labels = load_digits(return_X_y=True)
    samples = list(zip(torch.tensor(images / 16).float(), labels, strict=True))
    training = idist.auto_dataloader(samples[:1500], batch_size=50, shuffle=True)
    return training, idist.auto_dataloader(samples[1500:], batch_size=100)


def train(local_rank, options):
    layers = OrderedDict(hidden=nn.Linear(64, 32), relu=nn.ReLU(), head=nn.Linear(32, 10))
    model, loss = idist.auto_model(nn.Sequential(layers)), nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    training, validation = loaders()

    trainer = create_supervised_trainer(model, optimizer, loss, idist.device())
    metrics = {"accuracy": Accuracy(), "loss": Loss(loss)}
    evaluator = create_supervised_evaluator(model, metrics, idist.device())
    trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))

    hook = tevent.ignite.Hook.from_config(options.config, **dict(options.overrides))
    hook.register_module(model)
    hook.register_loss(loss)
    hook.register_optimizer(optimizer)
    hook.attach(trainer)
    hook.attach(evaluator)

    to_save = {"trainer": trainer, "model": model, "optimizer": optimizer, "hook": hook}
    saver = DiskSaver(f"{hook.out_dir}-checkpoints", require_empty=False)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, Checkpoint(to_save, saver))
    if options.resume:
        Checkpoint.load_objects(to_save, options.resume)
    trainer.run(training, max_epochs=options.epochs)

    if idist.get_rank() == 0:
        steps, accuracy = tevent.create_trial(hook.out_dir).tensor("scalar/eval/accuracy").series()
        print(f"{hook.out_dir}: accuracy {accuracy[-1]:.3f} at step {steps[-1]}")


def override(text):
    key, value = text.split("=", 1)
    return key, value


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("config", help="a YAML or JSON file of the hook's arguments")
    parser.add_argument("overrides", nargs="*", type=override, metavar="KEY=VALUE")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--resume", metavar="CHECKPOINT", help="give its run as out_dir=RUN too")
    parser.add_argument("--backend", help="gloo or nccl, under torchrun")
    options = parser.parse_intermixed_args()
    with tevent.seeded(), idist.Parallel(options.backend) as parallel:
        parallel.run(train, options)
