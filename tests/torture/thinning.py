"""A run that its jobs and other processes thin, and in which those are killed too."""

import collections
import dataclasses
import itertools
import signal
import time

from tests.torture import jobs, power
from tests.torture.allowance import ThinnedLedger
from tests.torture.jobs import COMPACTION_CHANGES
from tests.torture.lives import Run, dealt

RETENTIONS = (
    *({"age": 0.02}, {"age": 0.1}, {"age": 0.05, "value_steps": 2}),
    *({"size": 300_000}, {"size": 3_000_000}, {"value_steps": 1}, {"value_steps": 4}),
)
OWN_FAULTS = ("racing_compaction", "racing_compactions", "compaction_in_pause")
COMPANIES = ("none", "none", "power_cut", "repair", "compaction")
"""What a compaction meets, in a run whose jobs are dead."""


def shortfalls(tally, kills, faults):
    """What was checked less often than so many kills should give."""
    for_each_kill = {
        "kills": 1,
        "rows that went": 2,
        "values that went": 4,
        "live reads": 0.5,
        "live plain reads": 0.5,
        "kills of jobs that were compacting": 0.1,
        "kills of compactions": 0.1,
    }
    least = {what: max(1, int(share * kills)) for what, share in for_each_kill.items()}
    least["comparisons with and without summaries"] = kills // 10
    rare = ["restarts into thinned steps", *(f"kills while {c}" for c in COMPACTION_CHANGES)]
    least |= dict.fromkeys([*rare, *(f"fault {f}" for f in (*faults, *OWN_FAULTS))], kills // 50)
    return [f"{what}: {tally[what]} of {n}" for what, n in least.items() if tally[what] < n]


def stories(faults, rng):
    """Returns a function that takes one run through its lives."""
    fault_deck = dealt(["none", "none", *faults, *OWN_FAULTS, *OWN_FAULTS], rng)
    death_deck = dealt([*COMPACTION_CHANGES, "timed", "merging", "closing"], rng)
    change_deck = dealt(list(COMPACTION_CHANGES), rng)
    company_deck = dealt([c for c in COMPANIES if c != "power_cut" or c in faults], rng)

    def opening(run):
        """The shortest that meets `shortfalls`."""
        run.retentions = [{"age": 0.02}]
        run.shares_of_none, run.most_steps, run.share_of_endings = (1, 0), 5, 1
        run.live("none", "timed")
        run.compact(death=rng.choice(list(COMPACTION_CHANGES)[:6]), most_changes=0)
        run.live("none", "removing a record")
        run.compact()

    def story(run, ends):
        if not run.tally["runs"]:
            opening(run)
            return
        for death in itertools.islice(death_deck, rng.randint(1, 3)):
            run.live(next(fault_deck), death)
            while rng.random() < 0.55:
                run.compact(next(company_deck), next(change_deck))
            if rng.random() < 0.3:
                rng.choice([run.compact, run.repair])()
        if ends:
            run.live(next(fault_deck), "none")
            run.compact(next(company_deck), next(change_deck))
        rng.choice([run.compact, run.repair])()

    return story


class ThinnedRun(Run):
    new_ledger = ThinnedLedger

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._racers, self._count, self._has_been_cut = [], 0, False
        # Few, so that the ledger can tell what none of them allows.
        self.retentions = self.rng.sample(RETENTIONS, self.rng.randint(1, 2))
        self.shares_of_none = 0.5, 0.15
        """How many jobs, and how many compactions, are given no retention."""
        self.most_steps = 30
        """That a job takes after its fault, before it is asked to end."""
        self.share_of_endings = 0.3
        """How many of the jobs that are to die in a compaction do so in their last round."""

    def _retention(self, share_of_none):
        if self.rng.random() < share_of_none:
            return None
        self.ledger.asked.append(retention := self.rng.choice(self.retentions))
        return retention

    def _start_compaction(self, once=True, **options):
        retention = self._retention(self.shares_of_none[1])
        self.history.append(f"a compaction to {retention}, with {options}")
        process = self._start(jobs.compact, retention, **options)
        if once:
            process.journal.path.with_suffix(".end").touch()
        return process

    def _check_warnings(self, process, may_be_starved):
        """A compaction may refuse a damaged run, and give up on one that never holds still."""
        for message in process.journal["warned"]:
            is_starved = may_be_starved and message.endswith("keep changing")
            assert is_starved or self._has_been_cut, f"a compaction failed: {message}"
            self.tally["compactions that gave up"] += 1
        self.tally["compactions"] += len(process.journal["compacted"])

    # Between jobs

    def compact(self, company="none", death=None, most_changes=2):
        ledger, rng = self.ledger, self.rng
        if self.has_spool():
            self.repair()
        is_raced, is_cut = company in ("repair", "compaction"), company == "power_cut"
        ledger.was_raced |= is_raced and not self.store.renames
        old_files = power.files_under(self.url) if is_cut else {}
        self._follow()
        options = {"death": death, "changes_to_live": max(rng.randint(-1, most_changes), 0)}
        processes = [self._start_compaction(notes_syncs=is_cut, **options)]
        if is_raced:
            time.sleep(rng.uniform(0, 2 * self.store.flush_seconds))
            is_repair = company == "repair"
            processes.append(self._start(jobs.repair) if is_repair else self._start_compaction())
        was_killed, *_ = [process.join() for process in processes]
        self.store.settle()
        journal = processes[0].journal
        if is_cut:
            self._stop_following()
            journal.add("written back", list(old_files.values()))
            self.history.append(f"the cut took {power.cut(self.url, journal, rng)}")
        for process in processes:
            self._check_warnings(process, may_be_starved=False)
        ledger.is_untidy = not journal["compacted"]
        ledger.check(was_repaired=not ledger.is_untidy)
        self.tally[f"compactions that met {company}"] += 1
        if was_killed:
            self.tally.update(["kills", "kills of compactions", f"kills while {death}"])

    # A job's life

    def _plan(self, fault, death):
        plan = super()._plan(fault, death)
        retention = self._retention(0 if death in COMPACTION_CHANGES else self.shares_of_none[0])
        self.history.append(f"the next life has the retention {retention}")
        if plan.checkpoint:
            counts = collections.Counter(row.step for row in self.ledger.shown)
            is_thinned = counts[plan.checkpoint["step"] + 1] in range(1, len(jobs.NAMES))
            self.tally["restarts into thinned steps"] += is_thinned
        if death in COMPACTION_CHANGES and self.rng.random() < self.share_of_endings:
            plan.ending = "finished"
        return dataclasses.replace(plan, is_in_thinned_run=True, retention=retention)

    def _run_job(self, plan, fault):
        ledger = self.ledger
        self._has_been_cut |= plan.notes_syncs
        self._count = {"racing_compaction": 1, "racing_compactions": 2}.get(fault, 0)
        ledger.was_raced |= fault in OWN_FAULTS and not self.store.renames
        if plan.life:  # so that they meet the restart
            self._start_racers()
        job = super()._run_job(plan, "none" if self._count else fault)
        if fault not in ("outage", "vanishing_folder"):
            self._check_warnings(job, may_be_starved=True)
        was_killed = False
        for racer in self._racers:
            racer.journal.path.with_suffix(".end").touch()
            if self.rng.random() < 0.3:
                racer.kill()
            was_killed |= racer.join()
            self._check_warnings(racer, may_be_starved=True)
        self.tally[f"fault {fault}"] += bool(self._racers)
        self._racers = []
        # A job that fails does not wait for its round.
        is_cut_short = plan.retention and not (job.journal["closed"] and plan.ending == "finished")
        ledger.is_untidy = bool(was_killed or is_cut_short)
        died = job.journal["died"][:1]
        self.tally["kills of jobs that were compacting"] += bool({*died} & {*COMPACTION_CHANGES})
        return job

    def _start_racers(self):
        while len(self._racers) < self._count:
            self._racers.append(self._start_compaction(once=False))

    def _note_start(self, job, plan):
        self.ledger.steps_begun.append(lambda: job.journal["step"])

    def _before_end(self, job, plan):
        self._start_racers()
        job.wait_for_more("step", self.rng.randint(5, self.most_steps))
        if plan.death in COMPACTION_CHANGES:
            job.journal.path.with_suffix(".end").touch()
            job.wait_for_more("step", 50)

    def _compaction_in_pause(self, job, plan):
        """The job is taken for dead, and then points new rows at the values that it last stored."""
        job.wait_for_more("step", 20)
        self._freeze(job)
        compaction = self._start_compaction(seconds_later=self.rng.choice([0, 120, 86_400]))
        if self.rng.random() < 0.6:
            compaction.join()
        else:
            time.sleep(self.rng.uniform(0, 5 * self.store.flush_seconds))
        job.send(signal.SIGCONT)
        compaction.join()
        self._check_warnings(compaction, may_be_starved=True)
