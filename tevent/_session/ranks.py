"""This process's place in a distributed job."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from tevent.exceptions import SMDebugValueError

# Innermost launcher first, since torchrun or Horovod may itself run under Slurm or MPI.
_VARIABLES = (
    (("RANK",), ("WORLD_SIZE",)),
    (("RANK_ID",), ("RANK_SIZE", "MS_WORKER_NUM")),
    (("HOROVOD_RANK",), ("HOROVOD_SIZE",)),
    (("DMLC_WORKER_ID", "DMLC_RANK", "DMLC_TASK_ID"), ("DMLC_NUM_WORKER",)),
    (("OMPI_COMM_WORLD_RANK",), ("OMPI_COMM_WORLD_SIZE",)),
    (("PMI_RANK",), ("PMI_SIZE",)),
    (("MV2_COMM_WORLD_RANK",), ("MV2_COMM_WORLD_SIZE",)),
    (("SLURM_PROCID",), ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")),
)


@dataclass(frozen=True)
class Rank:
    index: int = 0
    world_size: int = 1

    @property
    def worker(self) -> str:
        return f"worker_{self.index}"


def _first_number(variables: tuple[str, ...]) -> int | None:
    for variable in variables:
        if text := os.environ.get(variable, "").strip():
            if not text.removeprefix("-").isdecimal():
                raise SMDebugValueError(f"{variable}={text!r} must be a whole number")
            return int(text) if int(text) >= 0 else None  # launchers use -1 for "not distributed"
    return None


def current_rank() -> Rank:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    for rank_variables, size_variables in _VARIABLES:
        if (index := _first_number(rank_variables)) is not None:
            return Rank(index, max(_first_number(size_variables) or 0, index + 1))
    return Rank()
