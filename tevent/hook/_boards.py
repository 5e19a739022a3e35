"""Where a job's ranks leave notes for each other. Unlike a collective, that waits for nobody."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Protocol

from tevent._session.attempt import Attempt
from tevent._session.ranks import jax_distributed, running_jax, torch_distributed

MEETINGS = "meta/meetings"


class Board(Protocol):
    """Keep none between steps: it would keep a destroyed process group's store open."""

    def get(self, key: str) -> str | None: ...

    def put(self, key: str, value: str) -> str:
        """The first value of a key stays. Returns that one."""

    def has_all(self, prefix: str, ranks: range | set[int]) -> bool:
        """Whether there is a key `<prefix>-<rank>` for each of the ranks."""

    def drain(self) -> None:
        """Waits for the collectives that this process has queued on its devices."""


class TorchBoard:
    """The key-value store through which the process group was made."""

    def __init__(self, distributed: Any) -> None:
        store = distributed.distributed_c10d._get_default_store()
        self._groups = distributed.distributed_c10d._world.pg_map
        self.store = distributed.PrefixStore("tevent", store)

    def get(self, key: str) -> str | None:
        return self.store.get(key).decode() if self.store.check([key]) else None

    def put(self, key: str, value: str) -> str:
        return str(self.store.compare_set(key, "", value).decode())

    def has_all(self, prefix: str, ranks: range | set[int]) -> bool:
        return bool(self.store.check([f"{prefix}-{rank}" for rank in ranks]))

    def drain(self) -> None:
        for devices in sys.modules["torch"].cuda, sys.modules["torch"].xpu:
            if devices.is_initialized():
                devices.synchronize()

    def count_collectives(self) -> int:
        return sum(group._get_sequence_number_for_group() for group in self._groups)


class JaxBoard:
    """The key-value store of JAX's coordinator. Its calls raise for a missing or taken key."""

    def __init__(self, client: Any) -> None:
        self._client = client

    @staticmethod
    def _path(key: str) -> str:
        return f"tevent/{key.replace('-', '/')}"

    def get(self, key: str) -> str | None:
        try:
            return str(self._client.key_value_try_get(self._path(key)))
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return None

    def put(self, key: str, value: str) -> str:
        with contextlib.suppress(RuntimeError):
            self._client.key_value_set(self._path(key), value)
        return str(self._client.key_value_try_get(self._path(key)))

    def has_all(self, prefix: str, ranks: range | set[int]) -> bool:
        found = self._client.key_value_dir_get(self._path(prefix))
        return {int(key.rpartition("/")[2]) for key, _ in found}.issuperset(ranks)

    def drain(self) -> None:
        if jax := running_jax():
            jax.block_until_ready(jax.live_arrays())


class FolderBoard:
    """Files in the run, for ranks that have nothing else in common. It may be slow to ask."""

    def __init__(self, attempt: Attempt) -> None:
        self._folder, self._start = attempt.folder, f"{attempt.continuation.attempt}-"

    def get(self, key: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return self._folder.read(f"{MEETINGS}/{self._start}{key}").decode() or None
        return None

    def put(self, key: str, value: str) -> str:
        """Of two that write at the same moment, each may take its own value for the first."""
        if self.get(key) is None:
            self._folder.add(f"{MEETINGS}/{self._start}{key}", value.encode(), fsync=False)
        return self.get(key) or value

    def ranks(self, prefix: str) -> set[int]:
        parts = (name.rpartition("-") for name in self._folder.list(MEETINGS))
        return {int(rank) for key, _, rank in parts if key == self._start + prefix}

    def has_all(self, prefix: str, ranks: range | set[int]) -> bool:
        return self.ranks(prefix).issuperset(ranks)

    def drain(self) -> None:
        if mxnet := sys.modules.get("mxnet"):
            mxnet.nd.waitall()
        mindspore = sys.modules.get("mindspore")
        if mindspore and mindspore.get_context("device_target") != "CPU":
            mindspore.runtime.synchronize()


def board_of(attempt: Attempt) -> Board:
    if distributed := torch_distributed():
        return TorchBoard(distributed)
    if state := jax_distributed():
        return JaxBoard(state.client)
    return FolderBoard(attempt)
