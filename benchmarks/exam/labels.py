"""The truth about a run, kept as `NAME.json` beside its folder `NAME`."""

from __future__ import annotations

from pathlib import Path

import msgspec


class Label(msgspec.Struct):
    part: str
    model: str
    case: str
    seed: int
    budgeted: bool
    faulty: bool
    counts: bool  # false for a fault that did no harm, and a healthy case that was not healthy
    kinds: list[str] = []
    modules: list[str] = []
    worker: str | None = None
    window: tuple[int, int] | None = None  # train steps; the grader allows 10 more on each side
    detail: str = ""


def write(label: Label, folder: Path) -> None:
    draft = folder.with_suffix(".draft")
    draft.write_bytes(msgspec.json.encode(label) + b"\n")
    draft.replace(folder.with_suffix(".json"))


def read(out: Path) -> dict[Path, Label]:
    paths = sorted(out.glob("*.json"))
    return {p.with_suffix(""): msgspec.json.decode(p.read_bytes(), type=Label) for p in paths}
