"""What the operating system tells of the disk under a folder."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

_SECTOR_BYTES = 512


@dataclass(frozen=True)
class Disk:
    filesystem: str | None
    """Such as ext4. Only Linux tells."""
    is_memory: bool
    syncs: bool
    """False for a mount that refuses `fsync`."""
    free_bytes: int | None
    """None for a mount that claims no size at all."""
    device: int

    @classmethod
    def under(cls, file: str) -> Disk:
        source, filesystem = _mount_of(os.path.realpath(file))
        is_memory = filesystem in ("tmpfs", "ramfs", "devtmpfs")
        is_memory |= source.startswith(("/dev/ram", "/dev/zram"))
        usage = shutil.disk_usage(file)
        free_bytes = usage.free if usage.total else None
        return cls(filesystem, is_memory, _syncs(file), free_bytes, os.stat(file).st_dev)

    def bytes_written(self) -> int | None:
        """The kernel's count of all that the block device has taken, if there is such a device."""
        counters = Path(f"/sys/dev/block/{os.major(self.device)}:{os.minor(self.device)}/stat")
        try:
            return int(counters.read_text().split()[6]) * _SECTOR_BYTES or None
        except OSError:
            return None


def _mount_of(path: str) -> tuple[str, str | None]:
    """The source and the type of the innermost mount that holds the path."""
    found: tuple[str, str | None] = "", None
    longest = 0
    with contextlib.suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).split("\n")[:-1]:
            source, escaped, filesystem, *_ = line.split(" ")
            place = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
            if Path(path).is_relative_to(place) and len(place) >= longest:
                found, longest = (source, filesystem), len(place)
    return found


def _syncs(file: str) -> bool:
    try:
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
    except OSError:
        return False
    return True
