"""Names an output that the user has not named, so that it never replaces another run's."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tevent.trials.trial import Trial


def stamp_of(trials: Sequence[Trial]) -> bytes:
    """The mark that ends a file made from these runs. A new run at the same path has another."""
    from tevent.trials.trial import run_of

    readers = (run_of(trial).reader for trial in trials)
    runs = [(reader.folder.root, next(iter(reader.roster.writers), "")) for reader in readers]
    return b"<!-- tevent %s -->" % hashlib.sha256(ascii(runs).encode()).hexdigest()[:32].encode()


def _first_available(
    stem: str, suffix: str, make: Callable[[Path], None], is_own: Callable[[Path], bool]
) -> tuple[Path, bool]:
    """The first numbered path that is free or is this run's own, and whether it was free.

    A free path is made at once, since other runs may be exported meanwhile.
    """
    for number in itertools.count(1):
        path = Path(f"{stem}-{number}{suffix}" if number > 1 else stem + suffix)
        with contextlib.suppress(FileExistsError):
            make(path)
            return path, True
        with contextlib.suppress(OSError):
            if is_own(path):
                break
    return path, False


@contextlib.contextmanager
def default_file(stem: str, suffix: str, stamp: bytes) -> Iterator[str]:
    """The first of `stem`, `stem-2` and so on that is free, or that ends with `stamp`. The file
    that the block writes there is given the stamp, if it lacks it."""

    def is_own(path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            file.seek(-len(stamp), os.SEEK_END)
            return file.read() == stamp

    path, is_new = _first_available(stem, suffix, lambda path: path.touch(exist_ok=False), is_own)
    try:
        yield str(path)
        if not is_own(path):
            with path.open("ab") as file:
                file.write(stamp)
    except BaseException:
        if is_new:
            path.unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def default_board(stem: str, trial: Trial) -> Iterator[str]:
    """The first of the folders `stem`, `stem-2` and so on that is free, or that holds only this
    run's TensorBoard files. Their names hold their writers' ids."""
    from tevent.trials.trial import run_of

    def is_own(folder: Path) -> bool:
        writers = {file.name.split(".")[-2] for file in folder.rglob("events.out.tfevents.*")}
        return bool(writers) and writers <= run_of(trial).writers.keys()

    folder, _ = _first_available(stem, "", Path.mkdir, is_own)
    try:
        yield str(folder)
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()  # if it is empty, which would look like another run's
