"""A script whose strategy starts the processes that train."""

import json
import os
import pickle
import warnings
from multiprocessing.context import set_spawning_popen
from pathlib import Path
from unittest import mock

import lightning
import torch
from torch.multiprocessing import start_processes

import tevent
from tests.lightning.modules import QUIET, Net, batches
from tevent.exceptions import TeventWarning


class Reporting(Net):
    def training_step(self, batch, index):
        self.hook.save_scalar("own", loss := super().training_step(batch, index))
        return loss

    def on_train_end(self):
        Path(f"{self.global_rank}.json").write_text(json.dumps(self.seen))


def start_copies(function, args, start_method, **options):
    """Forks, which work on a pickle as spawned processes do, and need no imports."""
    set_spawning_popen(object())
    copy = pickle.dumps((function, args[:4]))
    set_spawning_popen(None)

    def run(index):
        function, first = pickle.loads(copy)
        function(index, *first, *args[4:])

    return start_processes(run, start_method="fork", **options)


def main(strategy):
    warnings.simplefilter("error", TeventWarning)
    os.mkdir(strategy)
    os.chdir(strategy)
    is_fork, model = strategy == "ddp_fork", Reporting()
    options = {"max_epochs": 1, "accelerator": "cpu", "enable_checkpointing": False, **QUIET}
    model.hook = tevent.watch(model, budget=None, include_workers="all", on_error="raise")
    model.hook.config["edited"] = 1
    alone = lightning.Trainer(**options)
    if is_fork:
        alone.validate(model, batches(1), verbose=False)
    start = start_processes if is_fork else start_copies
    with mock.patch.object(torch.multiprocessing, "start_processes", start):
        trainer = lightning.Trainer(strategy=strategy, devices=2, **options)
        trainer.fit(model, batches(4), batches(3))
        trainer.test(model, batches(2), verbose=False)
    alone.test(model, batches(1), verbose=False)
    model.hook.close()
    assert trainer.callbacks == []
    os.chdir("..")
