"""python -m benchmarks.gpu [--smoke]: the kernel's rate, and the cost to GPT-2's training."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from benchmarks import gpu_kernel, gpu_training, output
from benchmarks.results import Report
from tevent.adapter.gpu import FusedDevice
from tevent.pytorch._devices import choice_for

PARTS = "kernel", "steps", "budget"


def run(device: torch.device, smoke: bool, parts: tuple[str, ...] = PARTS) -> Report:
    choice, report = choice_for(device), Report()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    print(f"{device} ({name}): {choice.path} path; kernel check {choice.check}\n", flush=True)
    if "kernel" in parts and isinstance(choice.device, FusedDevice):
        gpu_kernel.measure_rates(report, device, choice.device.kernel, smoke)
        gpu_kernel.measure_blocks(report, device, choice.device.kernel, smoke)
    if "steps" in parts:
        gpu_training.measure_steps(report, device, smoke)
    if "budget" in parts:
        gpu_training.measure_budget(report, device, smoke)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--results", type=Path, default=Path("build/benchmarks"), help="a folder")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes that measure nothing")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() or arguments.smoke):
        parser.error("PyTorch finds no CUDA device; --smoke runs without one, and measures nothing")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    report = run(device, arguments.smoke, arguments.parts)
    if arguments.smoke:
        print("The benchmark runs. Its figures at these sizes mean nothing, so none is shown.")
        return
    print(output.table(report))
    arguments.results.mkdir(parents=True, exist_ok=True)
    output.write_json({"gpu": report}, arguments.results / "gpu.json")


if __name__ == "__main__":
    main()
