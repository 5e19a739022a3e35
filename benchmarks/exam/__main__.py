"""python -m benchmarks.exam record --part PART --out DIR, and then grade DIR"""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks.exam import grading, tables


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exam")
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record", help="train and record the runs that DIR lacks")
    record.add_argument("--part", choices=["tuning", "held-out"], required=True)
    record.add_argument("--out", type=Path, required=True, metavar="DIR")
    record.add_argument("--models", nargs="+", default=[], help="such as alder")
    record.add_argument("--seeds", nargs="+", default=[], type=int, help="any, also new ones")
    grade = commands.add_parser("grade", help="diagnose the runs in DIR")
    grade.add_argument("out", type=Path, metavar="DIR")
    grade.add_argument("--verbose", action="store_true", help="list each miss and false alarm")
    grade.add_argument("--jobs", type=int, default=1, help="processes")
    for command in record, grade:
        command.add_argument("--cases", nargs="+", default=[], help="such as plain or detached")
    arguments = parser.parse_args()

    if arguments.command == "record":
        from benchmarks.exam.recording import plan, record_all  # grading needs no PyTorch

        try:
            runs = plan(arguments.part, arguments.models, arguments.cases, arguments.seeds)
        except ValueError as error:
            parser.error(str(error))
        record_all(runs, arguments.out)
        return
    if arguments.jobs < 1:
        parser.error("--jobs takes a number above 0")
    if not (grades := grading.grade(arguments.out, arguments.jobs, arguments.cases)):
        parser.error(f"{arguments.out} holds no such runs")
    if arguments.verbose:
        tables.print_mistakes(grades)
    tables.print_table(grades)


if __name__ == "__main__":
    main()
