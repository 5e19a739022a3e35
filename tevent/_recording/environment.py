"""What a run records of the place where it ran."""

from __future__ import annotations

import platform
import sys
from typing import Any

from tevent._core.scan import instruction_set

_LIBRARIES = ("tevent", "numpy", "pyarrow", "torch", "mxnet")


def describe_environment() -> dict[str, Any]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "python": platform.python_version(),
        "libraries": {name: str(version) for name, version in loaded.items() if version},
        "system": f"{platform.system()} {platform.machine()}",
        "host": platform.node(),
        "instruction_set": instruction_set(),
    }
