"""A run's folder on any fsspec filesystem. Paths are relative to the run."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import posixpath
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from tevent._store.files import listings, presence
from tevent._store.files.content import Content, Copy, Overtaken, as_bytes, confirm, sync
from tevent._store.files.filesystems import (
    connect,
    has_one_connection,
    is_object_store,
    is_s3,
    local_path,
    without_caches,
)
from tevent._store.files.listings import Entry, Part
from tevent._store.files.placement import Placement
from tevent._store.files.presence import Absence, Presence
from tevent._store.files.ranges import RangeReader, read_range
from tevent._store.files.redaction import has_user_info, redacted
from tevent._store.files.retries import is_lasting, jittered, retried
from tevent._store.format import FOLDERS, HEADS, STAGING
from tevent._warnings import warn_safely
from tevent.exceptions import SMDebugError, SMDebugTypeError, SMDebugValueError, StoreUnavailable

_T = TypeVar("_T")
Location = str | os.PathLike[str]

READ_TRIES = 8
MOMENT_SECONDS = 2.0  # the shortest wait for a run that is missing
_ABSENT = (FileNotFoundError, NotADirectoryError)
_LARGEST_PUT = 5 << 30
_MOST_DELETED = 1000


class RunFolder:
    """Reads and writes the files of one run.

    Reads are retried, and raise `FileNotFoundError` or `StoreUnavailable`. `publish`, `exists` and
    `remove_once` make one try and raise whatever the filesystem does. Such an error may hold a
    credential, so show it only through `describe`.
    """

    def __init__(
        self, location: Location, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        url = os.fspath(location) if isinstance(location, os.PathLike) else location
        if not isinstance(url, str):
            raise SMDebugTypeError(f"a run's location is a path or a URL, not {location!r}")
        if not url.strip():
            raise SMDebugValueError(f"a run's location must not be blank, but it is {url!r}")
        if not isinstance(storage_options, Mapping | None):
            kind = type(storage_options).__name__
            raise SMDebugTypeError(f"storage_options must be a dict, not a {kind}")
        url, options = without_caches(url, storage_options or {})
        if is_s3(url) and has_user_info(url):
            raise SMDebugValueError("an S3 URL cannot hold credentials; use storage_options")
        self.url = redacted(url, url, {}) if "://" in url else url
        """For messages: without any user name and password."""
        # A path is made absolute now, in case the program changes its directory later.
        self.address = url if "://" in url else local_path(url), options
        self._fs, root = connect(*self.address)
        self._process, self._own = os.getpid(), threading.local()
        self.root = root.rstrip("/")
        self.is_local = type(self._fs) is LocalFileSystem
        self.is_remote = not isinstance(self._fs, LocalFileSystem | MemoryFileSystem)
        self.is_object_store = is_object_store(self._fs)
        """Whether the store has no folders, and puts or replaces a file atomically."""
        self._is_s3 = is_s3(url) and hasattr(self._fs, "call_s3")
        self._placement = Placement()
        self._held_a_run = False
        self._patient_until = -math.inf
        self._presence: Presence | None = None
        self.last_outage = -math.inf
        """When a read last had to wait for the store, by the monotonic clock."""
        self.deadline = math.inf
        """When, by that clock, reads begin to raise `StoreUnavailable`."""

    @property
    def fs(self) -> Any:
        """The filesystem object that this process and thread may use."""
        if self._process != os.getpid():  # a connection does not survive a fork
            self._fs, self._process = connect(*self.address)[0], os.getpid()
            self._own = threading.local()
        if has_one_connection(self._fs):
            self._own.fs = getattr(self._own, "fs", None) or connect(*self.address)[0]
            return self._own.fs
        return self._fs

    @property
    def identity(self) -> tuple[object, str]:
        """A value that is equal for two spellings of one location."""
        return type(self._fs), os.path.realpath(self.root) if self.is_local else self.root

    def describe(self, error: BaseException) -> str:
        """The error as text, with credentials masked."""
        return redacted(f"{type(error).__name__}: {error}", *self.address)

    def _full(self, path: str) -> str:
        return f"{self.root}/{path}"

    # Outages

    def presence(self) -> Presence:
        return Presence(self._full(HEADS) if isinstance(self._fs, LocalFileSystem) else None)

    @contextlib.contextmanager
    def patience(self, seconds: float | None = None) -> Iterator[None]:
        """Makes the reads in its block wait up to `seconds` for a store that fails.

        Followers pass None. They wait without limit, as the job that they follow does.
        """
        before = self._patient_until
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._patient_until = max(before, deadline)
        if seconds is None:
            self._presence = self._presence or self.presence()
        try:
            yield
        finally:
            self._patient_until = before

    @property
    def is_followed(self) -> bool:
        return self._patient_until == math.inf

    def _sit_out(self, cause: str) -> None:
        is_new = time.monotonic() - self.last_outage > presence.MISSING_SECONDS
        if is_new and self.is_followed:
            warn_safely(f"waiting for {self.url}: {cause}")
        time.sleep(jittered(0.5))
        self.last_outage = time.monotonic()

    def await_return(self) -> bool:
        """Waits for a run that has vanished as a whole. Call it when a file is not found.

        Returns True if the run was missing and is back, so that the read is worth repeating.
        """
        began, was_missing = time.monotonic(), False
        while self._held_a_run and not self.list(HEADS):
            absence = self._presence.absence() if self._presence else Absence.UNKNOWN
            waited, was_missing = time.monotonic() - began, True
            most = math.inf if absence is Absence.UNMOUNTED else presence.MISSING_SECONDS
            most = max(min(most, self._patient_until - began), MOMENT_SECONDS)
            if absence is Absence.DELETED or waited > most:
                self._held_a_run = False
                return False
            if waited > MOMENT_SECONDS:
                self._sit_out("it is missing")
            else:
                time.sleep(0.05)
        return was_missing

    def _retried(self, operation: Callable[[], _T]) -> _T:
        while True:
            if time.monotonic() > self.deadline:
                raise StoreUnavailable(f"cannot read {self.url} in the time that there is")
            try:
                return retried(operation, READ_TRIES, final=(*_ABSENT, SMDebugError))
            except SMDebugError:
                raise
            except _ABSENT as error:
                raise FileNotFoundError(self.describe(error)) from None
            except Exception as error:
                cause = self.describe(error)
                # A refusal may pass, as when credentials are renewed.
                may_pass = (
                    isinstance(error, PermissionError) and self._held_a_run and self.is_followed
                )
                if time.monotonic() > self._patient_until or (is_lasting(error) and not may_pass):
                    # Unchained, since the cause's own message may hold a credential.
                    raise StoreUnavailable(f"cannot read {self.url}: {cause}") from None
            self._sit_out(cause)

    def reading(self, operation: Callable[[], _T]) -> _T:
        """Repeats the operation through passing faults, and while the run is out of sight."""
        while True:
            try:
                return self._retried(operation)
            except FileNotFoundError:
                if not self.await_return():
                    raise

    # Reading

    def list(self, folder: str, part: Part | None = None) -> dict[str, Entry]:
        """A folder's files by name, with symbolic links followed. A missing one has none."""
        for _ in range(1 if self.is_object_store else 3):  # a listing fails if a file vanishes
            with contextlib.suppress(FileNotFoundError):
                files = self._listed(folder, part)
                self._held_a_run |= folder == HEADS and bool(files)
                return files
        return {}

    def names(self, folder: str) -> Iterable[str]:
        """The names in a folder, which a disk gives far sooner than their sizes."""
        if not self.is_local:
            return self.list(folder)
        with contextlib.suppress(FileNotFoundError):
            return self._retried(lambda: os.listdir(self._full(folder)))
        return ()

    def _listed(self, folder: str, part: Part | None) -> dict[str, Entry]:
        full = self._full(folder)
        if part == {}:
            return {}
        if self.is_local:
            return self._retried(lambda: listings.on_disk(full, part))
        if self._is_s3:
            return self._retried(lambda: listings.on_s3(self.fs, full, part))
        return {
            name: listings.entry_of(target)
            for info in self._retried(lambda: self.fs.ls(full, detail=True))
            if listings.is_in(part, name := info["name"].rpartition("/")[2])
            and (target := self._followed(info))["type"] == "file"
        }

    def _followed(self, info: Mapping[str, Any]) -> Mapping[str, Any]:
        if info["type"] not in ("file", "directory"):
            with contextlib.suppress(FileNotFoundError, StoreUnavailable):
                return dict(self._retried(lambda: self.fs.info(info["name"])))
        return info

    def exists(self, path: str) -> bool:
        """Makes one try, and raises if the store cannot be asked."""
        try:
            self.fs.info(self._full(path))
        except _ABSENT:
            return False
        return True

    def read(self, path: str) -> bytes:
        return bytes(self.reading(lambda: self.fs.cat_file(self._full(path))))

    def peek(self, path: str) -> bytes | None:
        """Reads a file that may well be missing, without asking whether the run is."""
        with contextlib.suppress(FileNotFoundError):
            return bytes(self._retried(lambda: self.fs.cat_file(self._full(path))))
        return None

    def read_many(self, paths: Sequence[str]) -> dict[str, bytes]:
        """Reads the files, concurrently if the filesystem can. Missing ones are left out."""
        results: dict[str, Any] = {}
        if self.fs.async_impl and len(paths) > 1:
            whole, full = [None] * len(paths), list(map(self._full, paths))
            with contextlib.suppress(Exception):  # each is then read alone, with retries
                contents = self.fs.cat_ranges(full, whole, whole, batch_size=32)
                results = dict(zip(paths, contents, strict=True))
        found = {path: result for path, result in results.items() if isinstance(result, bytes)}
        gone = {path for path, result in results.items() if isinstance(result, FileNotFoundError)}
        if gone and self.await_return():
            gone.clear()
        for path in paths:
            if path not in found and path not in gone:
                with contextlib.suppress(FileNotFoundError):
                    found[path] = self.read(path)
        return found

    def open(
        self, path: str, size: int | None = None, spans: Sequence[tuple[int, int]] = ()
    ) -> pa.NativeFile:
        """Opens a file that fetches only the ranges that are read. Remote reads are retried.

        A remote read within one of `spans` fetches all of that, once.
        """
        full = self._full(path)
        if self.is_local:
            return self.reading(lambda: pa.OSFile(os.fsencode(full)))
        length = self.reading(lambda: self.fs.size(full)) if size is None else size

        def fetch(start: int, end: int) -> bytes:
            return self.reading(lambda: read_range(self.fs, full, length, start, end))

        fetch_span = functools.cache(fetch)

        def read(start: int, end: int) -> bytes:
            for first, last in spans:
                if first <= start and end <= last:
                    return fetch_span(first, last)[start - first : end - first]
            return fetch(start, end)

        return pa.PythonFile(RangeReader(read, length), "r")

    # Writing

    def create(self) -> None:
        """Makes the run's folders. Call it only to begin a run or an attempt, since a deleted run
        must stay deleted."""

        def make() -> None:
            for folder in FOLDERS:
                self.fs.makedirs(self._full(folder), exist_ok=True)
            for folder in ("meta", "", "..") if self.is_local else ():
                with contextlib.suppress(PermissionError):  # the parent need not be readable
                    sync(self._full(folder))

        if not self.is_object_store:
            self.writing(make)

    def publish(self, path: str, content: Content, fsync: bool = False) -> None:
        """Writes a file, so that it appears whole or not at all if the store allows that.

        Except on an object store, a path must never be given two different contents.
        """
        if self.is_object_store:
            # One PUT, since an upload in parts would leave them behind if the process died.
            options = {"chunksize": _LARGEST_PUT} if is_s3(self.url) else {}
            data = as_bytes(content)
            confirm(content)
            self.fs.pipe_file(self._full(path), data, **options)
            return
        staged = self._full(f"{STAGING}/{posixpath.basename(path)}.{secrets.token_hex(4)}.tmp")

        def place() -> None:
            if self.is_local:
                self._placement.on_disk(staged, self._full(path), content, fsync)
            else:
                self._placement.elsewhere(self.fs, staged, self._full(path), content)

        try:
            try:
                place()
            except OSError:
                if not any([self._restore(STAGING), self._restore(posixpath.dirname(path))]):
                    raise
                place()
        except BaseException as error:
            with contextlib.suppress(Exception):
                self.fs.rm_file(staged)
            if isinstance(content, Copy) and isinstance(error, FileNotFoundError):
                raise Overtaken(f"the staged copy of {path} was removed") from None
            raise

    def _restore(self, folder: str) -> bool:
        """Makes a folder that was removed for being empty, or that an older format lacks."""
        with contextlib.suppress(Exception):
            if not self.exists(folder) and self.exists(HEADS):
                self.fs.mkdir(self._full(folder), create_parents=False)
                self.sync(folder)
                return True
        return False

    def sync(self, path: str) -> None:
        """Makes a local file and its name durable. On other stores they are once written."""
        if self.is_local:
            sync(self._full(path))
            sync(os.path.dirname(self._full(path)))

    def writing(self, operation: Callable[[], _T]) -> _T:
        """Retries a write, and raises `StoreUnavailable` if it keeps failing."""
        try:
            return retried(operation, READ_TRIES, final=(FileNotFoundError, SMDebugError))
        except SMDebugError:
            raise
        except Exception as error:
            raise StoreUnavailable(f"cannot write to {self.url}: {self.describe(error)}") from None

    def add(self, path: str, content: Content, fsync: bool = True) -> None:
        """`publish` with retries, for callers that have no spool."""
        self.writing(lambda: self.publish(path, content, fsync))

    def remove_once(self, path: str) -> bool:
        try:
            self.fs.rm_file(self._full(path))
        except FileNotFoundError:
            return False
        return True

    def remove(self, paths: Iterable[str]) -> bool:
        """Removes the files, with retries. Returns whether all of them existed."""
        left = [*paths]
        if self._is_s3 and len(left) > 1:
            batches = (left[at : at + _MOST_DELETED] for at in range(0, len(left), _MOST_DELETED))
            left = [path for batch in batches if not self._remove_together(batch) for path in batch]
        found = [self.writing(functools.partial(self.remove_once, path)) for path in left]
        return all(found)

    def _remove_together(self, paths: Sequence[str]) -> bool:
        """One try, by one request to S3, which not every server has."""
        places = [self.fs.split_path(self._full(path)) for path in paths]
        wanted = {"Objects": [{"Key": key} for _, key, _ in places], "Quiet": True}
        with contextlib.suppress(Exception):
            reply = self.fs.call_s3("delete_objects", Bucket=places[0][0], Delete=wanted)
            return not reply.get("Errors")
        return False
