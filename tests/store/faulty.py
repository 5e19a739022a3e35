"""A local disk, at `faulty://`, whose writes a test can fail or hold up."""

import errno

import fsspec
from fsspec.implementations.local import LocalFileSystem


class FaultyFileSystem(LocalFileSystem):
    protocol = "faulty"
    cachable = False

    def __init__(self, before_write=None, **options):
        super().__init__(**options)
        self.before_write = before_write

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(path.removeprefix("faulty://"))

    def mv(self, source, target, **options):
        self.before_write(target)
        super().mv(source, target, **options)


fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)


class FullDisk:
    """A `before_write` that refuses the files of the folders in `full`."""

    def __init__(self):
        self.full = ()

    def __call__(self, path):
        if path.split("/")[-2] in self.full:
            raise OSError(errno.ENOSPC, "No space left on device")


def faulty(out_dir, before_write):
    """Arguments for a hook that calls `before_write(path)` just before each file would appear."""
    return {"out_dir": f"faulty://{out_dir}", "storage_options": {"before_write": before_write}}
