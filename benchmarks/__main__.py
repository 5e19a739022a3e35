"""python -m benchmarks [WORKLOAD ...] [OPTION ...]"""

from __future__ import annotations

import argparse
import importlib
import math
from dataclasses import fields
from pathlib import Path

from benchmarks import output
from benchmarks.harness import Settings
from tevent.config._spelling import did_you_mean

WORKLOADS = (
    "kernel",
    "training",
    "budget",
    "watching",
    "gluon",
    "saving",
    "s3",
    "small_tensors",
    "scalars",
    "series",
    "scale",
    "workers",
    "one_tensor",
    "memory",
    "compression",
    "size",
    "check",
    "diagnosis",
    "report",
    "spark",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--out", help="a folder or fsspec URL to write to, in a folder of its own")
    parser.add_argument("--results", type=Path, default=Path("build/benchmarks"), help="a folder")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes that measure nothing")
    paired = parser.add_argument_group("training, budget and watching")
    paired.add_argument("--models", nargs="+", help="such as mlp, cnn, transformer or llama-bf16")
    paired.add_argument("--contenders", nargs="+", help="of training, such as statistics or wandb")
    paired.add_argument("--seconds", type=float, help="the time to spend on each workload")
    paired.add_argument(
        "--margin", type=float, default=Settings.margin, help="stop at ± so many points"
    )
    paired.add_argument(
        "--run-seconds", type=float, default=Settings.run_seconds, help="of each run of budget"
    )
    arguments = parser.parse_args()
    settings = Settings(
        **{field.name: getattr(arguments, field.name) for field in fields(Settings)}
    )
    if not (settings.margin >= 0 and (settings.seconds is None or 0 < settings.seconds < math.inf)):
        parser.error("--seconds takes a number above 0, and --margin one that is not below 0")
    if settings.models or settings.contenders:
        from benchmarks.contenders import CONTENDERS
        from benchmarks.models import BFLOAT16, MODELS
        from benchmarks.workloads import gluon

        models = [model + precision for precision in ("", BFLOAT16) for model in MODELS]
        models += gluon.MODELS if arguments.workloads == ["budget"] else ()
        for chosen, known in ((settings.models, models), (settings.contenders, CONTENDERS)):
            if unknown := set(chosen or ()).difference(known):
                parser.error(f"{min(unknown)!r} is none of {', '.join(known)}")
    remote = settings.out != settings.local_out
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"{name!r} is not a workload{did_you_mean(name, WORKLOADS)}")
        if remote and name != "saving":
            parser.error(f"only the workload 'saving' can write to a URL, and {name!r} cannot")

    reports = {}
    arguments.results.mkdir(parents=True, exist_ok=True)
    for name in arguments.workloads or (["saving"] if remote else WORKLOADS):
        workload = importlib.import_module(f"benchmarks.workloads.{name}")
        print(f"\n## {name}: {workload.__doc__}\n", flush=True)
        reports[name] = workload.run(settings)
        print(output.table(reports[name]), flush=True)
        output.write_json(reports, arguments.results / "results.json")
    output.write_plot(reports, arguments.results / "results.png")
    print(f"\nWrote results.json and results.png to {arguments.results}")


if __name__ == "__main__":
    main()
