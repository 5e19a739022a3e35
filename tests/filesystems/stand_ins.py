"""Filesystems over a local folder, each with the manners of some real store."""

import asyncio
import builtins
import errno
import io
import os
import time

import pyarrow.fs
from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem, sync
from fsspec.implementations.arrow import ArrowFSWrapper

PROTOCOL = "standin"
_MOMENT = 0.003  # for which another thread can see an operation half done


class _SlowFile(io.FileIO):
    def write(self, data):
        data = bytes(data)
        super().write(data[: len(data) // 2])
        time.sleep(_MOMENT)
        super().write(data[len(data) // 2 :])
        return len(data)


class Folders(AbstractFileSystem):
    """As SFTP: a file needs its folder, and shows while it is written. Listings give no version."""

    protocol, root_marker, cachable = PROTOCOL, "/", False

    def info(self, path, **options):
        path = self._strip_protocol(path)
        kind = "directory" if os.path.isdir(path) else "file"
        return {"name": path, "size": os.path.getsize(path), "type": kind}

    def ls(self, path, detail=True, **options):
        path, found = self._strip_protocol(path), []
        for name in os.listdir(path):
            try:
                found.append(self.info(f"{path}/{name}"))
            except FileNotFoundError:
                continue
        return found if detail else [info["name"] for info in found]

    def _open(self, path, mode="rb", **options):
        return open(path, mode) if mode == "rb" else _SlowFile(path, mode)

    def makedirs(self, path, exist_ok=False):
        os.makedirs(self._strip_protocol(path), exist_ok=exist_ok)

    def mkdir(self, path, create_parents=True, **options):
        (os.makedirs if create_parents else os.mkdir)(self._strip_protocol(path))

    def rmdir(self, path):
        os.rmdir(self._strip_protocol(path))

    def _rm(self, path):
        os.remove(self._strip_protocol(path))

    def mv(self, path1, path2, **options):
        self.rename_file(self._strip_protocol(path1), self._strip_protocol(path2))

    def rename_file(self, source, target):
        os.replace(source, target)


class NoRename(Folders):
    def rename_file(self, source, target):
        raise NotImplementedError


class CopiesThenDeletes(Folders):
    """As fsspec's own `mv`."""

    def rename_file(self, source, target):
        self.pipe_file(target, self.cat_file(source))
        time.sleep(_MOMENT)
        os.remove(source)


class DeletesThenRenames(Folders):
    """As HDFS through Arrow."""

    def rename_file(self, source, target):
        if os.path.exists(target):
            os.remove(target)
            time.sleep(10 * _MOMENT)
        os.rename(source, target)


class RefusesToReplace(Folders):
    """As SFTP's plain rename."""

    def rename_file(self, source, target):
        if os.path.exists(target):
            raise OSError("Failure")
        os.rename(source, target)


class SilentlyKeepsTheTarget(Folders):
    """As WebHDFS."""

    def rename_file(self, source, target):
        if not os.path.exists(target):
            os.rename(source, target)


class IgnoresRanges(Folders):
    """As some HTTP servers."""

    def cat_file(self, path, start=None, end=None, **options):
        return super().cat_file(path)


class DeniesWrites(Folders):
    error = PermissionError

    def _refuse(self, *arguments, **options):
        raise self.error

    makedirs = mkdir = rmdir = _rm = mv = _refuse

    def _open(self, path, mode="rb", **options):
        return super()._open(path) if mode == "rb" else self._refuse()


class CannotWrite(DeniesWrites):
    """As an archive or a web server: making a folder does nothing."""

    error = NotImplementedError
    makedirs, mkdir = AbstractFileSystem.makedirs, AbstractFileSystem.mkdir


class Arrow(ArrowFSWrapper):
    """The class behind hdfs://."""

    protocol, cachable = PROTOCOL, False

    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem(), **options)


def _asynchronous(name):
    async def method(self, *arguments, **options):
        await asyncio.sleep(0)
        return getattr(Folders(), name)(*arguments, **options)

    return method


class AsynchronousFolders(AsyncFileSystem):
    """As sshfs."""

    protocol, root_marker, cachable = PROTOCOL, "/", False

    _info, _ls, _cat_file = map(_asynchronous, ("info", "ls", "cat_file"))
    _makedirs, _mkdir, _rm_file = map(_asynchronous, ("makedirs", "mkdir", "rm_file"))
    _mv_file = _asynchronous("mv")
    mv, rmdir, rename_file, _open = Folders.mv, Folders.rmdir, Folders.rename_file, Folders._open

    async def _pipe_file(self, path, value, mode="overwrite", **options):
        with open(self._strip_protocol(path), "xb" if mode == "create" else "wb", 0) as file:
            file.write(value[: len(value) // 2])
            await asyncio.sleep(_MOMENT)
            file.write(value[len(value) // 2 :])


class TakesNoLoop(AsynchronousFolders):
    """As sshfs: it connects when it is built, and each write needs the loop's executor."""

    cachable = True

    def __init__(self, use_listings_cache=True):
        super().__init__()
        self._connected_on = sync(self.loop, self._connect)

    async def _connect(self):
        return asyncio.get_running_loop()

    async def _pipe_file(self, path, value, **options):
        assert asyncio.get_running_loop() is self._connected_on
        await asyncio.to_thread(Folders().pipe_file, path, value)


def mount(monkeypatch, folder, renames):
    """Makes the folder as Mountpoint for S3, where a file is written once and never again."""

    def is_inside(path):
        return not isinstance(path, int) and os.fsdecode(path).startswith(f"{folder}/")

    def guard(owner, name, is_refused, number):
        call = getattr(owner, name)

        def guarded(path, *arguments, **options):
            if is_inside(path) and is_refused(path, *arguments, **options):
                raise OSError(number, os.strerror(number), os.fsdecode(path))
            return call(path, *arguments, **options)

        monkeypatch.setattr(owner, name, guarded)

    def rewrites(path, mode="r", *_, **__):
        writes = mode & (os.O_WRONLY | os.O_RDWR) if isinstance(mode, int) else {*mode} & {*"wa+"}
        return writes and os.path.exists(path)

    for owner in (builtins, io, os):
        guard(owner, "open", rewrites, errno.EPERM)
    for name in ("link",) if renames else ("link", "rename", "replace"):
        guard(os, name, lambda *_, **__: True, errno.ENOSYS)
