"""The trial that a rule sees inside training."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tevent._store.firings import Firing
from tevent._store.read.reader import RunReader
from tevent._store.read.recent import RecentReader
from tevent._store.write.writer import RunWriter
from tevent.config._modes import ModeKeys
from tevent.trials import Trial


class OwnTrial(Trial):
    """One worker's steps as they end. After `release` it is a trial of the stored run."""

    def __init__(self, writer: RunWriter, stop: Callable[[str], None]) -> None:
        self._writer, self._stop = writer, stop
        location, storage_options = writer.folder.address
        self._name_after(writer.folder, None, location)
        self._options = {"storage_options": storage_options}
        self.recent: RecentReader | None = RecentReader(writer)
        self._read_through(self.recent)

    def release(self) -> None:
        self.recent = None
        self._read_through(RunReader(self._writer.folder))

    def wait_for_steps(
        self,
        required_steps: int | Iterable[int],
        mode: ModeKeys = ModeKeys.GLOBAL,
        timeout: float | None = None,
    ) -> None:
        """No step can arrive while the training thread waits for it."""
        super().wait_for_steps(required_steps, mode, 0 if self.recent else timeout)

    def _store_firings(self, firings: Sequence[Firing]) -> None:
        if self.recent:
            self._writer.add_firings(firings)
        else:
            super()._store_firings(firings)

    def _request_stop(self, reason: str) -> None:
        if self.recent:
            self._stop(reason)
        else:
            super()._request_stop(reason)
