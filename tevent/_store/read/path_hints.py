"""Looks around a path that holds no run, so that the error can say what was probably meant."""

from __future__ import annotations

import difflib
import posixpath

from tevent._store.files.folder import RunFolder
from tevent._store.format import HEADS

_MOST_CANDIDATES = 8
# A job that was killed early, or a dry run, leaves only some of these.
_SMDEBUG_MARKS = ("collections index", "collections/000000000", "index/000000000", "claim.smd")


def _is_run(folder: RunFolder, root: str) -> bool:
    return bool(folder.fs.exists(f"{root}/{HEADS}"))


def holds_smdebug_output(folder: RunFolder) -> bool:
    return any(
        all(folder.fs.exists(f"{folder.root}/{path}") for path in mark.split())
        for mark in _SMDEBUG_MARKS
    )


def enclosing_run(folder: RunFolder) -> str | None:
    """The run that the path is one of the folders or files of."""
    inner = folder.root
    for _ in range(3):
        outer, name = posixpath.split(inner)
        if name in ("meta", "live", "events", "abandoned", "tensors") and _is_run(folder, outer):
            return str(outer)
        inner = outer
    return None


def runs_near(folder: RunFolder) -> list[str]:
    """Runs directly inside the path, and those beside it that have a similar name."""

    def children(parent: str) -> list[str]:
        try:
            return [str(child).rstrip("/") for child in folder.fs.ls(parent, detail=False)]
        except (OSError, ValueError):
            return []

    parent, name = posixpath.split(folder.root)
    siblings = {posixpath.basename(path): path for path in children(parent)} if parent else {}
    similar = difflib.get_close_matches(name, siblings, _MOST_CANDIDATES)
    candidates = [*children(folder.root)[:_MOST_CANDIDATES], *(siblings[s] for s in similar)]
    return [path for path in candidates if _is_run(folder, path)]
