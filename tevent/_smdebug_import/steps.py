"""Reads one step of one worker, from its event file and its index."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tevent._smdebug_import.events import Event, decode_event, record_at
from tevent._smdebug_import.layout import StepFiles
from tevent.config._modes import ModeKeys
from tevent.trials._descriptions import some
from tevent.trials._reductions import REDUCTIONS

_REDUCTION = re.compile(rf"smdebug/reductions/({'|'.join(REDUCTIONS)})/(.+)", re.DOTALL)


@dataclass
class Capture:
    """All that smdebug saved of one tensor at one moment."""

    name: str
    seconds: float | None = None
    value: NDArray[Any] | None = None
    shape: list[int] | None = None
    reductions: dict[str, float] = field(default_factory=dict)


class Step:
    """The sound records of a step, in `captures`. `problems` says what is damaged or missing."""

    def __init__(self, files: StepFiles, contents: Mapping[str, bytes]) -> None:
        self.files = files
        self.position: tuple[str, int] | None = None
        """The mode and its step. As in smdebug's reader, the first record decides for all."""
        self.captures: list[Capture] = []
        self.problems: list[str] = []
        self.lost_records = 0
        self._latest: dict[str, Capture] = {}
        self._indexed: dict[int, str] = {}  # the name of each record not yet read, by its start
        self._shapes: dict[str, list[int]] = {}

        if files.index:
            self._read_index(files.index, contents.get(files.index, b""))
        self._has_index = self.position is not None
        if files.is_unfinished:
            self.problems.append(f"step {files.step} of {files.worker} was still being written")
        elif not files.index:
            self.problems.append(f"{files.events} has no index, so any shapes are lost")
        if files.events:
            self._read_events(memoryview(contents.get(files.events, b"")))
        if lost := list(self._indexed.values()):
            self.lost_records = len(lost)
            names = some(list(map(repr, lost)), 3)
            self.problems.append(f"{files.index} lists what no sound record holds: {names}")
        for name, shape in self._shapes.items():
            (self._latest.get(name) or self._new_capture(name, None)).shape = shape

    def _read_index(self, path: str, content: bytes) -> None:
        try:
            index = json.loads(content)
            meta, tensors = index["meta"], index["tensor_payload"]
            position = ModeKeys[meta["mode"].strip()].name, operator.index(meta["mode_step"])
            starts = {operator.index(entry["start_idx"]): entry["tensorname"] for entry in tensors}
            listed = index.get("shape_payload", [])
            shapes = {str(entry["tensorname"]): _sizes(entry["shape"]) for entry in listed}
            self.position, self._indexed, self._shapes = position, starts, shapes
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            self.problems.append(f"{path} is damaged, so any shapes are lost: {error!r}")

    def _read_events(self, content: memoryview) -> None:
        at: int | None = 0
        if not content and not self.files.is_unfinished:
            self.problems.append(f"{self.files.events} is empty")
        while at is not None and at < len(content):
            following = None
            try:
                payload, following = record_at(content, at)
                if event := decode_event(payload):
                    self._add(event, at)
            except ValueError as error:
                self.lost_records += 1
                self.problems.append(f"{self.files.events}, the record at byte {at}: {error}")
                if following is None:  # only the index can say where the next one is
                    following = min((start for start in self._indexed if start > at), default=None)
            at = following

    def _add(self, event: Event, start: int) -> None:
        if event.step != self.files.step:
            raise ValueError(f"it claims to be of step {event.step}")
        if self._has_index and self._indexed.get(start) != event.name:
            raise ValueError(f"it is called {event.name!r}, but not by the index")
        match = _REDUCTION.fullmatch(event.name)
        if match and event.value.size == 1 and event.value.dtype.kind in "biuf":
            reduction, name = match.groups()
            capture = self._latest.get(name)
            if capture is None or reduction in capture.reductions:
                capture = self._new_capture(name, event.seconds)
            capture.reductions[reduction] = float(event.value.item())
        else:  # a reduction that is no real number stays a tensor, under smdebug's name for it
            capture = self._latest.get(event.name)
            if capture is None or capture.value is not None:
                capture = self._new_capture(event.name, event.seconds)
            capture.value = event.value
        self._indexed.pop(start, None)
        self.position = self.position or (event.mode, event.mode_step)

    def _new_capture(self, name: str, seconds: float | None) -> Capture:
        self._latest[name] = capture = Capture(name, seconds)
        self.captures.append(capture)
        return capture


def _sizes(shape: list[int]) -> list[int]:
    if any(operator.index(size) < 0 for size in shape):
        raise ValueError(f"no tensor has the shape {shape}")
    return shape
