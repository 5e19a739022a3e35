"""This process's place in a distributed job. Finding it imports and initialises nothing."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any

# Innermost launcher first, since torchrun or Horovod may itself run under Slurm or MPI.
_VARIABLES = (
    (("RANK",), ("WORLD_SIZE",)),
    (("RANK_ID",), ("RANK_SIZE", "MS_WORKER_NUM")),
    (("HOROVOD_RANK",), ("HOROVOD_SIZE",)),
    (("DMLC_WORKER_ID", "DMLC_RANK", "DMLC_TASK_ID"), ("DMLC_NUM_WORKER",)),
)
# These start unrelated tasks as often as the ranks of one job.
_SCHEDULERS = (
    (("OMPI_COMM_WORLD_RANK",), ("OMPI_COMM_WORLD_SIZE",)),
    (("PMI_RANK",), ("PMI_SIZE",)),
    (("MV2_COMM_WORLD_RANK",), ("MV2_COMM_WORLD_SIZE",)),
    (("SLURM_PROCID",), ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")),
)


@dataclass(frozen=True)
class Rank:
    index: int = 0
    world_size: int = 1
    is_joined: bool = False
    """Whether a library joins it to its peers, so that they exist, and may wait for it."""
    is_task: bool = False
    """Whether only a scheduler has named it, so that its peers may have nothing to do with it."""

    @property
    def worker(self) -> str:
        return f"worker_{self.index}"


def torch_distributed() -> Any:
    """The module, if it has a process group."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def jax_distributed() -> Any:
    """What `jax.distributed.initialize` has set, if it has run. Unlike `jax.process_index`, this
    starts no backend, after which the script could no longer make that call."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return state if getattr(state, "client", None) else None


def running_jax() -> Any:
    """The module, if its backend has started."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return sys.modules["jax"] if bridge and bridge.backends_are_initialized() else None


def _uses_another_library() -> bool:
    """Whether the script uses one whose ranks are known by their launcher's variables."""
    mindspore = getattr(sys.modules.get("mindspore.communication"), "GlobalComm", None)
    return bool(
        sys.modules.keys() & {"horovod", "mpi4py.MPI"}
        or getattr(mindspore, "INITED", False)
        or ("mxnet" in sys.modules and "DMLC_PS_ROOT_URI" in os.environ)
    )


def _first_number(variables: tuple[str, ...]) -> int | None:
    texts = (os.environ.get(variable, "").strip() for variable in variables)
    return next((int(text) for text in texts if text.isdecimal()), None)


def _launched_rank() -> Rank:
    """A rank counts only with a size that has room for it."""
    for variables in (*_VARIABLES, *_SCHEDULERS):
        index, size = map(_first_number, variables)
        if index is None or size is None or index >= size:
            continue
        # sbatch gives its script the first task's variables, though only srun starts tasks.
        is_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ
        if not (variables is _SCHEDULERS[-1] and is_batch_script and index == 0):
            is_joined = _uses_another_library()
            return Rank(index, size, is_joined, variables in _SCHEDULERS and not is_joined)
    return Rank()


def current_rank() -> Rank:
    if distributed := torch_distributed():
        return Rank(distributed.get_rank(), distributed.get_world_size(), is_joined=True)
    if state := jax_distributed():
        return Rank(state.process_id, state.num_processes, is_joined=True)
    if (jax := running_jax()) and jax.process_count() > 1:  # the hosts of a TPU join by themselves
        return Rank(jax.process_index(), jax.process_count(), is_joined=True)
    return _launched_rank()
