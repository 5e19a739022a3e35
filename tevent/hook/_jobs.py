"""Tells which job a process belongs to, from what its launcher left. It asks no other rank."""

from __future__ import annotations

import multiprocessing
import os
import platform
from dataclasses import dataclass

from tevent._session.ranks import current_rank, torch_distributed
from tevent._store.liveness import start_ticks, start_time

_SCHEDULERS_NAMES = (
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "PMI_KVSNAME", "PMI_JOBID"),
    *("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "MS_SCHED_HOST", "MS_SCHED_PORT"),
    *("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
)


@dataclass(frozen=True)
class Job:
    key: tuple[object, ...]
    """Equal on all ranks. Jobs that run at the same time differ, but a later one may reuse it."""
    began: float
    """A run that had begun before this time is an earlier job's."""
    is_alone: bool = False
    """Whether the key names this process."""


def spawn_index() -> int | None:
    """The first argument of the function that `torch.multiprocessing.spawn` runs here."""
    process = vars(multiprocessing.current_process())
    is_spawned = getattr(process.get("_target"), "__module__", "") == "torch.multiprocessing.spawn"
    return int(process["_args"][1]) if is_spawned else None


def _is_launched_by_lightning() -> bool:
    return "RANK" not in os.environ and {"NODE_RANK", "WORLD_SIZE"} <= os.environ.keys()


def is_first_rank() -> bool:
    """As far as can be told, even before there is a process group."""
    if (rank := current_rank()).world_size > 1:
        return not rank.index
    places = map(os.environ.get, ("LOCAL_RANK", "NODE_RANK") if _is_launched_by_lightning() else ())
    return not spawn_index() and set(places) <= {None, "0"}


def _meeting_point() -> tuple[str, str]:
    """The host and the port at which the ranks meet. The host is blank for this machine."""
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if not host and (distributed := torch_distributed()):
        store = distributed.distributed_c10d._get_default_store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        host, port = getattr(store, "host", getattr(store, "path", "")), getattr(store, "port", "")
    return "" if host.startswith(("localhost", "127.", "::1", "0.0.0.0")) else host, str(port)


def _job_of(pid: int, since: int) -> Job:
    return Job((platform.node(), pid, start_ticks(pid)), start_time(since), pid == os.getpid())


def current_job(has_begun: bool = False) -> Job:
    """`has_begun` says that training has, so that a process which has no rank now is alone."""
    own, parent, rank = os.getpid(), os.getppid(), current_rank()
    host, port = _meeting_point()
    place = host or platform.node(), port
    if run_id := os.environ.get("TORCHELASTIC_RUN_ID"):  # the parent outlasts restarts
        return Job((run_id, *place), start_time(parent))
    if rank.world_size > 1 and any(names := tuple(map(os.environ.get, _SCHEDULERS_NAMES))):
        # A batch script may start several jobs without srun, which only their ports tell apart.
        return Job(names if any(names[1:]) else (*names, *place), start_time(own))
    if starter := multiprocessing.parent_process():
        index = spawn_index()
        is_rank = rank.world_size > 1 or index == 0 or (index is not None and not has_begun)
        if is_rank and not (host and rank.world_size > 1):
            return _job_of(starter.pid or parent, own)
    elif _is_launched_by_lightning():  # a node's first rank starts the others
        first = own if os.environ.get("LOCAL_RANK", "0") == "0" else parent
        return Job(place, start_time(first)) if host else _job_of(first, first)
    if rank.world_size > 1:
        return Job(place, start_time(own)) if host or port else _job_of(parent, own)
    return _job_of(own, own)
