"""Prints the grades."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.exam.grading import Grade


def print_mistakes(grades: Sequence[Grade]) -> None:
    for grade in sorted(grades, key=lambda g: (g.label.faulty, g.label.case)):
        if not ((label := grade.label).counts and grade.mistakes):
            continue
        budget = "default budget" if label.budgeted else "no budget"
        print(f"{grade.folder} ({budget}): {', '.join(grade.mistakes)}  [{label.detail}]")
        if label.faulty:
            place = ", ".join(label.modules) or "any module"
            worker = f" on {label.worker}" if label.worker else ""
            steps = " to ".join(map(str, sorted(set(label.window))))
            print(f"  wanted {' or '.join(label.kinds)} in {place}{worker} at {steps}")
        for said in grade.findings:
            print(f"  found {said.kind} in {said.module} at {said.train_step}: {said.message}")


def count(grades: Sequence[Grade], faulty: bool) -> tuple[int, int, int, int]:
    """Runs that count, those with a finding, those that are right, and dropped runs."""
    chosen = [grade for grade in grades if grade.label.faulty == faulty]
    kept = [grade for grade in chosen if grade.label.counts]
    noticed, right = sum(bool(g.findings) for g in kept), sum(not g.mistakes for g in kept)
    return len(kept), noticed, right, len(chosen) - len(kept)


def share(part: int, whole: int) -> str:
    return f"{part}/{whole} ({part / whole:.1%})" if whole else "0/0"


def print_table(grades: Sequence[Grade]) -> None:
    for faulty, title in (True, "fault"), (False, "healthy case"):
        columns = ("runs", "noticed" if faulty else "alarms", "right", "dropped")
        print(f"\n{title:26}" + "".join(f"{column:>9}" for column in columns))
        for case in sorted({grade.label.case for grade in grades if grade.label.faulty == faulty}):
            figures = count([grade for grade in grades if grade.label.case == case], faulty)
            print(f"{case:26}" + "".join(f"{figure:9}" for figure in figures))
    for part in sorted({grade.label.part for grade in grades}):
        print(f"\n{part:16}{'noticed':>18}{'right':>18}{'false alarms':>18}")
        for title, budgets in ("no budget", {False}), ("default budget", {True}), ("all", {0, 1}):
            chosen = [g for g in grades if g.label.part == part and g.label.budgeted in budgets]
            faults, noticed, right, harmless = count(chosen, True)
            healthy, alarms, _, unhealthy = count(chosen, False)
            shares = share(noticed, faults), share(right, faults), share(alarms, healthy)
            print(f"{title:16}" + "".join(f"{text:>18}" for text in shares))
        print(f"Dropped: {harmless} harmless faults, and {unhealthy} runs that were not healthy.")
