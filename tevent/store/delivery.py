"""Gets one writer's files into its run, through passing faults."""

from __future__ import annotations

import random
import time

from tevent.store.content import Content
from tevent.store.folder import RunFolder
from tevent.store.format import head_path

RETRY_DELAYS = (0.05, 0.2, 0.6, 1.5)


class RunDeleted(Exception):
    """The writer's head is gone, so the run was deleted, and must not be recreated."""


class Delivery:
    def __init__(self, folder: RunFolder, writer: str, fsync: bool) -> None:
        self._folder = folder
        self._head = head_path(writer)
        self._fsync = fsync
        self._failing = False
        self._jitter = random.Random()  # the global generator belongs to the training run

    def send(self, path: str, content: Content) -> None:
        """Retries to the same path. While the store keeps failing each file gets one try, so that
        a full disk does not hold up training."""
        delays = [] if self._failing else list(RETRY_DELAYS)
        while True:
            try:
                if not self._folder.exists(self._head):
                    raise RunDeleted
                self._folder.publish(path, content, self._fsync)
            except RunDeleted:
                raise
            except Exception:
                if not delays:
                    self._failing = True
                    raise
                time.sleep(delays.pop(0) * self._jitter.uniform(0.5, 1.5))
            else:
                # A disk with room for a head may have none for data.
                self._failing = self._failing and path == self._head
                return
