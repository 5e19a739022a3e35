"""What a run records of the place where it ran, so that it can be repeated."""

from __future__ import annotations

import functools
import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from tevent._core.scan import instruction_set
from tevent._seeds import current_seed
from tevent.config._command_line import without_values

_LIBRARIES = (
    *("tevent", "numpy", "pyarrow", "torch", "ignite", "transformers", "accelerate"),
    *("lightning", "pytorch_lightning", "peft", "mxnet", "mindspore", "jax", "jaxlib"),
)
_GIT_SECONDS = 2


def describe_environment() -> dict[str, Any]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "python": platform.python_version(),
        "libraries": {name: str(version) for name, version in loaded.items() if version},
        "system": f"{platform.system()} {platform.machine()}",
        "host": platform.node(),
        "instruction_set": instruction_set(),
        "seed": current_seed(),
        "command": without_values(sys.argv),
        "git_commit": _git_commit(),
    }


def _git_commit() -> str | None:
    try:
        return _commit_at(_code_folder())
    except OSError:  # the working directory has been deleted
        return None


def _code_folder() -> Path:
    """The script's, unless that is an installed program such as pytest, or there is none."""
    main_file = getattr(sys.modules.get("__main__"), "__file__", None)
    return (main_file and _own_folder(os.path.abspath(main_file))) or Path.cwd()


@functools.cache
def _own_folder(script: str) -> Path | None:
    folder = Path(os.path.realpath(script)).parent
    installed = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "scripts"))
    return None if any(folder.is_relative_to(os.path.realpath(p)) for p in installed) else folder


@functools.cache
def _commit_at(folder: Path) -> str | None:
    try:
        result = subprocess.run(
            ["git", "-C", folder, "rev-parse", "--verify", "--quiet", "HEAD"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode(errors="replace").strip() or None
