"""Repeats the forward pass that a hook captured."""

from __future__ import annotations

import json
import re
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tevent.adapter import did_you_mean
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning
from tevent.pytorch import _batches, _generators
from tevent.pytorch._names import class_name, unwrapped
from tevent.pytorch._snapshots import device_of, is_compiled, named_buffers, named_parts
from tevent.trials import Trial
from tevent.trials._run import CAPTURE, has_value
from tevent.trials.trial import run_of


class _Capture:
    """The rows of one worker's capture: the newest attempt's, and of those the earliest."""

    def __init__(self, trial: Trial, worker: str | None) -> None:
        self._trial = trial
        columns = ["step", "worker", "writer", "attempt"]
        causes = trial.events(regex=f"^{CAPTURE}/cause$", columns=columns).to_pylist()
        if not causes:
            raise SMDebugValueError(
                f"{trial.name!r} holds no capture: its hook saw no NaN or Inf, "
                "or was not built with capture_on_nonfinite=True"
            )
        chosen = [cause for cause in causes if worker in (None, cause["worker"])]
        if not chosen:
            hint = did_you_mean(worker, sorted({cause["worker"] for cause in causes}))
            raise SMDebugValueError(f"{worker!r} made no capture{hint}")
        cause = min(chosen, key=lambda cause: (-cause["attempt"], cause["step"]))
        rows = trial.events(regex=f"^{CAPTURE}/", steps=cause["step"])
        self.rows: dict[str, Any] = {
            row["name"].removeprefix(f"{CAPTURE}/"): row
            for row in rows.to_pylist()
            if row["writer"] == cause["writer"] and has_value(row)
        }

    def value(self, name: str) -> Any:
        if name not in self.rows:
            raise SMDebugValueError(f"the capture in {self._trial.name!r} lacks {name!r}")
        if self.rows[name]["shard"]:
            raise SMDebugValueError(f"the capture holds only one shard of {name!r}")
        return run_of(self._trial).value(self.rows[name])

    def label_of(self, model: nn.Module, name: str | None) -> str:
        labels = [row.removesuffix("/call") for row in self.rows if re.fullmatch("[^/]+/call", row)]
        if not labels:
            raise SMDebugValueError(
                f"the capture in {self._trial.name!r} holds no call of a registered model"
            )
        if name is None and len(labels) == 1:
            return labels[0]
        pattern = re.escape(name) if name else rf"{re.escape(class_name(model))}\d*"
        matching = [label for label in labels if re.fullmatch(pattern, label)]
        if len(matching) != 1:
            raise SMDebugValueError(f"the capture holds the models {labels}; pass one as name=")
        return matching[0]


def _check_fit(kind: str, own: dict[str, torch.Tensor], kept: dict[str, torch.Tensor]) -> None:
    if differing := sorted(own.keys() ^ kept.keys()):
        raise SMDebugValueError(f"this is another model: only one has the {kind} {differing[0]!r}")
    for path, tensor in own.items():
        if is_lazy(tensor):
            raise SMDebugValueError(f"the {kind} {path!r} is lazy; call the model once first")
        if (tensor.shape, tensor.dtype) != (kept[path].shape, kept[path].dtype):
            raise SMDebugValueError(
                f"the {kind} {path!r} is {tensor.dtype} {list(tensor.shape)}, "
                f"but was {kept[path].dtype} {list(kept[path].shape)}"
            )


def _is_parallel(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)


def replay(
    trial: Trial, model: nn.Module, *, name: str | None = None, worker: str | None = None
) -> Any:
    """Repeats the forward pass that first held NaN or Inf, and returns its result.

    The captured parameters, buffers and training flags are put into `model`, which is then called
    on the captured batch with the random generators as they were.

    Args:
        trial: A run whose hook had `capture_on_nonfinite=True`.
        model: A model like the captured one. It is changed.
        name: Chooses among several captured models of one class, such as `Net2`.
        worker: Chooses among several workers' captures. By default the earliest is taken.

    Example:
        >>> import tevent.pytorch
        >>> model = torch.nn.Linear(1, 1)
        >>> with tevent.pytorch.Hook("runs/replay", capture_on_nonfinite=True) as hook:
        ...     hook.register_module(model)
        ...     _ = model(torch.tensor([float("nan")]))
        >>> replay(tevent.create_trial("runs/replay"), torch.nn.Linear(1, 1)).item()
        nan
    """
    if not isinstance(trial, Trial) or not isinstance(model, nn.Module):
        given = f"{type(trial).__name__} and a {type(model).__name__}"
        raise SMDebugTypeError(f"replay takes a Trial and a torch.nn.Module, not a {given}")
    # A compiled model draws its dropout in its own way, so it is called as it is given.
    called = unwrapped(model) if any(map(_is_parallel, model.modules())) else model
    model, capture = unwrapped(model), _Capture(trial, worker)
    label = capture.label_of(model, name)
    call = json.loads(capture.value(f"{label}/call").item())

    def kept(group: str) -> dict[str, Any]:
        return {path: capture.value(f"{label}/{group}/{path}") for path in call[f"{group}s"]}

    # All that can fail comes before the model is changed.
    device, states = device_of(model), kept("generator")
    modules, parameters = named_parts(model)
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []
    for kind, own in (("parameter", parameters), ("buffer", named_buffers(modules))):
        tensors = {path: _batches.tensor_of(array) for path, array in kept(kind).items()}
        _check_fit(kind, own, tensors)
        copies += [(own[path], tensor) for path, tensor in tensors.items()]
    with torch.enable_grad():
        args, kwargs = _batches.decode(
            call["arguments"], lambda index: capture.value(f"{label}/input/{index}"), device
        )
    if call["updated_since"]:
        message = "the parameters had changed by the time of the capture, so the replay may differ"
        warnings.warn(message, TeventWarning, stacklevel=2)

    with torch.no_grad():
        for target, tensor in copies:
            target.copy_(tensor)
    for path, module in modules.items():
        module.training = call["training"].get(path, module.training)
    dtype = getattr(torch, call["autocast"]) if call["autocast"] else None
    present = _generators.GeneratorStates(device).arrays()
    try:
        _generators.restore(states, device)
        with torch.set_grad_enabled(call["grad"]), torch.autocast(device.type, dtype, bool(dtype)):
            result = called(*args, **kwargs)
        after = _generators.GeneratorStates(device).arrays()
    finally:
        _generators.restore(present, device)
    drew = not np.array_equal(after[device.type], states.get(device.type, ()))
    if drew and call["compiled"] and not is_compiled(called):
        message = "the model was compiled, and draws other random numbers now; pass it compiled"
        warnings.warn(message, TeventWarning, stacklevel=2)
    return result
