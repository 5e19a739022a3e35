import functools
import secrets
import signal
import subprocess
import sys
from dataclasses import dataclass, field

import botocore.session
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tevent
from tests.conftest import ROOT
from tests.filesystems import stand_ins
from tests.runs import every_step
from tests.s3.conftest import proxy, quick_retries, server, url  # noqa: F401

STAND_INS = {
    "arrow": stand_ins.Arrow,
    "folders": stand_ins.Folders,
    "no rename": stand_ins.NoRename,
    "copy then delete": stand_ins.CopiesThenDeletes,
    "delete then rename": stand_ins.DeletesThenRenames,
    "rename refuses to replace": stand_ins.RefusesToReplace,
    "rename silently keeps the target": stand_ins.SilentlyKeepsTheTarget,
    "asynchronous folders": stand_ins.AsynchronousFolders,
    "ignored ranges": stand_ins.IgnoresRanges,
}
MOUNTS = {"mount without rewrite": True, "mount without rename or rewrite": False}
CACHES = ("simplecache", "filecache", "blockcache")
QUICK_STORES = ("disk", "memory", "no rename")
STORES = ["disk", "memory", "s3", *STAND_INS, *MOUNTS]
STORES += [*(f"{cache}::disk" for cache in CACHES), "simplecache::s3"]

# Or each S3 session would parse the description of the API anew, for a third of a second.
_shared_loader = functools.cache(botocore.session.create_loader)

KILLED_JOB = """
import os, signal, sys
from tests.runs import every_step, record_steps

hook = every_step(sys.argv[1], flush_seconds=3600)
for steps in (2, 3):
    record_steps(hook, steps, size=2000).flush()
hook.begin_step()
hook.flush()
os.kill(os.getpid(), signal.SIGKILL)
"""


@dataclass
class Run:
    """tevent is given `url`. The test goes behind its back, by `fs` and `root`."""

    url: str
    fs: fsspec.AbstractFileSystem
    root: str
    options: dict = field(default_factory=dict)

    def hook(self, **arguments):
        return every_step(self.url, storage_options=self.options, **arguments)

    def trial(self):
        return tevent.create_trial(self.url, storage_options=self.options)

    def verify(self):
        return tevent.verify(self.url, storage_options=self.options)

    def repair(self, **arguments):
        return tevent.repair(self.url, storage_options=self.options, **arguments)

    def files(self, folder=""):
        return self.fs.find(f"{self.root}/{folder}")

    def put(self, path, content):
        """In place of any file that is there."""
        if self.fs.exists(path):
            self.fs.rm_file(path)
        if isinstance(self.fs, fsspec.get_filesystem_class("file")):
            self.fs.makedirs(self.fs._parent(path), exist_ok=True)
        self.fs.pipe_file(path, content)

    def copy_from(self, folder):
        for file in folder.rglob("*"):
            if file.is_file():
                self.put(f"{self.root}/{file.relative_to(folder)}", file.read_bytes())

    def plain_rows(self, folder="events"):
        """The step and mean of each row, as any Parquet reader finds them."""
        tables = [pq.read_table(pa.BufferReader(self.fs.cat_file(f))) for f in self.files(folder)]
        return sorted((row["step"], row["mean"]) for table in tables for row in table.to_pylist())


@pytest.fixture
def through_stand_in(out_dir):
    def run(filesystem):
        fsspec.register_implementation(stand_ins.PROTOCOL, filesystem, clobber=True)
        return Run(f"{stand_ins.PROTOCOL}://{out_dir}", fsspec.filesystem("file"), str(out_dir))

    return run


@pytest.fixture(
    params=[pytest.param(s, marks=() if s in QUICK_STORES else pytest.mark.slow) for s in STORES]
)
def run(request, out_dir, through_stand_in, monkeypatch):
    cache, _, kind = request.param.rpartition("::")
    if kind in STAND_INS:
        return through_stand_in(STAND_INS[kind])
    if kind in MOUNTS:
        stand_ins.mount(monkeypatch, out_dir, renames=MOUNTS[kind])
    location = f"file://{out_dir}" if cache else str(out_dir)
    if kind == "memory":
        location = f"memory://{secrets.token_hex(4)}/run"
    if kind == "s3":
        monkeypatch.setattr(botocore.session, "create_loader", _shared_loader)
        location = request.getfixturevalue("url")
        run = Run(location, request.getfixturevalue("server").fs, location.removeprefix("s3://"))
    else:
        run = Run(location, *fsspec.core.url_to_fs(location))
    if cache:
        run.url = f"{cache}::{location}"
        run.options = {cache: {"cache_storage": str(out_dir.with_name("cache"))}}
    return run


@pytest.fixture(scope="session")
def killed(tmp_path_factory):
    """The folder of a job that was killed after steps 0 to 4, whose rows are all in live/."""
    folder = tmp_path_factory.mktemp("killed") / "run"
    job = subprocess.run([sys.executable, "-c", KILLED_JOB, folder], cwd=ROOT, timeout=120)
    assert job.returncode == -signal.SIGKILL
    return folder
