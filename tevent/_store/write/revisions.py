"""The revisions of a writer's collections.

A script may save under a new name at each step, so a revision lists only the names that it adds to
an earlier one. The kth in a row adds to the one whose number is k without its lowest bit. Each name
is then stored, and each reader reads, a logarithmic number of times.
"""

from __future__ import annotations

from collections.abc import Callable

from tevent._store.records import CollectionsRecord, Documents


def _counts(documents: Documents) -> list[int]:
    return [len(document["tensor_names"]) for document in documents]


class Revisions:
    """Works out what a writer has to store next."""

    def __init__(self) -> None:
        self._documents: Documents | None = None
        self._additions = 0
        self._bases: list[tuple[int, list[int]]] = []
        """The revisions that a later one may add to, with their counts of names."""

    def store(
        self, documents: Documents, revision: int, send: Callable[[CollectionsRecord], object]
    ) -> bool:
        """Sends them as that revision, unless nothing is new. Returns whether it did."""
        counts = _counts(documents)
        if documents is not self._documents:
            additions, bases = 0, []
            whole = zip(documents, counts, strict=True)
            record = CollectionsRecord(
                [{**d, "tensor_names": d["tensor_names"][:n]} for d, n in whole]
            )
        elif counts == self._bases[-1][1]:
            return False
        else:
            additions = self._additions + 1
            bases = self._bases[: additions.bit_count()]
            added = [
                {"name": document["name"], "tensor_names": document["tensor_names"][before:now]}
                for document, before, now in zip(documents, bases[-1][1], counts, strict=True)
                if now > before
            ]
            record = CollectionsRecord(added, adds_to=bases[-1][0])
        send(record)
        self._documents, self._additions = documents, additions
        self._bases = [*bases, (revision, counts)]
        return True
