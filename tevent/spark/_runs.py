"""The runs that a query names, and what the `run` column calls each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tevent._store.files.folder import Location, RunFolder
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

Runs = Location | Iterable[Location] | Mapping[str, Location]
StorageOptions = Mapping[str, Any] | None


def named_runs(runs: Any, storage_options: StorageOptions) -> dict[str, RunFolder]:
    """The folders of `Runs`, by the name that the `run` column gives each."""
    if isinstance(runs, Mapping):
        for name in runs:
            if not isinstance(name, str):
                raise SMDebugTypeError(f"a run's name must be a string, not {name!r}")
        named = {name: RunFolder(location, storage_options) for name, location in runs.items()}
    else:
        one = isinstance(runs, str | bytes) or not isinstance(runs, Iterable)
        folders = [RunFolder(location, storage_options) for location in ([runs] if one else runs)]
        urls = [folder.root if folder.is_local else folder.url.rstrip("/") for folder in folders]
        named = dict(zip(_names(urls), folders, strict=True))
    if not named:
        raise SMDebugValueError("runs is empty; give the path or URL of at least one run")
    return named


def _names(paths: list[str]) -> list[str]:
    """The last part of each path, or as many parts as tell it from the others."""
    for path, count in Counter(paths).items():
        if count > 1:
            raise SMDebugValueError(f"the run {path} is given {count} times")

    def endings(path: str) -> list[str]:
        parts = path.split("/")
        return ["/".join(parts[start:]) for start in reversed(range(len(parts)))]

    uses = Counter(ending for path in paths for ending in endings(path))
    return [next((e for e in endings(path) if uses[e] == 1), path) for path in paths]
