"""One run: job after job, each of which meets a fault and a death."""

import contextlib
import multiprocessing
import os
import re
import signal
import time

from tests.runs import eventually
from tests.torture import jobs, power
from tests.torture.follower import Follower
from tests.torture.journal import Journal
from tests.torture.ledger import ENDED, Ledger, Life

DEATHS = ("timed", "timed", "timed", "starting", "tidying", "tidying", "merging", "closing", "none")
EARLY_DEATHS = ("starting", "tidying")
# These go with an early death. The others strike a job that has made progress.
EARLY_FAULTS = ("none", "power_cut", "racing_repair")
RACES = ("repair_from_elsewhere", "waking_in_repair", "racing_repair")
PATIENCE_SECONDS = 120

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([jobs.__name__])


def dealt(cards, rng):
    """Each in turn and in ever new orders, so that a short torture meets them all."""
    while True:
        yield from rng.sample(cards, len(cards))


class Process:
    def __init__(self, function, place, *arguments, **options):
        self.journal = place.journal
        self._process = _processes.Process(None, function, None, (place, *arguments), options)
        self._process.start()

    def wait_for(self, condition, what):
        """Or for the end of the process."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition() and self._process.is_alive():
            assert time.monotonic() < deadline, f"waited in vain for {what}"
            time.sleep(0.003)

    def wait_for_more(self, kind, count):
        wanted = len(self.journal[kind]) + count
        self.wait_for(lambda: len(self.journal[kind]) >= wanted, f"rows to be {kind}")

    def send(self, number):
        assert self._process.is_alive(), "the job ended by itself"
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()

    def join(self):
        """Returns whether it was killed."""
        self.wait_for(lambda: False, "a process to end")
        assert self._process.exitcode in (0, -signal.SIGKILL), "a process raised the error above"
        return self._process.exitcode != 0


class Run:
    new_ledger = Ledger

    def __init__(self, url, store, scratch, rng, tally):
        self.url, self.store, self.scratch, self.rng, self.tally = url, store, scratch, rng, tally
        self.ledger = self.new_ledger(url, store, rng, tally)
        self.history = []
        self._spool = scratch / "spool"
        self._checkpoints, self._processes, self._follower = {}, [], None
        os.environ["TEVENT_SPOOL_DIR"] = str(self._spool)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for process in self._processes:
            process.kill()
        with contextlib.suppress(AssertionError) if kind else contextlib.nullcontext():
            self._stop_following()

    def _stop_following(self):
        follower, self._follower = self._follower, None
        if follower:
            follower.stop()

    def _follow(self):
        self._follower = self._follower or Follower(
            self.url, self.store, self.ledger, self.rng.random(), self.tally
        )

    def _start(self, function, *arguments, spool=None, **options):
        journal = Journal(self.scratch / f"{len(self._processes)}-{function.__name__}.journal")
        place = jobs.Place(self.url, self.store.for_writers, spool or self._spool, journal)
        self._processes.append(Process(function, place, *arguments, **options))
        return self._processes[-1]

    def has_spool(self):
        return bool(jobs.spooled(self._spool))

    def _writers(self):
        with contextlib.suppress(FileNotFoundError):
            paths = self.store.fs.ls(f"{self.url}/meta/heads", detail=False)
            return {path.rpartition("/")[2][:16] for path in paths}
        return set()

    # A job's life

    def live(self, fault, death):
        ledger, rng = self.ledger, self.rng
        if self.has_spool() and (
            death in EARLY_DEATHS or fault == "power_cut" or rng.random() < 0.5
        ):
            self.repair()  # else it could not be known which of the spool's rows are abandoned
        plan = self._plan(fault, death)
        told = plan.checkpoint["step"] + 1 if plan.checkpoint else None
        self.history.append(f"life {plan.life}: fault {fault}, death {death}, told step {told}")
        shown, status, had_spool = ledger.shown, ledger.status, self.has_spool()
        old_files = power.files_under(self.url) if plan.notes_syncs else {}

        if ledger.lives:
            self._follow()
            if told is not None:
                self._follower.expect_restart(told)
        job = self._run_job(plan, fault)
        journal, was_killed = job.journal, job.join()
        self.store.settle()
        if self._follower:
            self._follower.note_restart_is_over()
        self._checkpoints.update((state["step"], state) for state in journal["checkpoint"])

        life = Life(plan.life, next(iter(journal["began"]), told))
        life.flushed = max([0, *journal["flushed"], *journal["closed"]])
        ledger.lives.append(life)
        self.history[-1] += f", began at {journal['began']}, flushed {life.flushed} rows"
        if plan.notes_syncs:
            journal.add("written back", list(old_files.values()))
            self._cut_power(life, journal)
        else:
            life.note_stored(
                max(journal["stored"], default=0) if self.has_spool() else life.flushed
            )
        if self.has_spool() and not life.due:
            self.repair()  # its start record may be waiting there
        ledger.check(was_cut=plan.notes_syncs, has_spool=self.has_spool())

        statuses = {plan.ending} if journal["closing"] else set()
        if not journal["closed"]:
            statuses |= {"stalled"} if life.due else {"stalled", status}
        assert ledger.status in statuses, f"the run is {ledger.status}, and not {statuses}"
        if journal["began"]:
            self._check_first_step(life, told, shown, status, is_exact=not had_spool)
        self.tally["flushed rows"] += len(life.due & life.rows(0, life.flushed))
        self.tally["merges"] += len(journal["merged"])
        self.tally["kills"] += was_killed
        self.tally["kills with a spool"] += was_killed and self.has_spool()
        for where in journal["died"][:1]:
            self.tally[f"kills while {where}"] += 1

    def _plan(self, fault, death):
        ledger, rng = self.ledger, self.rng
        steps = [step for step in ledger.steps if step in self._checkpoints]
        steps = steps[-rng.choice([1, 4, 12, 1000]) :] if rng.random() < 0.65 else []
        return jobs.Plan(
            life=len(ledger.lives),
            seed=rng.random(),
            earlier_writers=self._writers(),
            checkpoint=self._checkpoints[rng.choice(steps)] if steps else None,
            resume=ledger.status == "finished",
            death=death,
            ending=rng.choice(ENDED) if death in ("closing", "none") else None,
            notes_syncs=fault == "power_cut",
        )

    def _run_job(self, plan, fault):
        self.ledger.was_raced |= fault in RACES and not self.store.renames
        racer = self._start(jobs.repair) if fault == "racing_repair" and plan.life else None
        if racer:
            time.sleep(self.rng.uniform(0, 0.03))
        job = self._start(jobs.record, plan)
        self._note_start(job, plan)
        job.wait_for_more("flushed", self.rng.randint(2, 8))
        self._follow()
        if job.journal["began"]:
            self._follower.note_restart_is_over()
        if fault not in EARLY_FAULTS:
            getattr(self, f"_{fault}")(job, plan)
            job.wait_for_more("stored", self.rng.randint(1, 5))
            self.tally[f"fault {fault}"] += 1
        self._before_end(job, plan)
        job.journal.path.with_suffix(".end").touch()
        if plan.death == "merging":
            job.wait_for_more("flushed", 30)
        if not plan.ending:
            time.sleep(self.rng.uniform(0, self.store.flush_seconds))
            job.kill()
        job.join()
        if racer:
            racer.join()
            self.tally["fault racing_repair"] += len(racer.journal["repaired"])
        return job

    def _note_start(self, job, plan):
        """For runs that are thinned."""

    def _before_end(self, job, plan):
        """Likewise."""

    def _check_first_step(self, life, told, shown, status, is_exact):
        first, ledger = life.first_step, self.ledger
        if first is None or not life.due:
            return
        if told is not None:
            assert first == told, f"a restart that was told step {told} began at {first}"
            assert first not in ledger.seams, f"step {first} is a seam, but the restart was told it"
            self.tally["restarts that abandon rows"] += any(row.step >= first for row in shown)
            return
        after = max((row.step for row in shown), default=-1) + 1
        is_right = first == after if is_exact and not ledger.is_harmed else first >= after
        assert is_right, f"a restart began at step {first}, but the rows end before {after}"
        if first and status != "finished":
            assert first in ledger.seams, f"step {first} is not among the seams {ledger.seams}"
            self.tally["seams"] += 1

    def repair(self):
        """Of a run whose jobs are dead. The first try may be killed."""
        if self.rng.random() < 0.4:
            self.history.append("a repair that may be killed")
            if self._start(jobs.repair, changes_to_live=self.rng.randrange(6)).join():
                self.store.settle()
                self.tally["killed repairs"] += 1
                self.ledger.check(has_spool=self.has_spool())
        self.history.append("a repair")
        repair = self._start(jobs.repair)
        repair.join()
        assert repair.journal["repaired"], "repair refuses a run whose jobs are dead"
        [done] = repair.journal["repaired"]
        assert self.ledger.is_harmed or not done["left"], f"repair left {done['left']}"
        self.tally["files sent by repair"] += len(done["sent"])
        for life in self.ledger.lives:
            life.note_stored(life.flushed)
        self.ledger.is_untidy = False
        self.ledger.check(was_repaired=True)

    # Faults

    def _cut_power(self, life, journal):
        self._stop_following()
        self.history.append(f"the cut took {power.cut(self.url, journal, self.rng)}")
        life.safe_values = max(journal["lasting"], default=0)
        life.note_stored(max([life.safe_values, *journal["closed"]]))
        if not journal["closed"]:
            life.ended_steps = range(0)  # perhaps only a head knew
        for path in journal["removed"]:  # a file of live/ goes only when its copy is safe
            first, last = map(int, re.findall(r"-(\d+)", path))
            life.due |= life.rows(first, last + 1)
        life.flushed = 0
        self.tally["fault power_cut"] += 1
        self.tally["rows that had to outlast a power cut"] += len(life.due)

    def _freeze(self, job):
        time.sleep(self.rng.uniform(0, self.store.flush_seconds))
        job.send(signal.SIGSTOP)

    def _pause(self, job, plan):
        self._freeze(job)
        repair = self._start(jobs.repair, seconds_later=3600)
        repair.join()
        assert repair.journal["status"] == ["running"], (
            f"a paused job is {repair.journal['status']}"
        )
        assert repair.journal["refused"], "repair takes on a job that is only paused"
        assert not repair.journal["change"], f"a refused repair did {repair.journal['change']}"
        job.send(signal.SIGCONT)

    def _repair_from_elsewhere(self, job, plan, wakes_early=False):
        self._freeze(job)
        later, spool = self.rng.choice([120, 86_400]), self.scratch / "another spool"
        repair = self._start(jobs.repair, seconds_later=later, is_elsewhere=True, spool=spool)
        if wakes_early:
            repair.wait_for(lambda: repair.journal["change"], "repair to begin")
        else:
            repair.join()
        job.send(signal.SIGCONT)
        repair.join()
        self.history.append(f"a repair from elsewhere did {repair.journal['change']}")

    def _waking_in_repair(self, job, plan):
        self._repair_from_elsewhere(job, plan, wakes_early=True)

    def _vanishing_folder(self, job, plan):
        away = self.scratch / "away"
        with self._follower.outage():
            os.rename(self.url, away)
            self._sit_out(job, plan)
            assert not os.path.exists(self.url), "the job made its folder again"
            os.rename(away, self.url)

    def _outage(self, job, plan):
        with self.store.outage():
            self._sit_out(job, plan)

    def _sit_out(self, job, plan):
        if self.rng.random() < 0.3:
            time.sleep(self.rng.uniform(0, self.store.flush_seconds))
            return
        job.wait_for_more("flushed", self.rng.randint(1, 3))
        if plan.death == "timed" and self.rng.random() < 0.7:
            job.kill()

    def _empty_folders_removed(self, job, plan):
        def sweep():
            removed = 0
            for folder, _, _ in os.walk(self.url, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
                    removed += 1
            return removed

        eventually(sweep)
        for _ in range(3):
            job.wait_for_more("flushed", 1)
            sweep()
