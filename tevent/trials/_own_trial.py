"""The trial that a rule sees inside training."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tevent._store.firings import Firing
from tevent._store.read.reader import RunReader
from tevent._store.write.recent import RecentReader
from tevent._store.write.writer import RunWriter
from tevent.trials._run import Run
from tevent.trials.trial import Trial


class _OwnRun(Run):
    """Hands firings and requests to stop straight to the job, and not through its files."""

    can_wait = False  # no step can end while the training thread waits for it

    def __init__(self, recent: RecentReader, writer: RunWriter, stop: Callable[[str], None]):
        super().__init__(recent)
        self._writer, self._stop = writer, stop

    def store_firings(self, firings: Sequence[Firing]) -> None:
        self._writer.add_firings(firings)

    def request_stop(self, reason: str) -> None:
        self._stop(reason)


class OwnTrial(Trial):
    """One worker's steps as they end. After `release` it is a trial of the stored run."""

    def __init__(self, writer: RunWriter, stop: Callable[[str], None]) -> None:
        location, storage_options = writer.folder.address
        self.recent: RecentReader | None = RecentReader(writer)
        run = _OwnRun(self.recent, writer, stop)
        self._attach(run, None, location, {"storage_options": storage_options})

    def release(self) -> None:
        """Lets go of the writer and of the rows in memory."""
        self.recent = None
        self._run = Run(RunReader(self._run.reader.folder))

    def open_stored(self) -> Trial:
        """A new trial of what all the workers have stored."""
        return Trial(None, self.path, **self._options, timeout=0)
