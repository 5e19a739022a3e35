"""Lists a folder, or the part of it that belongs to some writers, as cheaply as a store allows."""

from __future__ import annotations

import asyncio
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple, cast

from fsspec.asyn import sync

Part = Mapping[str, str]
"""Chooses files by name. For each of some writers' ids, it has the least name that is wanted."""

_ID_LENGTH = 16
_AT_ONCE, _PAGE = 32, 1000
_NAMES_PER_REQUEST = 32  # about as many take as long to parse as a request takes to make
# A file replaced twice within the clock's resolution would look unchanged.
_COARSEST_MTIME_SECONDS = 2.0


class Entry(NamedTuple):
    """A file in a listing."""

    size: int
    version: object
    """A value that changes when the file does. None if the listing cannot tell."""


def is_in(part: Part | None, name: str) -> bool:
    return part is None or ((least := part.get(name[:_ID_LENGTH])) is not None and name >= least)


def _dated(size: int, modified: object) -> Entry:
    is_old = isinstance(modified, float) and time.time() - modified > _COARSEST_MTIME_SECONDS
    return Entry(size, (modified, size) if is_old else None)


def entry_of(info: Mapping[str, Any]) -> Entry:
    """For an item of an fsspec listing."""
    if tag := info.get("ETag") or info.get("etag"):
        return Entry(info["size"], tag)
    return _dated(info["size"], info.get("mtime"))


def on_disk(folder: str, part: Part | None) -> dict[str, Entry]:
    """It asks for the sizes of the chosen files only."""
    files = {}
    with os.scandir(folder) as found:
        for each in found:
            if is_in(part, each.name):
                try:
                    if each.is_file():
                        status = each.stat()
                        files[each.name] = _dated(status.st_size, status.st_mtime)
                except OSError as error:  # it has vanished, or is a link that leads nowhere
                    if not (isinstance(error, FileNotFoundError) or each.is_symlink()):
                        raise
    return files


def _parse_time(text: Any) -> datetime:
    """botocore's own parser takes about half the time of a listing."""
    try:
        return datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return cast(datetime, sys.modules["botocore.utils"].parse_timestamp(text))


def on_s3(fs: Any, folder: str, part: Part | None) -> dict[str, Entry]:
    """`ls` cannot begin at a name, and makes a second request if a folder is empty.

    For several writers it begins to list the whole folder. If that turns out to be long, it asks
    for each remaining writer's files alone.
    """
    bucket, key, _ = fs.split_path(folder)
    stem = f"{key.rstrip('/')}/".lstrip("/")
    files: dict[str, Entry] = {}

    async def read(prefix: str, least: str = "", most: float = math.inf) -> str | None:
        """Returns the last name, if it stopped after `most` and before the end."""
        query = {"Bucket": bucket, "Prefix": stem + prefix, "Delimiter": "/", **fs.req_kw}
        # StartAfter leaves out the name itself, but `least` is only the beginning of one.
        place = {"StartAfter": stem + least} if least else {}
        name = ""
        while most > 0:
            page = await fs._call_s3("list_objects_v2", MaxKeys=min(most, _PAGE), **query, **place)
            for item in page.get("Contents", ()):
                if (name := item["Key"][len(stem) :]) and is_in(part, name):
                    files[name] = Entry(item["Size"], item.get("ETag"))
            if not page.get("IsTruncated"):
                return None
            place, most = {"ContinuationToken": page["NextContinuationToken"]}, most - _PAGE
        return name

    async def read_each(left: Iterator[tuple[str, str]]) -> None:
        for id, least in left:
            await read(id, least)

    async def read_all() -> None:
        await fs.set_session()
        if "session" not in fs.storage_options:  # that one is the user's
            parsers = fs.session.get_component("response_parser_factory")
            parsers.set_parser_defaults(timestamp_parser=_parse_time)
        if part is None:
            await read("")
        elif (last := await read("", most=_NAMES_PER_REQUEST * (len(part) - 1))) is not None:
            left = (item for item in part.items() if item[0] >= last[:_ID_LENGTH])
            readers = (read_each(left) for _ in range(min(len(part), _AT_ONCE)))
            for outcome in await asyncio.gather(*readers, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome

    sync(fs.loop, read_all)
    return files
