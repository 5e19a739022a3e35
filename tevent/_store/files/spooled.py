"""Finds the files that a writer on this machine could not send to its run."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from tevent._store.format import FOLDERS

_NAME = re.compile(rf"\d+\+((?:{'|'.join(FOLDERS).replace('/', '[+]')})\+[\w-]+\.\w+)")


def spool_folder(writer: str) -> Path:
    """Where on this machine the writer's files wait."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    parent = os.environ.get("TEVENT_SPOOL_DIR") or f"{cache}/tevent/spool"
    return Path(os.path.abspath(os.path.expanduser(parent)), writer)


def path_in_run(file: Path) -> str:
    return file.name.partition("+")[2].replace("+", "/")


def spooled_files(writer: str) -> list[Path]:
    """The files that wait in the writer's spool, in the order to send them."""
    with contextlib.suppress(OSError):
        files = spool_folder(writer).iterdir()
        return sorted(file for file in files if _NAME.fullmatch(file.name) and file.stat().st_size)
    return []
