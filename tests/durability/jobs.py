"""Workers, deaths and snapshots, simulated within one process."""

import dataclasses
import os
from unittest import mock

import pyarrow.parquet as pq

from tests.runs import eventually, every_step
from tevent._store import records
from tevent._store.format import head_path
from tevent._store.heads import head_numbers
from tevent._store.records import Head

ANOTHER_MACHINE = {"table": "elsewhere", "pid": 1, "start_ticks": 1}


def as_rank(rank, world_size):
    return mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(world_size))


def worker(out_dir, rank, world_size, **arguments):
    """A hook within its first step, which has fixed its rank."""
    with as_rank(rank, world_size):
        hook = every_step(out_dir, **{"include_workers": "all", **arguments})
        hook.begin_step()
    return hook


def advance(hook, last_step, offset=0):
    """Saves the scalar `x` in the open step, and in each up to `last_step`, which stays open."""
    hook.save_scalar("x", float(hook.step + offset))
    while hook.step < last_step:
        hook.begin_step()
        hook.save_scalar("x", float(hook.step + offset))
    return hook


def head_file(out_dir, hook):
    """The newest."""
    id = hook.session.attempt.writer.id
    return out_dir / head_path(id, head_numbers(os.listdir(out_dir / "meta/heads"))[id][0])


def edit_head(file, **changes):
    head = records.decode(Head, file.read_bytes(), str(file))
    staged = file.with_suffix(".edit")
    staged.write_bytes(records.encode(dataclasses.replace(head, **changes)))
    staged.replace(file)


def snapshot(out_dir):
    return {
        str(path.relative_to(out_dir)): path.read_bytes()
        for path in sorted(out_dir.rglob("*"))
        if path.is_file()
    }


def kill(out_dir, hook, heartbeat=0.0):
    """Leaves the hook's files as a kill on another machine would, just after a flush."""
    hook.flush()
    eventually(lambda: not hook.session.attempt.writer._publisher.merger._has_predecessors)
    id, before = hook.session.attempt.writer.id, snapshot(out_dir)
    hook.session.end("killed")
    for path in snapshot(out_dir):
        if id in path:
            (out_dir / path).unlink()
    for path, content in before.items():
        if id in path:
            (out_dir / path).write_bytes(content)
    edit_head(head_file(out_dir, hook), process=ANOTHER_MACHINE, heartbeat=heartbeat)


def plain_rows(out_dir, folder="events"):
    """As an engine without tevent sees them."""
    return pq.read_table(out_dir / folder)


def identities(rows):
    return sorted(zip(rows["writer"].to_pylist(), rows["seq"].to_pylist(), strict=True))
