"""A folder of the benchmark's own on any store, and its removal."""

from __future__ import annotations

import contextlib
import glob
import posixpath
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

from tevent._store.files.filesystems import is_s3
from tevent._store.files.folder import RunFolder
from tevent._store.files.redaction import redacted
from tevent.cli._bench.disks import Disk
from tevent.cli._bench.waiting import TooSlow, Waiter
from tevent.cli._output import CannotRun, print_notice

_T = TypeVar("_T")

REMOVAL_SECONDS = 30.0
LATE_REMOVAL_SECONDS = 6.0  # for a store that has already missed a deadline
LATE_UPLOAD_SECONDS = 1.0  # a server may finish an upload after its sender was killed


class Scratch:
    """A new folder in a path or URL. Nothing else there is read or changed.

    One thread makes all requests, in order, so none can outlast the removal that follows it. Their
    errors are raised as `OSError`, without credentials.
    """

    folder: RunFolder
    disk: Disk | None = None
    """None unless the store is a local disk or mount."""

    def __init__(self, parent: str, waiter: Waiter) -> None:
        if not parent.strip():
            raise CannotRun("the path or URL must not be blank")
        self._parent, self._waiter = parent, waiter
        self.place = redacted(parent, parent, {}) if "://" in parent else parent
        """The parent, without credentials."""
        self._made: list[str] = []
        """The folder, and then the parents that were missing."""
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None]
        self._requests = queue.SimpleQueue()

    def __enter__(self) -> Scratch:
        threading.Thread(target=self._serve, name="tevent-bench", daemon=True).start()
        try:
            self._call(self._make, self._waiter)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        seconds = LATE_REMOVAL_SECONDS if isinstance(error, TooSlow) else REMOVAL_SECONDS
        try:
            if self._made or isinstance(error, SystemExit):  # it may be about to be made
                waiter = Waiter(time.monotonic() + seconds)
                self._call(lambda: self._remove(was_cut_short=error is not None), waiter)
        except OSError as failure:
            if self._made:
                message = f"could not remove {self.folder.url}: {failure}"
                if error is None:
                    raise CannotRun(message) from None
                print_notice(f"Warning: {message}")
        finally:
            self._requests.put(None)

    def sizes(self) -> dict[str, int]:
        """The size of each file, by its path in the folder."""
        return self._call(lambda: self.folder.reading(self._sizes), self._waiter)

    def empty(self) -> None:
        self._call(lambda: self.folder.writing(self._empty), self._waiter)

    def _call(self, work: Callable[[], _T], waiter: Waiter) -> _T:
        result: futures.Future[_T] = futures.Future()
        self._requests.put((work, result))
        waiter.until(lambda seconds: futures.wait([result], seconds).done)
        if error := result.exception():
            raise OSError(redacted(str(error) or type(error).__name__, self._parent, {})) from None
        return result.result()

    def _serve(self) -> None:
        while request := self._requests.get():
            work, result = request
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    def _make(self) -> None:
        name = f"tevent-bench-{secrets.token_hex(6)}"
        folder = self.folder = RunFolder(posixpath.join(self._parent, name))
        fs, root = folder.fs, folder.root
        if not (folder.is_local or folder.is_remote):
            raise ValueError("it is the memory of one process")
        if posixpath.basename(root) != name or (folder.is_object_store and "/" not in root):
            raise ValueError("it names no folder or bucket")
        made = [root]
        if not folder.is_object_store:
            while (above := posixpath.dirname(made[-1])).strip("/") and not fs.exists(above):
                made.append(above)
            if above.strip("/") and not fs.isdir(above):
                raise ValueError(f"{above} is not a folder")
        self._made = made
        try:
            if not folder.is_object_store:
                fs.makedirs(root, exist_ok=True)
            fs.pipe_file(f"{root}/probe", b"probe")
        except Exception:
            with contextlib.suppress(Exception):
                if folder.is_object_store:  # one try, so that the error comes soon
                    folder.remove_once("probe")
                else:
                    self._remove(was_cut_short=False)
            self._made = []
            raise
        if folder.is_local:
            self.disk = Disk.under(f"{root}/probe")
        folder.remove(["probe"])  # a store that refuses this must not be filled

    def _sizes(self) -> dict[str, int]:
        listing = self.folder.fs.find(self.folder.root, detail=True)
        start = len(self.folder.root) + 1
        return {path[start:]: info["size"] for path, info in listing.items()}

    def _empty(self) -> None:
        folder, fs = self.folder, self.folder.fs
        if folder.is_object_store and not glob.has_magic(folder.root):
            # In bulk. That would take such a path for a pattern, and it passes over refusals.
            with contextlib.suppress(Exception):
                fs.rm(folder.root, recursive=True)
        folder.remove(self._sizes())
        if not folder.is_object_store:
            for path in sorted(fs.find(folder.root, withdirs=True), reverse=True):
                if path.startswith(f"{folder.root}/"):
                    fs.rmdir(path)
        if folder.is_local and fs.exists(folder.root):
            folder.sync(".")  # so that the next round does not pay for freeing these blocks

    def _remove(self, was_cut_short: bool) -> None:
        if not self._made:
            return
        folder = self.folder
        folder.writing(self._empty)
        if was_cut_short and folder.is_remote:
            time.sleep(LATE_UPLOAD_SECONDS)
            folder.writing(self._empty)
        if is_s3(folder.url):
            self._remove_versions()
        if not folder.is_object_store:
            for path in self._made:
                # Someone else may use a parent by now, and HDFS's rmdir would take their files too.
                with contextlib.suppress(OSError):
                    if not folder.fs.ls(path):
                        folder.fs.rmdir(path)
            if folder.fs.exists(folder.root):
                folder.fs.rmdir(folder.root)

    def _remove_versions(self) -> None:
        """A bucket with versioning keeps what was deleted, and charges for it."""
        fs = self.folder.fs
        bucket, _, prefix = self.folder.root.partition("/")
        while versions := list(_versions(fs, bucket, f"{prefix}/")):
            reply = fs.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": versions})
            if errors := reply.get("Errors"):
                raise OSError(f"the bucket keeps its old versions: {errors[0].get('Message')}")


def _versions(fs: Any, bucket: str, prefix: str) -> Iterator[dict[str, str]]:
    """One page of them. None if the server has no versions, or does not let us list them."""
    with contextlib.suppress(OSError):
        page = fs.call_s3("list_object_versions", Bucket=bucket, Prefix=prefix)
        for version in (*page.get("Versions", ()), *page.get("DeleteMarkers", ())):
            yield {"Key": version["Key"], "VersionId": version["VersionId"]}
