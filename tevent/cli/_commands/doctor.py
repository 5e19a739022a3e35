"""`tevent doctor`: how tensors are reduced on this machine."""

from __future__ import annotations

import contextlib
import importlib.util
import platform
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

import tevent
from tevent.cli._output import json_option, print_result
from tevent.exceptions import TeventWarning

if TYPE_CHECKING:
    from tevent._devices.paths import Choice

_Found = Iterator[tuple[str, str, "Choice"]]
"""Each device's label, its name, and the path that was chosen for it."""


def _torch_devices() -> _Found:
    import torch

    from tevent.pytorch._devices import choice_for

    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    if not accelerator:
        return
    for index in range(torch.accelerator.device_count()):
        device = torch.device(accelerator.type, index)
        name_of = getattr(torch.get_device_module(device), "get_device_name", None)
        yield str(device), name_of(index) if name_of else "", choice_for(device)


def _mxnet_devices() -> _Found:
    import mxnet

    from tevent.mxnet._devices import choice_for

    for index in range(mxnet.context.num_gpus()):
        yield f"gpu({index})", "", choice_for("gpu", index)


FRAMEWORKS: dict[str, Callable[[], _Found]] = {"torch": _torch_devices, "mxnet": _mxnet_devices}


def _dlpack_devices() -> _Found:
    from tevent._devices import dlpack, driver

    for index in range(driver.device_count()):
        yield f"cuda:{index}", driver.Gpu(index).name, dlpack.choice_for(index)


@contextlib.contextmanager
def _noted(notes: dict[str, str], subject: str) -> Iterator[None]:
    """Turns an error into a note, so that one broken library does not hide the others."""
    try:
        yield
    except Exception as error:
        notes[subject] = str(error)


def _examine() -> dict[str, Any]:
    """The result as `--json` prints it."""
    from tevent._core.scan import supported_instruction_sets
    from tevent._devices import paths

    paths.wanted_path()  # a wrong setting is an error, not a note
    notes: dict[str, str] = {}
    finders = {name: find for name, find in FRAMEWORKS.items() if importlib.util.find_spec(name)}
    nvrtc = None
    if paths.has_cuda_extra():
        finders["dlpack"] = _dlpack_devices
        with _noted(notes, "nvrtc"):
            from tevent._devices.compiler import nvrtc_version

            nvrtc = nvrtc_version()
    else:
        notes["nvrtc"] = "the 'cuda' extra is not installed"

    devices: list[dict[str, str]] = []
    for library, find in finders.items():
        with _noted(notes, library), warnings.catch_warnings():
            warnings.simplefilter("ignore", TeventWarning)  # the check's result says the same
            for label, name, (_, path, check) in find():
                devices.append(
                    {
                        "library": library,
                        "device": label,
                        "name": name,
                        "path": path,
                        "check": check,
                    }
                )
    return {
        "tevent": tevent.__version__,
        "python": platform.python_version(),
        "instruction_set": tevent.instruction_set(),
        "supported_instruction_sets": supported_instruction_sets(),
        "nvrtc": nvrtc,
        "libraries": list(finders),
        "devices": devices,
        "notes": notes,
    }


def _lines(found: dict[str, Any]) -> Iterator[str]:
    notes, supported = found["notes"], ", ".join(found["supported_instruction_sets"])
    yield f"tevent {found['tevent']}, Python {found['python']}"
    yield f"instruction set: {found['instruction_set']} (this processor has {supported})"
    yield f"NVRTC: {found['nvrtc'] or notes['nvrtc']}"
    for library in found["libraries"]:
        devices = [device for device in found["devices"] if device["library"] == library]
        for device in devices:
            label = f"{device['device']} {device['name']}".strip()
            yield f"{library}: {label}: {device['path']} path; kernel check {device['check']}"
        if library in notes or not devices:
            cause = f": {notes[library]}" if library in notes else ""
            yield f"{library}: no {'further ' if devices else ''}device{cause}"


@click.command("doctor")
@json_option
def command(as_json: bool) -> None:
    """Show the instruction set, the devices, and how each reduces tensors.

    Runs the check of the fused CUDA kernel on each device, and exits with 1 if it fails on any.
    """
    found = _examine()
    print_result(as_json, found, _lines(found))
    raise SystemExit(int(any(device["check"].startswith("failed") for device in found["devices"])))
