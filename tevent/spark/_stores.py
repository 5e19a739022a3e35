"""Names the runs, and carries the driver's way of reaching each to the executors."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import fsspec
from fsspec.config import apply_config
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import known_implementations
from pyspark import cloudpickle

from tevent._extras import require
from tevent._store.files.filesystems import is_s3, sharing_clients, without_caches
from tevent._store.files.folder import Location, RunFolder
from tevent._store.files.redaction import redacted
from tevent.exceptions import SMDebugRuntimeError, SMDebugTypeError, SMDebugValueError

Runs = Location | Iterable[Location] | Mapping[str, Location]
StorageOptions = Mapping[str, Any] | None

_LOCK = type(threading.RLock())
_S3_IDENTITY = ("key", "username", "aws_access_key_id", "profile", "anon", "session")


@dataclass(frozen=True, repr=False)  # it holds credentials
class Store:
    """A run's place. Making one sends no request."""

    url: str
    options: dict[str, Any]
    classes: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    """By protocol, the pickles to try for the driver's filesystem class."""
    files: dict[str, bytes] | None = None
    """The whole run, if it lies in the driver's memory."""

    def masked(self, text: str) -> str:
        return redacted(text, self.url, self.options)

    def open(self) -> RunFolder:
        """Opens the run in any process, on the filesystem that the driver has for it."""
        try:
            for protocol, pickles in self.classes.items():
                fsspec.register_implementation(protocol, _loaded(pickles), clobber=True)
            with sharing_clients():
                folder = RunFolder(self.url, self.options)
        except SMDebugValueError:
            raise
        except Exception as error:
            cause = f"cannot open {self.url}: {type(error).__name__}: {error}"
            raise SMDebugRuntimeError(self.masked(cause)) from None
        if self.files is not None:
            with contextlib.suppress(FileNotFoundError):  # an earlier task's copy
                folder.fs.rm(folder.root, recursive=True)
            folder.fs.pipe(self.files)
        return folder

    def for_executors(self) -> Store:
        """A copy that depends on nothing in this process. Like a pickled fsspec filesystem, it has
        the class and its arguments; also those that came from the driver's settings."""
        if "://" not in self.url:
            return self
        protocols = [layer.partition("://")[0] for layer in self.url.split("::")]
        kinds = {p: _class_of(p) for p in protocols if "/" not in p}
        if "::" in self.url:  # each protocol's options lie under its name
            own = {p: _settings(p, kind, self.options.get(p, {})) for p, kind in kinds.items()}
            options = {**self.options, **own}
        else:
            options = _settings(protocols[0], kinds[protocols[0]], self.options)
        try:
            cloudpickle.dumps(options)
            classes = {protocol: _pickles(protocol, kind) for protocol, kind in kinds.items()}
        except Exception as error:
            cause = f"the filesystem of {self.url} cannot be sent to the executors: {error}"
            raise SMDebugValueError(self.masked(cause)) from None
        files = None
        if self.is_in_memory:
            folder = self.open()
            held = dict(folder.fs.store).items()  # at one moment, since a writer may be merging
            files = {p: file.getvalue() for p, file in held if p.startswith(f"{folder.root}/")}
        return replace(self, options=options, classes=classes, files=files)

    @property
    def is_in_memory(self) -> bool:
        protocol, is_url, _ = self.url.partition("://")
        is_plain = bool(is_url) and "::" not in self.url
        return is_plain and issubclass(fsspec.get_filesystem_class(protocol), MemoryFileSystem)


def named_runs(runs: Any, storage_options: StorageOptions) -> dict[str, Store]:
    """The stores of `Runs`, by the name that the `run` column gives each."""
    _pickles.cache_clear()  # a class may have changed since the last call
    if isinstance(runs, Mapping):
        for name in runs:
            if not isinstance(name, str):
                raise SMDebugTypeError(f"a run's name must be a string, not {name!r}")
        named = {name: _store(location, storage_options) for name, location in runs.items()}
    else:
        one = isinstance(runs, str | bytes) or not isinstance(runs, Iterable)
        stores = [_store(location, storage_options) for location in ([runs] if one else runs)]
        urls = [redacted(s.url, s.url, {}).rstrip("/") if "://" in s.url else s.url for s in stores]
        named = dict(zip(_names(urls), stores, strict=True))
    if not named:
        raise SMDebugValueError("runs is empty; give the path or URL of at least one run")
    return named


def _store(location: Any, storage_options: StorageOptions) -> Store:
    is_url = isinstance(location, str) and "://" in location and not location.startswith("file://")
    if is_url and isinstance(storage_options, Mapping | None):
        store = Store(*without_caches(location, storage_options or {}))
        if "://" in store.url:
            _class_of(store.url.partition("://")[0].split("::")[-1])
            return store
    folder = RunFolder(location, storage_options)  # it refuses what is no location
    return Store(folder.root, {}) if folder.is_local else Store(*folder.address)


def _class_of(protocol: str) -> type:
    if is_s3(f"{protocol}://"):
        require("s3fs", extra="s3")
    try:
        kind: type = fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise SMDebugValueError(f"fsspec knows no protocol {protocol!r}") from None
    return kind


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


def s3_endpoint(options: Mapping[str, Any]) -> str | None:
    """The server that these options or the AWS variables name, if any."""
    given = options.get("endpoint_url") or (options.get("client_kwargs") or {}).get("endpoint_url")
    return given or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def _settings(protocol: str, kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with what fsspec's configuration and the AWS variables add to them here."""
    options = dict(apply_config(kind, dict(given)))
    if is_s3(f"{protocol}://"):
        client, variable = dict(options.get("client_kwargs") or {}), os.environ.get
        if "endpoint_url" not in client and (endpoint := s3_endpoint(options)):
            options["endpoint_url"] = endpoint
        region = variable("AWS_DEFAULT_REGION")
        if region and "region_name" not in (options.get("config_kwargs") or {}):
            options["client_kwargs"] = {"region_name": region, **client}
        is_named = any(options.get(name) or client.get(name) for name in _S3_IDENTITY)
        if not is_named and (key := variable("AWS_ACCESS_KEY_ID")):
            secret, token = variable("AWS_SECRET_ACCESS_KEY"), variable("AWS_SESSION_TOKEN")
            options.update(key=key, secret=secret, token=token or None)
    return options


@functools.cache
def _pickles(protocol: str, kind: type) -> tuple[bytes, ...]:
    """The class by its name and then, unless fsspec knows its package, by value."""
    module = sys.modules.get(kind.__module__)
    pickles = [_pickled(kind)]
    package = known_implementations.get(protocol, {}).get("class", "fsspec").partition(".")[0]
    is_known = kind.__module__.partition(".")[0] in (package, "fsspec", "__main__")
    if (
        module
        and not is_known
        and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ):
        cloudpickle.register_pickle_by_value(module)
        try:
            with contextlib.suppress(Exception):  # the executors may well have the module
                pickles.append(_pickled(kind))
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    return tuple(pickles)


def _pickled(kind: type) -> bytes:
    """fsspec gives each class a lock and a cache of its objects. Neither can travel."""
    caches = {id(vars(base)["_cache"]) for base in kind.__mro__ if "_cache" in vars(base)}

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        def persistent_id(self, thing: object) -> str | None:
            return "lock" if isinstance(thing, _LOCK) else "cache" if id(thing) in caches else None

    Pickler(content := io.BytesIO()).dump(kind)
    return content.getvalue()


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, what: str) -> object:
        return threading.RLock() if what == "lock" else {}


@functools.lru_cache(1)
def _loaded(pickles: tuple[bytes, ...]) -> Any:
    for content in pickles[:-1]:
        with contextlib.suppress(ImportError, AttributeError):
            return _Unpickler(io.BytesIO(content)).load()
    return _Unpickler(io.BytesIO(pickles[-1])).load()
