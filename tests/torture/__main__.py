"""Kills jobs in mid-work, amid other faults, and checks what is left of their runs.

python -m tests.torture --kills 200 --seed 1 --store both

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
from tests.torture.lives import DEATHS, EARLY_DEATHS, EARLY_FAULTS, Run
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


def dealt(cards, rng):
    """Each in turn and in ever new orders, so that a short torture meets them all."""
    while True:
        yield from rng.sample(cards, len(cards))


def torture(store, folder, kills, faults, rng, tally):
    fault_deck, death_deck = dealt(["none", *faults], rng), dealt(DEATHS, rng)
    early_deck = dealt([fault for fault in ["none", *faults] if fault in EARLY_FAULTS], rng)
    for number in itertools.count():
        if not shortfalls(tally, kills, faults) or tally["kills"] >= kills + SPARE_KILLS:
            return
        scratch = folder / str(number)
        scratch.mkdir()
        url = f"{store.root}/{number}/run"
        run = Run(url, store, scratch, random.Random(rng.random()), tally)
        try:
            with run:
                run.live(next(fault_deck), "timed")
                for death in itertools.islice(death_deck, rng.randrange(MOST_LIVES_OF_A_RUN)):
                    run.live(next(early_deck if death in EARLY_DEATHS else fault_deck), death)
                if number % 2:
                    run.live(next(fault_deck), "none")
                if not number % 2 or run.has_spool():
                    run.repair()
        except BaseException:
            print(f"failed in {url}, after:", *run.history, sep="\n  ", file=sys.stderr)
            raise
        tally["runs"] += 1
        shutil.rmtree(scratch)


def main():
    every_fault = sorted({*Disk.faults, *Bucket.faults})
    parser = argparse.ArgumentParser(prog="python -m tests.torture")
    parser.add_argument("--kills", type=int, default=200, help="at least, on each store")
    parser.add_argument("--seed", type=int, help="else TEVENT_SEED, else a random one")
    parser.add_argument("--store", choices=["disk", "s3", "both"], default="both")
    parser.add_argument("--faults", nargs="*", choices=every_fault, default=every_fault)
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
                torture(store, folder, arguments.kills, faults, random.Random(seed), tally)
            finally:
                print(*(f"{n:9,} {what}" for what, n in sorted(tally.items()) if n), sep="\n")
        shutil.rmtree(folder)
        if lacking := shortfalls(tally, arguments.kills, faults):
            sys.exit(f"{kind}: too little was checked; {'; '.join(lacking)}")
        print(f"{kind}: passed in {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
