"""Whether the process behind a writer's head still runs."""

from __future__ import annotations

import functools
import os
import sys
import time
import zlib
from pathlib import Path
from typing import Any

from tevent._store.records import RUNNING, Head

HEARTBEAT_SECONDS = 5.0
REMOTE_HEARTBEAT_SECONDS = 10.0
"""Where requests are billed. It must stay below `PROOF_SECONDS`."""
PROOF_SECONDS = 12.5
"""The longest that a new hook waits for a heartbeat, to learn that its rank is taken."""
STALL_SECONDS = 60.0
_LOADED_AT = time.time()


@functools.cache
def _process_table() -> str | None:
    """Identifies the boot and PID namespace in which our process ids count. None off Linux."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return None


os.register_at_fork(after_in_child=_process_table.cache_clear)


def machine_tag() -> str:
    """Eight hexadecimal digits, equal for processes that can tell whether each other runs."""
    return f"{zlib.crc32(str(_process_table()).encode()):08x}"


def start_ticks(pid: int) -> int | None:
    """When the process began, to tell it from a later one with its id. None if it has exited."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])


def start_time(pid: int) -> float:
    """When the process began, by the wall clock. Off Linux, when this one loaded tevent."""
    if sys.platform != "linux" or (ticks := start_ticks(pid)) is None:
        return _LOADED_AT
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def this_process() -> dict[str, Any]:
    """What a head records of its process, so that readers on this machine can look for it."""
    pid = os.getpid()
    return {"table": _process_table(), "pid": pid, "start_ticks": start_ticks(pid)}


def process_runs(head: Head) -> bool | None:
    """Whether the head's process still exists. None if this machine cannot tell."""
    table, pid = head.process.get("table"), head.process.get("pid")
    if table is None or table != _process_table() or not isinstance(pid, int):
        return None
    ticks = start_ticks(pid)
    if ticks is None:
        try:
            os.kill(pid, 0)  # /proc may hide other users' processes
        except PermissionError:
            return None
        except OSError:
            pass
    return ticks is not None and ticks == head.process.get("start_ticks")


def heartbeat_is_fresh(head: Head) -> bool:
    return time.time() - head.heartbeat < max(STALL_SECONDS, 4 * head.heartbeat_seconds)


def seems_alive(head: Head) -> bool:
    """Whether the writer counts as running. One whose thread exists does, however long it has been
    silent: it is paused, or cannot write."""
    runs = process_runs(head)
    if heartbeat_is_fresh(head):
        return runs is not False
    pid, thread = head.process.get("pid"), head.process.get("thread", "")
    return bool(runs) and os.path.exists(f"/proc/{pid}/task/{thread}")


def is_gone(head: Head) -> bool:
    """Whether the writer provably writes no more. Silence proves nothing of another machine."""
    return head.status != RUNNING or (process_runs(head) is not None and not seems_alive(head))
