"""Runs the benchmark, and works out what its measurements mean."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import click
from rich.filesize import decimal

from tevent._store.files.redaction import redacted
from tevent._store.read.values import numpy_dtype
from tevent._store.write.options import StoreOptions
from tevent.cli._bench.disks import Disk
from tevent.cli._bench.rounds import MOST_ROUNDS, Case, Measurement, Round
from tevent.cli._bench.scratch import Scratch
from tevent.cli._bench.waiting import TooSlow, Waiter
from tevent.cli._bench.workers import Workers
from tevent.cli._output import CannotRun
from tevent.exceptions import DamagedRunError

GRACE_SECONDS = 20.0
"""For how long a round may go on after its time, before the store counts as hanging."""
SHARE_OF_FREE_SPACE = 0.25
MOST_BYTES_PER_WORKER = 4 << 30
MOST_BYTES_IN_MEMORY = 1 << 30
_LEAST_ROOM = 4 << 20


@dataclass(frozen=True)
class Figures:
    """What one case gave. Bytes and rates are those of all workers together."""

    tensor_bytes: int
    dtype: str
    workers: int
    compression: str
    stored_bytes_per_second: float
    value_bytes_per_second: float
    plain_bytes_per_second: float
    wait_seconds_per_byte: float
    model_wait_seconds: float
    model_interval_seconds: float
    rounds: list[Round]


@dataclass(frozen=True)
class Result:
    """As `--json` prints it."""

    path: str
    filesystem: str | None
    is_memory: bool
    model_bytes: int
    written_bytes: int
    compared_tensors: int
    seconds: float
    results: list[Figures]
    notes: list[str]


def measure(
    location: str,
    cases: Sequence[Case],
    model_bytes: int,
    seconds: float,
    advance: Callable[[float], object],
) -> Result:
    """Shares the seconds among the cases, and tells `advance` of them as they pass."""
    began = shown = time.monotonic()

    def tick() -> None:
        nonlocal shown
        advance((now := time.monotonic()) - shown)
        shown = now

    for case in cases:
        _refuse_impossible(case)
    waiter = Waiter(began + GRACE_SECONDS, tick)
    scratch, done = Scratch(location, waiter), list[Measurement]()
    try:
        with waiter.catching_signals(), scratch:
            rooms = {case: _room(case, scratch.disk) for case in cases}
            for count, group in itertools.groupby(cases, lambda case: case.workers):
                with Workers(waiter) as workers:
                    workers.start(count)
                    for case in group:
                        now = time.monotonic()
                        deadline = now + max(began + seconds - now, 0) / (len(cases) - len(done))
                        waiter.deadline = deadline + GRACE_SECONDS
                        done.append(Measurement(case, scratch, workers, rooms[case]))
                        done[-1].run(deadline, min(seconds / len(cases), GRACE_SECONDS) / 2)
    except (OSError, DamagedRunError) as error:
        raise _failure(error, scratch.place, location) from None

    disk = scratch.disk
    return Result(
        path=scratch.place,
        filesystem=disk.filesystem if disk else scratch.place.partition("://")[0],
        is_memory=bool(disk and disk.is_memory),
        model_bytes=model_bytes,
        written_bytes=sum(each.written_bytes for each in done),
        compared_tensors=sum(each.compared_tensors for each in done),
        seconds=time.monotonic() - began,
        results=[figures_of(each, model_bytes) for each in done],
        notes=list(dict.fromkeys(note for each in done for note in _notes(each, disk))),
    )


def _failure(error: Exception, place: str, location: str) -> click.ClickException:
    """Damage is a finding, so its exit code is 1."""
    cause = redacted(str(error), location, {})
    if isinstance(error, DamagedRunError):
        return click.ClickException(f"{place} does not give back what was stored: {cause}")
    advice = "; give a slow store more --seconds" if isinstance(error, TooSlow) else ""
    return CannotRun(f"cannot measure {place}: {cause}{advice}")


def _refuse_impossible(case: Case) -> None:
    if case.tensor_bytes < numpy_dtype(case.dtype).itemsize:
        raise CannotRun(f"a tensor of {decimal(case.tensor_bytes)} holds no {case.dtype}")
    # A tensor that is read back is a copy, and comparing it makes another.
    each = case.pool_bytes + 2 * case.tensor_bytes + StoreOptions().max_buffer_bytes
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if case.workers * each > memory:
        raise CannotRun(
            f"that may take {decimal(case.workers * each)} of memory, and this machine has "
            f"{decimal(memory)}; choose fewer --workers or a smaller --size"
        )


def _room(case: Case, disk: Disk | None) -> int:
    """The most bytes that the store may hold at a time."""
    # Rounds stop growing somewhat short of the room, and must hold a whole tensor by then.
    needed = max(2 * case.workers * case.tensor_bytes, _LEAST_ROOM)
    most = MOST_BYTES_IN_MEMORY if disk and disk.is_memory else case.workers * MOST_BYTES_PER_WORKER
    room = max(most, needed)
    if disk and disk.free_bytes is not None:
        room = min(room, int(SHARE_OF_FREE_SPACE * disk.free_bytes))
        if room < needed:
            wanted = decimal(int(needed / SHARE_OF_FREE_SPACE))
            raise OSError(f"it has {decimal(disk.free_bytes)} free, and needs {wanted}")
    return room


def figures_of(measured: Measurement, model_bytes: int) -> Figures:
    case, rounds = measured.case, measured.rounds
    seconds = sum(each.seconds for each in rounds)
    value_bytes = sum(each.value_bytes for each in rounds)
    rate = value_bytes / seconds
    # Training goes on once the last bytes are in the buffers, and all others are in the store.
    wait = max(
        model_bytes * measured.wait_seconds_per_byte, (model_bytes - measured.buffer_bytes) / rate
    )
    return Figures(
        tensor_bytes=rounds[0].tensor_bytes,
        dtype=case.dtype,
        workers=case.workers,
        compression=case.compression,
        stored_bytes_per_second=sum(each.stored_bytes for each in rounds) / seconds,
        value_bytes_per_second=rate,
        plain_bytes_per_second=value_bytes / sum(each.plain_seconds for each in rounds),
        wait_seconds_per_byte=measured.wait_seconds_per_byte,
        model_wait_seconds=wait,
        model_interval_seconds=max(model_bytes / rate, wait),
        rounds=rounds,
    )


def _notes(measured: Measurement, disk: Disk | None) -> Iterator[str]:
    """Yields the reasons not to take its figures at face value."""
    case, rounds = measured.case, measured.rounds
    if disk and disk.is_memory:
        yield f"this folder is in memory ({disk.filesystem}), so these are no disk's figures"
    elif disk and not disk.syncs:
        yield "this mount refuses fsync, so the rates may be those of a cache"
    elif any(r.device_bytes is not None and r.device_bytes < r.stored_bytes / 2 for r in rounds):
        yield "the device took far fewer bytes than were stored, so the rates may be a cache's"
    if rounds[0].tensor_bytes + numpy_dtype(case.dtype).itemsize <= case.tensor_bytes:
        yield "tensors were made smaller than --size, to finish in time; give more --seconds"
    if measured.latency_seconds > rounds[0].seconds / 4:
        yield "the rounds were so short that latency lowers the rates; give more --seconds"
    elif len(rounds) < MOST_ROUNDS and sum(each.seconds for each in rounds) < 1:
        yield "a rate was measured for less than a second; give more --seconds"
