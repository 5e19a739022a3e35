"""Finds and decodes the JSON configuration file."""

from __future__ import annotations

import errno
import json
import os
import warnings
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tevent.config._sagemaker import DEFAULT_SAGEMAKER_OUTDIR, HookSettings, parse_hook_settings
from tevent.config._spelling import quoted
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning

__all__ = [
    "CHECKPOINT_CONFIG_FILE_PATH_ENV_VAR",
    "CONFIG_FILE_PATH_ENV_STR",
    "DEFAULT_CONFIG_FILE_PATH",
    "DEFAULT_SAGEMAKER_OUTDIR",
    "DEFAULT_WORKER_NAME",
    "HookSettings",
    "config_file_path",
    "read_hook_settings",
    "read_json_document",
]

CONFIG_FILE_PATH_ENV_STR = "SMDEBUG_CONFIG_FILE_PATH"
CHECKPOINT_CONFIG_FILE_PATH_ENV_VAR = "CHECKPOINT_CONFIG_FILE_PATH"
DEFAULT_CONFIG_FILE_PATH = "/opt/ml/input/config/debughookconfig.json"
DEFAULT_WORKER_NAME = "worker_0"

_PATH_VARIABLES = ("TEVENT_CONFIG_FILE_PATH", CONFIG_FILE_PATH_ENV_STR)


def config_file_path(path: str | os.PathLike[str] | None = None) -> str:
    """`path`, else the first of the two variables that is not empty, else SageMaker's path."""
    if path is None:
        from_environment = filter(None, map(os.environ.get, _PATH_VARIABLES))
        path = next(from_environment, DEFAULT_CONFIG_FILE_PATH)
    if not isinstance(path, str | os.PathLike):
        raise SMDebugTypeError(f"the configuration file must be given by its path, not {path!r}")
    return os.path.expanduser(path)


def read_json_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON object in a UTF-8, UTF-16 or UTF-32 file, with or without a byte-order mark."""
    content = Path(path).read_bytes()
    source = os.fspath(path)
    try:
        # Given bytes, json detects the encoding itself.
        document = json.loads(content, object_pairs_hook=partial(_object, source))
    except json.JSONDecodeError as error:
        raise SMDebugValueError(
            f"{source}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}"
            f"{_syntax_hint(error)}"
        ) from None
    except UnicodeDecodeError as error:
        raise SMDebugValueError(
            f"{source}: byte {error.start} is not valid {error.encoding}; save the file as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:  # a number or a nesting beyond Python's limits
        raise SMDebugValueError(f"{source}: cannot be read as JSON: {error}") from None
    if not isinstance(document, dict):
        raise SMDebugValueError(f"{source}: must hold a JSON object, not {quoted(document):.60}")
    return document


def _object(source: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            message = (
                f"{source}: key {quoted(key)} appears {count} times in one object; the last is used"
            )
            warnings.warn(message, TeventWarning, stacklevel=1)
    return dict(pairs)


def _syntax_hint(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "; the file is empty"
    if error.msg.startswith("Invalid \\"):
        return "; write each backslash twice"
    if after.startswith(("//", "/*", "#")):
        return "; JSON has no comments"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "; remove the comma before it"
    if after.startswith(("'", "\N{LEFT DOUBLE QUOTATION MARK}")):
        return "; use straight double quotes"
    if after.startswith(("True", "False", "None")):
        return "; JSON spells these true, false and null"
    return ""


def read_hook_settings(
    path: str | os.PathLike[str] | None = None, default_values: Mapping[str, Any] | None = None
) -> HookSettings:
    """Reads the file at `config_file_path(path)`.

    `default_values` has the keys of `HookParameters`, and fills in what the file leaves out.
    """
    source = config_file_path(path)
    try:
        document = read_json_document(source)
    except FileNotFoundError:
        message = f"no configuration file (pass its path, or set {' or '.join(_PATH_VARIABLES)})"
        raise FileNotFoundError(errno.ENOENT, message, source) from None
    return parse_hook_settings(document, source, default_values)
