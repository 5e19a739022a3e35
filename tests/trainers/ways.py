"""The ways in which a script may switch recording on, which must all give one record."""

import contextlib
import sys
from unittest import mock

import torch

import tevent
from tests.watch.loops import rows

WAYS = "before", "after", "first call", "callback", "both"


class Way(contextlib.ExitStack):
    """`before` and `after` are about building the trainer. `first call` is as `tevent run` does."""

    def __init__(self, name=None, out_dir=None, **arguments):
        super().__init__()
        self.name, self.hook = name, None
        self.arguments = {"out_dir": out_dir, "budget": None, "on_error": "raise", **arguments}
        self._finders = list(sys.meta_path)

    def _watch(self, model):
        self.hook = self.enter_context(tevent.watch(model, **self.arguments))

    def callbacks(self, kind, *models):
        if self.name not in ("callback", "both"):
            return []
        callback = kind(*models, **self.arguments if self.name == "callback" else {})
        self.callback(lambda: callback.hook and callback.hook.close())
        return [callback]

    def before(self, model):
        if self.name == "before":
            self._watch(model)

    def after(self, model):
        if self.name in ("after", "both"):
            self._watch(model)
        elif self.name == "first call":
            call = torch.nn.Module.__call__

            def first(module, *args, **kwargs):
                if self.hook is None and any(module is each for each in model.modules()):
                    self._watch(model)
                return call(module, *args, **kwargs)

            self.enter_context(mock.patch.object(torch.nn.Module, "__call__", first))


def record(out_dir):
    """Without the trainers' timings."""
    found = (row for row in rows(out_dir) if not row[4].endswith(("time", "second")))
    return sorted(found, key=lambda row: row[0])


def values(out_dir, name, mode="TRAIN", column=7):
    return [row[column] for row in rows(out_dir) if (row[4], row[1]) == (name, mode)]


def steps(out_dir):
    """Each step's mode and `train_step`, as in `T0 T1 E2`."""
    found = sorted({(row[0], row[1][0], row[3]) for row in rows(out_dir)})
    return " ".join(f"{mode}{count}" for _, mode, count in found)


def loss_names(out_dir):
    return {row[4] for row in rows(out_dir) if row[5] == "loss"}


def gradient_norms(out_dir):
    """Of all gradients together, at each step that has any."""
    squares = {}
    for row in rows(out_dir):
        if row[5] == "gradient":
            squares[row[0]] = squares.get(row[0], 0) + row[8] ** 2
    return [total**0.5 for total in squares.values()]


def norm_of_gradients(model):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return torch.nn.utils.get_total_norm(gradients).item()


def state_of(model):
    return [tensor.tolist() for tensor in (*model.state_dict().values(), torch.get_rng_state())]
