"""tevent and smdebug have one API, so one piece of code drives either."""

from __future__ import annotations

import importlib
from typing import Any


def build_hook(
    library: str, framework: str, out_dir: str, keep_values: bool = False, **arguments: Any
) -> Any:
    """Saves at every step, unless `arguments` says otherwise."""
    api = importlib.import_module(f"{library}.{framework}")
    if not keep_values:
        # tevent computes every statistic whatever is listed. smdebug's std raises under MXNet.
        reductions = ["min", "max", "mean"] + ["std"] * (framework != "mxnet")
        arguments["reduction_config"] = api.ReductionConfig(reductions, ["max", "mean"], ["l2"])
    arguments.setdefault("save_config", api.SaveConfig(save_interval=1))
    return api.Hook(out_dir, **arguments)


def open_trial(library: str, out_dir: str) -> Any:
    return importlib.import_module(f"{library}.trials").create_trial(out_dir)


def seven_torch_ops(tensor: Any) -> list[float]:
    """The same statistics by hand, stored nowhere."""
    values = tensor.detach()
    magnitudes = values.abs()
    results = values.min(), values.max(), values.mean(), values.std(), values.norm()
    return [result.item() for result in (*results, magnitudes.max(), magnitudes.mean())]
