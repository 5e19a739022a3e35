"""Gets a file to its name on a store with folders: by a rename, or else by writing it in place."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from tevent._store.files.content import UNSUPPORTED, Content, as_bytes, confirm, sync, write_file


class Placement:
    """Writes files by a rename where the store has one, and learns that from the first file.

    No rename has to replace a file, though an earlier try may have left all or part of the target.
    """

    def __init__(self) -> None:
        self._renames: bool | None = None
        self._written_in_place: set[str] = set()
        """The local folders into which a rename fails, as when one is a link to another disk."""

    def on_disk(self, staged: str, target: str, content: Content, fsync: bool) -> None:
        """Places a file on a local disk or mount."""
        folder = os.path.dirname(target)
        if folder not in self._written_in_place:
            write_file(staged, content, fsync)
            confirm(content)
            try:
                os.replace(staged, target)
            except OSError as error:
                if not isinstance(error, FileExistsError):
                    if error.errno not in UNSUPPORTED:
                        raise
                    self._written_in_place.add(folder)
                with contextlib.suppress(OSError):
                    os.remove(staged)
        if folder in self._written_in_place:
            confirm(content)
            with contextlib.suppress(FileNotFoundError):
                os.remove(target)
            write_file(target, content, fsync)
        if fsync:
            sync(folder)

    def elsewhere(self, fs: Any, staged: str, target: str, content: Content) -> None:
        """Places a file through fsspec. A target of the right size is from an earlier try."""
        data = as_bytes(content)
        with contextlib.suppress(FileNotFoundError):
            if fs.info(target)["size"] == len(data):
                return
            fs.rm_file(target)
        if self._renames is not False:
            fs.pipe_file(staged, data)
            confirm(content)
            try:
                fs.mv(staged, target)
                fs.info(target)  # some stores answer a rename that failed with success
                self._renames = True
                return
            except Exception:
                if self._renames:
                    raise
            with contextlib.suppress(Exception):
                fs.rm_file(staged)
        confirm(content)
        fs.pipe_file(target, data)
        self._renames = False
