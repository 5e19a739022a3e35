"""Kills jobs in mid-work, amid other faults, and checks what is left of their runs.

python -m tests.torture --kills 200 --seed 1 --store both [--retention]

The seed fixes the plans, sizes and faults; the scheduler still has its say. It fails if it has
checked too little, and keeps the files of a run on disk that fails.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import tevent
from tests.torture import thinning
from tests.torture.lives import DEATHS, EARLY_DEATHS, EARLY_FAULTS, Run, dealt
from tests.torture.rows import hear_warnings_by_thread
from tests.torture.stores import Bucket, Disk, opened
from tevent._store.files import retries

MOST_LIVES_OF_A_RUN = 7
SPARE_KILLS = 60
"""How many more it may make, where chance has left something unchecked."""


def shortfalls(tally, kills, faults):
    """What was checked less often than so many kills should give."""
    for_each_kill = {
        "kills": 1,
        "flushed rows": 15,
        "values": 5,
        "merges": 0.5,
        "live reads": 0.5,
        "live plain reads": 0.5,
        "restarts that abandon rows": 0.1,
        "seams": 0.05,
        "plain reads of ended runs": 0.05,
        "plain reads of repaired runs": 0.03,
        **{f"kills while {death}": 0.02 for death in ("starting", "tidying", "merging", "closing")},
        **{f"fault {fault}": 0.02 for fault in faults},
    }
    if "power_cut" in faults:
        for_each_kill["rows that had to outlast a power cut"] = 1
    least = {what: max(1, int(share * kills)) for what, share in for_each_kill.items()}
    return [f"{what}: {tally[what]} of {n}" for what, n in least.items() if tally[what] < n]


def stories(faults, rng):
    """Returns a function that takes one run through its lives."""
    fault_deck, death_deck = dealt(["none", *faults], rng), dealt(DEATHS, rng)
    early_deck = dealt([fault for fault in ["none", *faults] if fault in EARLY_FAULTS], rng)

    def story(run, ends):
        run.live(next(fault_deck), "timed")
        for death in itertools.islice(death_deck, rng.randrange(MOST_LIVES_OF_A_RUN)):
            run.live(next(early_deck if death in EARLY_DEATHS else fault_deck), death)
        if ends:
            run.live(next(fault_deck), "none")
        if not ends or run.has_spool():
            run.repair()

    return story


def torture(store, folder, kills, faults, rng, tally, has_retention):
    """Returns what was checked too little."""
    new_run, lacks, story = (
        (thinning.ThinnedRun, thinning.shortfalls, thinning.stories(faults, rng))
        if has_retention
        else (Run, shortfalls, stories(faults, rng))
    )
    while (lacking := lacks(tally, kills, faults)) and tally["kills"] < kills + SPARE_KILLS:
        number = tally["runs"]
        scratch = folder / str(number)
        scratch.mkdir()
        url = f"{store.root}/{number}/run"
        run = new_run(url, store, scratch, random.Random(rng.random()), tally)
        try:
            with run:
                story(run, ends=bool(number % 2))
        except BaseException:
            print(f"failed in {url}, after:", *run.history, sep="\n  ", file=sys.stderr)
            raise
        tally["runs"] += 1
        shutil.rmtree(scratch)
    return lacking


def main():
    every_fault = sorted({*Disk.faults, *Bucket.faults})
    parser = argparse.ArgumentParser(prog="python -m tests.torture")
    parser.add_argument("--kills", type=int, default=200, help="at least, on each store")
    parser.add_argument("--seed", type=int, help="else TEVENT_SEED, else a random one")
    parser.add_argument("--store", choices=["disk", "s3", "both"], default="both")
    parser.add_argument("--faults", nargs="*", choices=every_fault, default=every_fault)
    parser.add_argument("--retention", action="store_true", help="thin the runs meanwhile")
    arguments = parser.parse_args()
    hear_warnings_by_thread()
    retries.FIRST_DELAY = 0.005
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for kind in ["disk", "s3"] if arguments.store == "both" else [arguments.store]:
        folder = Path(tempfile.mkdtemp(prefix="tevent-torture-")).resolve()
        tally, began = collections.Counter(), time.monotonic()
        with contextlib.ExitStack() as stack:
            seed = stack.enter_context(tevent.seeded(arguments.seed))
            print(f"{kind}, seed {seed}", flush=True)
            store = stack.enter_context(opened(kind, folder, seed, tally))
            faults = [fault for fault in store.faults if fault in arguments.faults]
            try:
                rng, kills = random.Random(seed), arguments.kills
                lacking = torture(store, folder, kills, faults, rng, tally, arguments.retention)
            finally:
                print(*(f"{n:9,} {what}" for what, n in sorted(tally.items()) if n), sep="\n")
        shutil.rmtree(folder)
        if lacking:
            sys.exit(f"{kind}: too little was checked; {'; '.join(lacking)}")
        print(f"{kind}: passed in {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
