"""Decodes a JSON file."""

from __future__ import annotations

import json
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from tevent.config._spelling import quoted
from tevent.exceptions import SMDebugValueError, TeventWarning


def read_json_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON object in a UTF-8, UTF-16 or UTF-32 file, with or without a byte-order mark."""

    def warn_of_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                message = f"{path}: key {quoted(key)} appears {count} times; the last is used"
                warnings.warn(message, TeventWarning, stacklevel=1)
        return dict(pairs)

    try:
        # Given bytes, json detects the encoding itself.
        document = json.loads(Path(path).read_bytes(), object_pairs_hook=warn_of_repeats)
    except (ValueError, RecursionError) as error:
        raise SMDebugValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise SMDebugValueError(f"{path} must hold a JSON object, not {quoted(document):.60}")
    return document
