"""Serves smdebug's import paths as `tevent.<path>` and, after `install()`, as `smdebug.<path>`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from tevent.exceptions import SMDebugRuntimeError

__all__ = ["SHIM_PATH", "install"]

SHIM_PATH = os.path.join(os.path.dirname(__file__), "_shim")
"""A folder that, on `PYTHONPATH`, makes `import smdebug` give tevent in every process."""

_CONFIG_CONSTANTS = {
    "config._sagemaker": "CONFIG_FILE_PATH_ENV_STR DEFAULT_CONFIG_FILE_PATH "
    "DEFAULT_SAGEMAKER_OUTDIR DEFAULT_WORKER_NAME CHECKPOINT_CONFIG_FILE_PATH_ENV_VAR"
}
_ENDING = {"_store.write.ending": "has_training_ended training_has_ended check_dir_exists"}
_COLLECTIONS = {"config._collection": "Collection CollectionKeys CollectionManager"}
_SINGLETON = "get_hook set_hook del_hook"

# Each of smdebug's paths that tevent lacks, with the modules that its names come from.
_PATHS: dict[str, dict[str, str]] = {
    "analysis.utils": {
        "analysis._refreshing": "no_refresh refresh",
        "analysis._parameters": "parse_bool parse_list_from_str",
    },
    "core": {},
    "core.access_layer": _ENDING,
    "core.access_layer.utils": _ENDING,
    "core.collection": _COLLECTIONS,
    "core.collection_manager": _COLLECTIONS,
    "core.config_constants": _CONFIG_CONSTANTS,
    "core.json_config": {**_CONFIG_CONSTANTS, "hook._hook": "create_hook_from_json_config"},
    "core.logger": {"_logging": "get_logger"},
    "core.modes": {"config._modes": "ModeKeys ALLOWED_MODES ALLOWED_MODE_NAMES str_to_mode_keys"},
    "core.reduction_config": {
        "config._reductions": "ReductionConfig ALLOWED_REDUCTIONS ALLOWED_NORMS"
    },
    "core.reductions": {
        "config._reductions": "get_reduction_tensor_name",
        "trials._reductions": "get_numpy_reduction",
    },
    "core.save_config": {"config._schedule": "SaveConfig SaveConfigMode"},
    "core.tensor": {"trials": "Tensor StepState"},
    "mxnet.collection": _COLLECTIONS,
    "mxnet.singleton_utils": {"mxnet": _SINGLETON},
    "profiler": {},
    "profiler.utils": {"config._validators": "str2bool"},  # scripts parse their own flags with it
    "pytorch.collection": _COLLECTIONS,
    "pytorch.singleton_utils": {"pytorch": _SINGLETON},
    "rules.action.action": {"rules.action": "Actions"},
    "trials.local_trial": {"trials": "LocalTrial"},
    "trials.s3_trial": {"trials": "S3Trial"},
    "trials.utils": {"trials": "create_trial"},
}


class _OtherPaths(MetaPathFinder, Loader):
    """Builds the modules of `_PATHS` when they are imported."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, rest = fullname.partition(".")
        if package != "tevent" or rest not in _PATHS:
            return None
        return ModuleSpec(fullname, self, is_package=any(p.startswith(f"{rest}.") for p in _PATHS))

    def exec_module(self, module: ModuleType) -> None:
        for home, names in _PATHS[module.__name__.removeprefix("tevent.")].items():
            source = importlib.import_module(f"tevent.{home}")
            for name in names.split():
                setattr(module, name, getattr(source, name))


class _SmdebugAlias(MetaPathFinder, Loader):
    """Answers `import smdebug.x` with the module `tevent.x` itself, so each class exists once."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != "smdebug":
            return None
        if importlib.util.find_spec(_renamed(fullname)) is None:
            raise ModuleNotFoundError(f"tevent has no counterpart of {fullname}", name=fullname)
        return ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_renamed(module.__name__))


def _renamed(smdebug_name: str) -> str:
    return "tevent" + smdebug_name.removeprefix("smdebug")


def _serve(finder: type[MetaPathFinder]) -> None:
    if not any(isinstance(known, finder) for known in sys.meta_path):
        sys.meta_path.insert(0, finder())


def install() -> None:
    """Makes `import smdebug` give tevent, whether smdebug is installed or not.

    It holds for this process and for the children that multiprocessing starts.

    Raises:
        SMDebugRuntimeError: The real smdebug has already been imported.

    Example:
        >>> tevent.compat.install()  # doctest: +SKIP
        >>> from smdebug.trials import create_trial  # doctest: +SKIP
    """
    if sys.modules.get("smdebug", sys.modules["tevent"]) is not sys.modules["tevent"]:
        raise SMDebugRuntimeError("smdebug itself is already imported; call install() before that")
    _serve(_SmdebugAlias)
    if SHIM_PATH not in sys.path:  # multiprocessing passes sys.path to spawned children
        sys.path.insert(0, SHIM_PATH)


_serve(_OtherPaths)
