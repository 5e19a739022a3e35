"""tevent and smdebug have one API, so one piece of code drives either."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.harness import scratch, seconds
from benchmarks.paired import Job
from benchmarks.results import verify


def build_hook(
    library: str, framework: str, out_dir: str, keep_values: bool = False, **arguments: Any
) -> Any:
    """Saves at every step, unless `arguments` says otherwise."""
    api = importlib.import_module(f"{library}.{framework}")
    if not keep_values and "reduction_config" not in arguments:
        # tevent computes every statistic whatever is listed. smdebug's std raises under MXNet.
        reductions = ["min", "max", "mean"] + ["std"] * (framework != "mxnet")
        arguments["reduction_config"] = api.ReductionConfig(reductions, ["max", "mean"], ["l2"])
    arguments.setdefault("save_config", api.SaveConfig(save_interval=1))
    return api.Hook(out_dir, **arguments)


@contextlib.contextmanager
def hooked(
    library: str,
    framework: str,
    step: Callable[[], object],
    out: str | None,
    build: Callable[..., Any] = build_hook,
    **arguments: Any,
) -> Iterator[tuple[Any, Job]]:
    """A hook in a scratch folder, and the job that charges the steps for its background work.

    A timer would count the other sides' turns too. So tevent's hook flushes only when the job
    finishes, and then merges that file as it closes. Only the fixed costs of the two, which a run
    of one row shows, are brought to their rate in a long run.
    """
    with scratch(out) as folder:
        if library == "smdebug":
            hook = build_hook(library, framework, f"{folder}/run", **arguments)
            yield hook, Job(step, hook.close)
            return
        fixed = []
        for index, rows in enumerate((2000, 1, 1)):  # the first warms the writer's memory
            tiny = importlib.import_module(library).Hook(f"{folder}/{index}")
            tiny.begin_step()
            for row in range(rows):
                tiny.save_scalar("one", row)
            fixed.append((seconds(tiny.flush), seconds(tiny.close)))
        flushing, closing = map(min, zip(*fixed, strict=True))
        arguments |= {"flush_seconds": 3600, "on_error": "raise"}
        hook = build(library, framework, f"{folder}/run", **arguments)
        yield hook, Job(step, lambda: (hook.flush(), hook.close()), closing, flushing)


@contextlib.contextmanager
def watched(
    model: Any, step: Callable[[], object], out: str | None, url: str = "", **arguments: Any
) -> Iterator[Job]:
    """The job of a whole run under `tevent.watch`. `url` is a protocol to reach the folder by."""
    import tevent

    hooks = []
    with scratch(out) as folder:
        arguments |= {"out_dir": f"{url}{folder}/run", "on_error": "raise"}
        job = Job(step, lambda: hooks[0].close())
        job.begin = lambda: hooks.append(tevent.watch(model, **arguments))
        yield job
        trial, steps = tevent.create_trial(f"{folder}/run"), list(range(hooks[0].step + 1))
        [loss] = trial.tensor_names(collection="losses")
        verify(trial.tensor(loss).steps() == steps, "every step has its loss")
        verify(trial.tensor_names(collection="gradients"), "gradients are stored")
        cost = trial.costs["worker_0"]
        in_hook = cost["recording"] + cost["waiting"]
        job.reported = 100 * (in_hook + (cost["background"] or 0)) / (cost["elapsed"] - in_hook)


def open_trial(library: str, out_dir: str) -> Any:
    return importlib.import_module(f"{library}.trials").create_trial(out_dir)


def seven_torch_ops(tensor: Any) -> list[float]:
    """The same statistics by hand, stored nowhere."""
    values = tensor.detach()
    magnitudes = values.abs()
    results = values.min(), values.max(), values.mean(), values.std(), values.norm()
    return [result.item() for result in (*results, magnitudes.max(), magnitudes.mean())]
