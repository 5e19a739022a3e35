"""python -m benchmarks.gpu [--smoke]: the kernel's rate, and the cost to a GPT-2-small step."""

from __future__ import annotations

import argparse
import copy
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import tevent
from benchmarks import output
from benchmarks.gpu_model import Gpt
from benchmarks.harness import in_turn, scratch, seconds
from benchmarks.recorders import build_hook
from benchmarks.results import Report, verify
from tevent._devices import paths
from tevent._devices.device import Device
from tevent.pytorch._devices import choice_for, described


def finished(device: torch.device, work: Callable[[], object], repeats: int) -> float:
    """The seconds for one of several calls in a row, until the device has done them."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    return seconds(lambda: ([work() for _ in range(repeats)], synchronize())) / repeats


def measure_kernel(report: Report, device: torch.device, path: Device, smoke: bool) -> None:
    size, repeats, rounds = (1 << 16, 1, 1) if smoke else (256 << 20, 100, 15)
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float64
    tensors = {d: torch.randn(size // d.itemsize, dtype=d, device=device) for d in dtypes}
    work: dict[str, Callable[[], object]] = {}
    for dtype, tensor in tensors.items():
        operands = [described(path, tensor)]
        (summary,) = paths.summaries(path, operands)
        std = tensor.double().std(correction=0).item()
        verify(abs(summary["std"] / std - 1) < 1e-6, f"the {dtype} std is right")
        verify(summary["max"] == tensor.max().item(), f"the {dtype} maximum is right")
        work[f"tevent, {operands[0].dtype}"] = functools.partial(path.reduce, operands)

    # The limit is the fastest of three ways to move that many bytes. A copy moves each twice.
    single = tensors[torch.float32]
    halves = single.chunk(2)
    spare = torch.empty_like(halves[0])
    reads = {"sum": single.sum, "amax": single.amax, "copy": lambda: spare.copy_(halves[1])}
    times = in_turn(
        {
            name: functools.partial(finished, device, w, repeats)
            for name, w in (work | reads).items()
        },
        rounds,
    )
    rows = {"reading it once": min((times[name] for name in reads), key=np.median)}
    rows |= {name: times[name] for name in work}
    rate = report.figure(
        f"All statistics of {size / (1 << 20):g} MiB",
        "GB/s",
        {name: size / 1e9 / np.array(values) for name, values in rows.items()},
    )
    share = rate["tevent, float32"] / rate["reading it once"]
    report.target("share of the read rate", share, at_least=0.8)


def measure_training(report: Report, device: torch.device, smoke: bool) -> None:
    batch, steps, rounds = (1, 2, 1) if smoke else (8, 20, 9)
    plain = (Gpt(2, 16, 2, 8, 50) if smoke else Gpt()).to(device)
    hooked = copy.deepcopy(plain)
    tokens = torch.randint(plain.vocabulary, (batch, plain.context + 1), device=device)

    def trainer(model: Gpt) -> Callable[[], float]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

        def step() -> None:
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return lambda: 1e3 * finished(device, step, steps)

    with scratch() as folder:
        included = ["weights", "biases", "gradients", "default"]
        with build_hook(
            "tevent",
            "pytorch",
            f"{folder}/run",
            include_collections=included,
            include_regex=r"^blocks\.\d+_output_0$",
            on_error="raise",
        ) as hook:
            hook.register_module(hooked)
            samples = in_turn({"no hook": trainer(plain), "tevent": trainer(hooked)}, rounds)
        rows = tevent.create_trial(f"{folder}/run").events(columns=["l2"])
    each_step = 2 * len(list(hooked.parameters())) + len(hooked.blocks)
    verify(rows.num_rows == each_step * steps * (rounds + 1), "every tensor has its row")
    verify(rows["l2"].null_count == 0, "every row has statistics")
    times = report.figure("A training step of GPT-2 small, in bfloat16", "ms", samples)
    report.target("% added to a step", 100 * (times["tevent"] / times["no hook"] - 1), at_most=2)


def run(device: torch.device, smoke: bool) -> Report:
    choice, report = choice_for(device), Report()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    print(f"{device} ({name}): {choice.path} path; kernel check {choice.check}\n", flush=True)
    measure_kernel(report, device, choice.device, smoke)
    measure_training(report, device, smoke)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--results", type=Path, default=Path("build/benchmarks"), help="a folder")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes that measure nothing")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() or arguments.smoke):
        parser.error("PyTorch finds no CUDA device; --smoke runs without one, and measures nothing")
    report = run(torch.device("cuda:0" if torch.cuda.is_available() else "cpu"), arguments.smoke)
    if arguments.smoke:
        print("The benchmark runs. Its figures at these sizes mean nothing, so none is shown.")
        return
    print(output.table(report))
    arguments.results.mkdir(parents=True, exist_ok=True)
    output.write_json({"gpu": report}, arguments.results / "gpu.json")


if __name__ == "__main__":
    main()
