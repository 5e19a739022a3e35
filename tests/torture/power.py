"""A simulated power cut, which keeps every deletion and loses new files that were not synced."""

import contextlib
import os
import stat


def _identity(status):
    """It outlasts a rename. An inode's number alone is soon used again."""
    return f"{status.st_ino}/{status.st_mtime_ns}/{status.st_size}"


def files_under(root):
    """The identity of each file, by its path."""
    found = {}
    for folder, _, names in os.walk(root):
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                found[path] = _identity(os.stat(path))
    return found


def note_sync(descriptor, journal):
    """A file lasts once both its bytes and its entry in its folder have been synced."""
    status = os.fstat(descriptor)
    if not stat.S_ISDIR(status.st_mode):
        journal.add("synced bytes", _identity(status))
        return
    entries = []
    for name in os.listdir(descriptor):
        with contextlib.suppress(FileNotFoundError):
            entries.append(f"{name}/{_identity(os.stat(name, dir_fd=descriptor))}")
    journal.add("synced entries", entries)


def write_back(root, journal):
    """What the kernel does by itself after some seconds."""
    journal.add("written back", list(files_under(root).values()))


def cut(root, journal, rng):
    """Returns the paths of the files that it has removed or emptied."""
    old = {identity for identities in journal["written back"] for identity in identities}
    entries = {entry for entries in journal["synced entries"] for entry in entries}
    whole = set(journal["synced bytes"])
    share, empties, lost = rng.choice([0.3, 0.7, 1, 1]), rng.random() < 0.2, []
    for path, identity in sorted(files_under(root).items()):
        is_listed = f"{os.path.basename(path)}/{identity}" in entries
        if identity in old or (is_listed and identity in whole) or rng.random() >= share:
            continue
        if identity not in whole and (is_listed or empties):
            os.truncate(path, 0)
        else:
            os.remove(path)
        lost.append(os.path.relpath(path, root))
    return lost
