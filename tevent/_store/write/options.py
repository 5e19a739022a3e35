"""The hook's arguments that concern storage."""

from __future__ import annotations

from dataclasses import dataclass

SMALLEST_BUFFER_BYTES = 64 << 10


@dataclass(frozen=True)
class StoreOptions:
    flush_seconds: float = 2.0
    max_buffer_bytes: int = 512 << 20
    compression: str | None = None
    fsync: bool = False

    @property
    def _cap(self) -> int:
        return max(self.max_buffer_bytes, SMALLEST_BUFFER_BYTES)

    @property
    def staging_bytes(self) -> int:
        """The memory for kept values that wait to be written."""
        return self._cap - 2 * self.row_bytes

    @property
    def spool_memory_bytes(self) -> int:
        """The memory, on top of the cap, for files that neither the store nor the spool takes."""
        return self._cap // 2

    @property
    def row_bytes(self) -> int:
        """The memory for rows in the recorder. As much again may be on its way to a file."""
        return min(self._cap // 8, 32 << 20)
