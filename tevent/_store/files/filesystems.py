"""Opens the fsspec filesystem of a URL, set up for a writer that may outlive the main thread."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import ctypes
import functools
import inspect
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import fsspec
from fsspec.asyn import AsyncFileSystem
from fsspec.config import apply_config
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import tokenize

from tevent._extras import require
from tevent.exceptions import SMDebugValueError

_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_OBJECT_STORES = ("s3fs", "gcsfs", "adlfs", "fsspec.implementations.memory")
_MOST_SHARED = 8

_is_sharing = contextvars.ContextVar("is_sharing", default=False)
_shared: dict[tuple[int, type, str], Any] = {}


class LastingExecutor(ThreadPoolExecutor):
    """An executor that still works while the interpreter exits, by running calls on the spot.

    asyncio looks up host names through its executor, so an upload at exit would otherwise fail.
    """

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:
            future: Future[Any] = Future()
            try:
                future.set_result(function(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)
            return future


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """This process's loop for tevent's own requests. fsspec's shared loop is left as it is."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(LastingExecutor())
    threading.Thread(target=loop.run_forever, name="tevent-io", daemon=True).start()
    return loop


def _accepts_loop(url: str) -> bool:
    kind = fsspec.get_filesystem_class(re.split("::|://", url)[0])
    return bool(kind.async_impl) and "loop" in inspect.signature(kind.__init__).parameters


@functools.cache
def _bound_to_own_loop(kind: type) -> type:
    """A subclass whose objects use tevent's loop from the start, whichever they were given."""
    loop = property(lambda _: _event_loop(os.getpid()), lambda *_: None)
    return type(kind.__name__, (kind,), {"_loop": loop})


def _off_shared_loop(fs: Any) -> Any:
    """The filesystem or, if it runs on fsspec's shared loop, a twin that runs on tevent's.

    The twin is built anew, since connections belong to the loop on which they were opened.
    """
    if not isinstance(fs, AsyncFileSystem) or fs.loop is not fsspec.asyn.loop[0]:
        return fs
    kind: type = type(fs)
    twin = _bound_to_own_loop(kind)(*fs.storage_args, **fs.storage_options)
    if wrapped := vars(twin).get("fs"):
        twin.fs = _off_shared_loop(wrapped)
    return twin


def _close_session(close: Callable[..., None], owner: int, loop: Any, client: object) -> None:
    """Closes an S3 session on its own event loop, and only in the process that opened it.

    A forked child would wait a second for its parent's event loop. The child also keeps the session
    alive for good, since freeing it would close sockets that its parent uses.
    """
    if os.getpid() != owner:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((loop, client)))
        return
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        close(loop, client)
    else:  # s3fs would use the loop of whichever thread has collected the filesystem
        loop.call_soon_threadsafe(close, loop, client)


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def is_object_store(fs: Any) -> bool:
    return any(kind.__module__.startswith(_OBJECT_STORES) for kind in type(fs).__mro__)


def has_one_connection(fs: Any) -> bool:
    """Whether threads cannot share the filesystem object, so that each needs its own."""
    return type(fs).__module__ in ("fsspec.implementations.ftp", "fsspec.implementations.sftp")


def local_path(path: str) -> str:
    """The absolute path. Raises for a URL that pathlib has made into a path by dropping a slash."""
    absolute, parts = os.path.abspath(os.path.expanduser(path)), path.split("/")
    for at, part in enumerate(parts[:-1]):
        is_scheme = part.endswith(":") and part[:-1].split("::")[-1] in fsspec.available_protocols()
        # `./s3:/bucket` and `/data/s3:/bucket` still reach a folder that exists.
        if is_scheme and not (at and os.path.isdir("/".join(parts[: at + 1]))):
            raise SMDebugValueError(
                f"a local folder named {part!r} is probably meant as {part}//..., from which "
                "pathlib drops a slash; give the URL as a str"
            )
    return absolute


def without_caches(url: str, storage_options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The URL and options without fsspec's caching layers, which would never see a new head."""
    *layers, last = url.split("::")
    kept = [layer for layer in layers if layer.removesuffix("://") not in _CACHES]
    options = dict(storage_options)
    if kept != layers and ("://" in last or "/" in last):
        url = "::".join([*kept, last])
        if not kept:  # in a chain, each protocol's options lie under its name
            options = dict(options.get(fsspec.core.split_protocol(last)[0] or "file", {}))
    return url, options


@contextlib.contextmanager
def sharing_clients() -> Iterator[None]:
    """Makes `connect` reuse an S3 client of the same options, for a reader of many runs. A new
    client costs more than opening a run does."""
    token = _is_sharing.set(True)
    try:
        yield
    finally:
        _is_sharing.reset(token)


def connect(url: str, storage_options: Mapping[str, Any]) -> tuple[Any, str]:
    """Returns the filesystem of the URL, and the URL's path on it."""
    if not (_is_sharing.get() and is_s3(url)):
        return _connect(url, storage_options)
    require("s3fs", extra="s3")
    variables = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    kind = fsspec.get_filesystem_class(url.partition("://")[0])
    key = os.getpid(), kind, tokenize(apply_config(kind, dict(storage_options)), variables)
    if (fs := _shared.get(key)) is None:
        if len(_shared) >= _MOST_SHARED:
            _shared.clear()
        fs = _shared[key] = _connect(url, storage_options)[0]
    return fs, fs._strip_protocol(url)


def _connect(url: str, storage_options: Mapping[str, Any]) -> tuple[Any, str]:
    if "://" not in url:
        return LocalFileSystem(), url
    options = {**storage_options, "use_listings_cache": False}
    if is_s3(url):
        require("s3fs", extra="s3")
        # tevent retries by itself. botocore's retries would multiply the time that an outage takes
        # to notice, and draw their jitter from the training program's random generator.
        config = {"retries": {"total_max_attempts": 1}, **(options.get("config_kwargs") or {})}
        options.setdefault("max_concurrency", 1)  # else each read first asks for the size
        options.update(config_kwargs=config, skip_instance_cache=True)
    if _accepts_loop(url):
        options.setdefault("loop", _event_loop(os.getpid()))
    fs, root = fsspec.core.url_to_fs(url, **options)
    if isinstance(fs, CachingFileSystem):
        raise SMDebugValueError(
            "a run changes, so it cannot lie in a cache; give the store's own URL"
        )
    if is_s3(url):
        fs.retries = 1
        if close := getattr(fs, "close_session", None):
            fs.close_session = functools.partial(_close_session, close, os.getpid())
    return _off_shared_loop(fs), root
