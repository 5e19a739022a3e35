"""Opens the fsspec filesystem of a URL, set up for a writer that may outlive the main thread."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tevent._extras import require


class _LastingExecutor(ThreadPoolExecutor):
    """Runs a call on the spot once the exiting interpreter refuses new work. asyncio looks up host
    names through its executor, so an upload at exit would otherwise fail."""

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


def _close_unless_forked(close: Callable[..., None], owner: int, *session: object) -> None:
    """A forked child would wait a second for its parent's event loop. It never frees the session,
    not even at exit, since the sockets are the parent's too."""
    if os.getpid() == owner:
        close(*session)
    else:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def connect(url: str, storage_options: Mapping[str, Any]) -> tuple[Any, str]:
    """The filesystem, and the URL's path on it."""
    if "://" not in url:
        return LocalFileSystem(), url
    options = {**storage_options, "use_listings_cache": False}
    if is_s3(url):
        require("s3fs", extra="s3")
        # tevent retries by itself. botocore's retries would multiply the time that an outage takes
        # to notice, and draw their jitter from the training program's random generator.
        config = {"retries": {"total_max_attempts": 1}, **(options.get("config_kwargs") or {})}
        options.setdefault("max_concurrency", 1)  # or each read begins by asking for the size
        options.update(config_kwargs=config, skip_instance_cache=True)
    fs, root = fsspec.core.url_to_fs(url, **options)
    if is_s3(url):
        fs.retries = 1
        if close := getattr(fs, "close_session", None):
            fs.close_session = functools.partial(_close_unless_forked, close, os.getpid())
    if fs.async_impl and not isinstance(
        getattr(fs.loop, "_default_executor", None), _LastingExecutor
    ):
        fs.loop.set_default_executor(_LastingExecutor())
    return fs, root
