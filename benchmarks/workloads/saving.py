"""Keeping the values of 160 tensors, 104 MB, that change at each of 8 steps."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Settings, folder_bytes, in_turn, scratch, seconds
from benchmarks.models import Weights
from benchmarks.recorders import build_hook, open_trial
from benchmarks.results import Report, estimate, verify

STEPS, TENSORS = 8, 160


class Saving:
    """Every step's values exist beforehand, so no writer gains time while they are made."""

    def __init__(self, elements: int, out: str | None) -> None:
        torch.manual_seed(0)
        self.out = out
        self.steps = [[torch.randn(elements) for _ in range(TENSORS)] for _ in range(STEPS)]
        self.step_bytes = 4 * TENSORS * elements

    def _timed(self, folder: str, work: Callable[[], object], synced: bool) -> float:
        """Times the saving of all steps, and checks that so many bytes have arrived."""
        if "://" in folder:
            return seconds(work)
        size = STEPS * self.step_bytes
        if synced:
            os.sync()  # so that the device has nothing else to write
        # A virtual machine hands idle memory back to its host, and is five times slower to touch it
        # again. Otherwise the contender that came after the longest pause would pay for that.
        np.ones(size + 3 * self.step_bytes, np.uint8)
        before = bytes_on_device(folder) if synced else None
        time = seconds(work)
        if before is not None:
            verify(bytes_on_device(folder) - before >= size, "the device took every byte")
        verify(folder_bytes(folder) >= size, "every byte is in a file")
        return time

    def each_step(
        self, save: Callable[[str, list[torch.Tensor]], object], synced: bool = False
    ) -> float:
        def save_all() -> None:
            for number, step in enumerate(self.steps):
                save(f"{folder}/{number}", step)
                if synced:
                    sync(f"{folder}/{number}")
                    sync(folder)

        with scratch(self.out) as folder:
            return self._timed(folder, save_all, synced)

    def _hooked(
        self, library: str, out_dir: str, **options: bool
    ) -> tuple[Any, Callable[[int], None]]:
        model = Weights(self.steps[0])
        parameters = list(model.parameters())
        hook = build_hook(
            library, "pytorch", out_dir, True, include_collections=["weights"], **options
        )
        hook.register_module(model)

        def step(number: int) -> None:
            for parameter, values in zip(parameters, self.steps[number], strict=True):
                parameter.data = values
            model()

        return hook, step

    def _check(self, library: str, out_dir: str) -> None:
        trial = open_trial(library, out_dir)
        verify(len(trial.tensor_names()) == TENSORS, "every tensor was stored")
        for number, tensors in enumerate(self.steps):
            for index in (0, 19 * number + 7, TENSORS - 1):
                stored = trial.tensor(f"Weights_weight{index}").value(number)
                verify(np.array_equal(stored, tensors[index]), "the values came back")

    def until_closed(self, library: str, synced: bool = False) -> float:
        with scratch(self.out) as folder:
            options = {"fsync": True} if synced else {}
            hook, step = self._hooked(library, f"{folder}/run", **options)
            time = self._timed(folder, lambda: (*map(step, range(STEPS)), hook.close()), synced)
            self._check(library, f"{folder}/run")
        return time

    def stall(self, library: str) -> float:
        """The median step. The writer catches up between steps, as it would during a real one."""
        with scratch(self.out) as folder:
            hook, step = self._hooked(library, f"{folder}/run")
            stalls = []
            for number in range(STEPS):
                stalls.append(seconds(lambda number=number: step(number)))
                if library == "tevent":
                    hook.flush()
            hook.close()
            self._check(library, f"{folder}/run")
        return statistics.median(stalls)

    def copy(self) -> float:
        warm = [np.ones(len(tensor), np.float32) for tensor in self.steps[0]]
        steps = [[tensor.numpy() for tensor in step] for step in self.steps]
        return statistics.median(seconds(lambda s=s: list(map(np.copyto, warm, s))) for s in steps)


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def bytes_on_device(folder: str) -> int | None:
    """The kernel's count of all that was written to the folder's block device, if it has one."""
    from tevent.cli._bench.disks import Disk  # smdebug's environment has no tevent

    return Disk.under(folder).bytes_written()


def plain_write(path: str, tensors: list[torch.Tensor]) -> None:
    with open(path, "wb", buffering=0) as file:
        for tensor in tensors:
            file.write(tensor.numpy().data)


def upload(url: str, tensors: list[torch.Tensor]) -> None:
    """By the filesystem's own concurrent upload, in as many pieces as tevent sends."""
    import fsspec

    fs, path = fsspec.core.url_to_fs(url)
    groups = [tensors[start : start + TENSORS // 4] for start in range(0, TENSORS, TENSORS // 4)]
    fs.pipe({f"{path}-{n}": b"".join(t.numpy().data for t in g) for n, g in enumerate(groups)})


def with_smdebug(elements: int, out: str | None) -> dict[str, list[float]]:
    saving = Saving(elements, out)
    contenders = {
        "until closed": lambda: saving.until_closed("smdebug"),
        "stall": lambda: saving.stall("smdebug"),
    }
    return in_turn(contenders, 3)


def ratio_target(
    report: Report, title: str, above: list[float], below: list[float], **bound: float
) -> None:
    """Divides within each round, since the machine's speed drifts between them."""
    ratio, margin = estimate(np.divide(above, below).tolist())
    report.target(title, ratio, margin=margin, **bound)


def throughput(
    report: Report, saving: Saving, until: str, times: dict[str, list[float]], limit: str
) -> None:
    gigabytes = STEPS * saving.step_bytes / 1e9
    rates = {name: gigabytes / np.array(values) for name, values in times.items()}
    figure = report.figure(f"Saving {gigabytes:.2f} GB, {until}", "GB/s", rates)
    for column, pick in (("slowest", min), ("fastest", max)):
        figure.beside[column] = {name: [pick(values)] for name, values in figure.samples.items()}
    ratio_target(report, f"share of {limit}", times[limit], times["tevent"], at_least=0.9)


def run_remote(settings: Settings) -> Report:
    saving, report = Saving(settings.size(162_500, 2000), settings.out), Report()
    contenders = {
        "fsspec's upload": lambda: saving.each_step(upload),
        "tevent": lambda: saving.until_closed("tevent"),
    }
    times = in_turn(contenders, settings.size(5, 1))
    throughput(report, saving, "until the store has it", times, "fsspec's upload")
    return report


def run(settings: Settings) -> Report:
    if settings.out != settings.local_out:
        return run_remote(settings)
    from safetensors.torch import save_file

    elements, rounds = settings.size(162_500, 2000), settings.size(7, 1)
    saving = Saving(elements, settings.out)
    cached = in_turn(
        {
            "write()": lambda: saving.each_step(plain_write),
            "tevent": lambda: saving.until_closed("tevent"),
        },
        rounds,
    )
    cached |= in_turn(
        {
            "safetensors": lambda: saving.each_step(
                lambda path, step: save_file({str(n): t for n, t in enumerate(step)}, path)
            ),
            "torch.save": lambda: saving.each_step(lambda path, step: torch.save(step, path)),
        },
        settings.size(3, 1),
    )
    stalls = in_turn({"copy": saving.copy, "tevent": lambda: saving.stall("tevent")}, rounds)
    synced = in_turn(
        {
            "write() and fsync()": lambda: saving.each_step(plain_write, synced=True),
            "tevent": lambda: saving.until_closed("tevent", synced=True),
        },
        settings.size(5, 1),
    )
    if peer := settings.run_in("smdebug", with_smdebug, elements=elements, out=settings.out):
        cached["smdebug"], stalls["smdebug"] = peer["until closed"], peer["stall"]

    report = Report()
    with scratch(settings.out) as folder:
        is_counted = bytes_on_device(folder) is not None
    until = "until the device has it" if is_counted else "synced, with no device's count to check"
    throughput(report, saving, until, synced, "write() and fsync()")
    throughput(report, saving, "unsynced: the page cache's rate", cached, "write()")
    report.figure(
        f"Training's wait for one step of {saving.step_bytes / 1e6:.0f} MB",
        "ms",
        {name: 1000 * np.array(values) for name, values in stalls.items()},
    )
    title = "wait / copy into warm memory"
    ratio_target(report, title, stalls["tevent"], stalls["copy"], at_most=1.2)
    return report
