"""The all-reduce behind `sync_stop`: whether any rank wants to stop."""

from __future__ import annotations

import sys

from tevent.exceptions import SMDebugRuntimeError


class StopVote:
    """Every rank must build one at the same point, since that is a collective too."""

    def __init__(self) -> None:
        distributed = sys.modules.get("torch.distributed")
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            raise SMDebugRuntimeError(
                "sync_stop=True with several ranks needs torch.distributed.init_process_group() "
                "before the first step"
            )
        self._distributed = distributed
        # Its own group, on the CPU: it waits for no GPU, and cannot be taken for one of DDP's.
        self._group = distributed.new_group(backend="gloo")
        self._rank = sys.modules["torch"].zeros(1, dtype=sys.modules["torch"].int32, device="cpu")

    def asking_rank(self, asks: bool) -> int | None:
        """The highest rank that asks, if any does. None too once the process group is gone."""
        distributed = self._distributed
        if not distributed.is_initialized():
            return None
        self._rank.numpy()[0] = distributed.get_rank() if asks else -1
        distributed.all_reduce(self._rank, distributed.ReduceOp.MAX, self._group)
        rank = int(self._rank.numpy()[0])
        return None if rank < 0 else rank
