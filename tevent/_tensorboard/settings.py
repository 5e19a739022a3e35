"""Where a hook's TensorBoard files go."""

from __future__ import annotations

import os

from tevent._extras import require
from tevent._store.files.filesystems import local_path
from tevent._store.format import FOLDERS
from tevent.config import _validators
from tevent.config._json_file import read_json_document
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

SAGEMAKER_CONFIG_PATH = "/opt/ml/input/config/tensorboardoutputconfig.json"


def destination(
    out_dir: str | os.PathLike[str], export_tensorboard: object, tensorboard_dir: object
) -> str | None:
    """An absolute path or a URL; None if nothing is exported. A folder alone turns export on."""
    wanted = _validators.flag(export_tensorboard, "export_tensorboard")
    if not isinstance(tensorboard_dir, str | os.PathLike | None):
        raise SMDebugTypeError(f"tensorboard_dir is a path or a URL, not {tensorboard_dir!r}")
    folder = os.fspath(tensorboard_dir or "")
    if not folder.strip():
        if not wanted:
            return None
        folder = f"{os.fspath(out_dir).rstrip('/')}/tensorboard"
    require("tensorboard", extra="tensorboard")
    folder, run = _absolute(folder), _absolute(os.fspath(out_dir)).rstrip("/")
    for part in {path.partition("/")[0] for path in FOLDERS}:
        if f"{folder}/".startswith(f"{run}/{part}/"):
            raise SMDebugValueError(f"TensorBoard's files cannot go into the run's own {part}/")
    if os.path.isfile(folder):
        raise SMDebugValueError(f"TensorBoard's files need a folder, but {folder} is a file")
    return folder


def _absolute(location: str) -> str:
    return location if "://" in location else local_path(location)


def sagemaker_arguments() -> dict[str, str]:
    """What a SageMaker job's TensorBoard configuration sets for a hook built from JSON."""
    path = os.environ.get("TENSORBOARD_CONFIG_FILE_PATH") or SAGEMAKER_CONFIG_PATH
    if "TRAINING_JOB_NAME" not in os.environ or not os.path.isfile(path):
        return {}
    folder = read_json_document(path).get("LocalPath")
    if not isinstance(folder, str | None):
        raise SMDebugValueError(f"{path}: LocalPath must name a folder, not {folder!r}")
    return {"tensorboard_dir": folder} if folder else {}
