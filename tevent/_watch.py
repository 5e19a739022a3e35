"""`tevent.watch`, which finds a model's framework and attaches that framework's hook."""

from __future__ import annotations

import importlib
import os
import time
from typing import Any

from tevent._session.budget import BUDGET
from tevent.adapter import Hook, watching_hook
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

# The class of each framework's models, and the package that records them.
_PACKAGES = {
    ("torch", "Module"): "pytorch",
    ("mxnet", "Block"): "mxnet",
    ("mindspore", "Cell"): "mindspore",
    ("mindspore", "Model"): "mindspore",
}


def _package_of(model: object) -> str:
    for kind in type(model).__mro__:
        if package := _PACKAGES.get((kind.__module__.partition(".")[0], kind.__name__)):
            return package
    given = (
        f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
    )
    raise SMDebugTypeError(
        f"watch takes a model of PyTorch, MXNet Gluon or MindSpore, not {given}; "
        "tevent.Hook records the tensors of any other"
    )


def _listed(value: Any) -> list[Any]:
    """Each object once. A model may be iterable itself, so only lists and tuples are unpacked."""
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return list({id(each): each for each in values}.values())


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    out_dir: str | os.PathLike[str] | None = None,
    budget: float | None = BUDGET,
    **hook_arguments: Any,
) -> Any:
    """Records a model's training, and returns its framework's `Hook`, which closes itself.

    It keeps the statistics of parameters, gradients, updates, buffers, the model's inputs and its
    layers' outputs, as often as the budget allows, and the loss and learning rate at every step.

    Args:
        model: One of PyTorch, MXNet Gluon or MindSpore, or a list of them.
        optimizer: One, or a list. By default those that train the model are found.
        out_dir: The run's folder. By default `TEVENT_DIR`, or a new one under `./tevent-runs`.
            An unfinished run there is continued. A finished one gets a new folder beside it.
        budget: The share of the training time that recording may take. None records every step.
        **hook_arguments: Those of `tevent.Hook`. Collections and patterns add to what is recorded.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(2, 1)
        >>> with watch(model, out_dir="runs/watched"):
        ...     torch.nn.functional.mse_loss(model(torch.ones(2)), torch.zeros(1)).backward()
        >>> import tevent
        >>> tevent.create_trial("runs/watched").tensor_names(collection="losses")
        ['mse_loss_output_0']
    """
    models, optimizers = _listed(model), _listed(optimizer)
    if isinstance(optimizer, str | os.PathLike):
        raise SMDebugTypeError("watch takes the optimizer second, and a folder as out_dir=...")
    if isinstance(model, list | tuple) and not models:
        raise SMDebugValueError("watch needs a model, but the list is empty")
    packages = set(map(_package_of, models or [model]))
    if len(packages) > 1:
        raise SMDebugValueError(f"watch takes the models of one framework, not {sorted(packages)}")
    hook_class: type[Hook] = importlib.import_module(f"tevent.{packages.pop()}").Hook
    began = time.monotonic()
    hook_class.check_models(models, optimizers)
    hook = watching_hook(hook_class, out_dir, budget, hook_arguments, models)
    hook.watch_models(models, optimizers)
    stopwatch = hook.session.stopwatch
    stopwatch.add(time.monotonic() - began - stopwatch.seconds)
    return hook
