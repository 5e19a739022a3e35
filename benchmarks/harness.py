"""Runs contenders in turn, here or in another environment."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turn(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each returns its own measurement. The order rotates, and a first round only warms up."""
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_number in range(rounds + 1):
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(contenders[name]())
    return {name: values[1:] for name, values in samples.items()}


@contextlib.contextmanager
def scratch(parent: str | None = None) -> Iterator[str]:
    """A new folder in `parent`, a path or URL. Only that folder is removed afterwards."""
    if parent and "://" in parent:
        import fsspec

        url = f"{parent.rstrip('/')}/tevent-benchmark-{secrets.token_hex(6)}"
        fs, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
        if not fs.async_impl:  # object stores have no folders
            fs.makedirs(path, exist_ok=True)
        try:
            yield url
        finally:
            with contextlib.suppress(FileNotFoundError):
                fs.rm(path, recursive=True)
        return
    if parent:
        parent = os.path.expanduser(parent)
        os.makedirs(parent, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="tevent-benchmark-", dir=parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def folder_bytes(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@dataclass(frozen=True)
class Settings:
    out: str | None = None
    """Where runs are written; by default, the system's temporary folder."""
    smoke: bool = False
    """Tiny sizes and no other environments: proves that the workloads run, and measures nothing."""
    models: list[str] | None = None
    contenders: list[str] | None = None
    """These two choose a part of `training`."""
    seconds: float | None = None
    margin: float = 0.5
    """A paired workload ends at that time, or once each figure is known to so many points."""
    run_seconds: float = 20.0
    """The length of each run of `budget`."""

    def size(self, full: int, smoke: int) -> int:
        return smoke if self.smoke else full

    @property
    def local_out(self) -> str | None:
        """For the contenders that can only write to a disk."""
        return None if self.out and "://" in self.out else self.out

    def run_in(
        self, environment: str | None, function: Callable[..., Any], **arguments: Any
    ) -> Any:
        """Calls `function` in a new process: of `.venvs/<environment>`, or for None of this Python.
        Returns None where there is no such environment."""
        python = (
            ROOT / ".venvs" / environment / "bin/python" if environment else Path(sys.executable)
        )
        if environment and (self.smoke or not python.exists()):
            print(
                f"  left out: the {environment} environment, which `make bench` builds",
                file=sys.stderr,
            )
            return None
        with scratch() as folder:
            call = [
                function.__module__,
                function.__name__,
                json.dumps(arguments),
                f"{folder}/result",
            ]
            finished = subprocess.run(
                [python, "-m", __name__, *call],
                cwd=ROOT,
                env={**os.environ, **_OFFLINE, "SMDEBUG_LOG_LEVEL": "off"},
                capture_output=True,
                text=True,
            )
            if finished.returncode:
                raise RuntimeError(f"{function.__name__} failed in {python}:\n{finished.stderr}")
            return json.loads(Path(call[-1]).read_text())


if __name__ == "__main__":
    module, name, keywords, result_path = sys.argv[1:]
    result = getattr(importlib.import_module(module), name)(**json.loads(keywords))
    Path(result_path).write_text(json.dumps(result))
