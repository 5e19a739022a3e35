"""What a run must hold, given what its jobs said before they died, and the checks of that."""

import math
from dataclasses import dataclass, field

import pyarrow as pa

import tevent
from tests.torture.rows import (
    NAMES,
    Row,
    checked_rows,
    gaps,
    is_value_of,
    nth_row,
    of_losses,
    plain_table,
    some,
    warnings_heard,
)
from tevent.exceptions import DamagedRunError

ENDED = ("finished", "failed")


@dataclass
class Life:
    number: int
    first_step: int | None
    """None if it is not known to have begun."""
    flushed: int = 0
    """How many of its first rows are in the run or in the spool."""
    due: set[Row] = field(default_factory=set)
    """The rows that must be in the run from now on."""
    ended_steps: range = range(0)
    """The steps that must be listed."""
    safe_values: float = math.inf
    """How many of its first rows must have their values. A power cut may take the others'."""

    def rows(self, begin, end):
        return {nth_row(self.number, self.first_step, index) for index in range(begin, end)}

    def note_stored(self, count):
        if count:
            self.due |= self.rows(0, count)
            self.ended_steps = range(self.first_step, self.first_step + (count - 1) // len(NAMES))


class Ledger:
    may_be_thinned = False

    def __init__(self, url, store, rng, tally):
        self._url, self._store, self._rng, self._tally = url, store, rng, tally
        self.lives = []
        self.is_harmed = False
        """Whether a power cut has left damage, which readers then report."""
        self._has_been_cut = False
        """A file of live/ that a cut has emptied stays, even if no head had claimed its rows."""
        self.was_raced = False
        """Whether two processes have moved rows at once, on a store where neither can stop the
        other's PUT. events/ may then show rows twice, until the run has ended or is repaired."""
        self.status, self.steps, self.seams, self.shown = None, [], [], set()
        """As last seen."""
        self.is_untidy = False
        """Whether a compaction was killed, and nothing has finished its work yet."""
        self._plain = {}

    def unexplained(self, lacking):
        """Those of these rows that no retention can have removed."""
        return set(lacking)

    def may_lack_value(self, row):
        return False

    def is_abandoned(self, life, step):
        later = (other.first_step for other in self.lives[life + 1 :])
        return any(first is not None and first <= step for first in later)

    def check(self, *, was_cut=False, was_repaired=False, has_spool=False):
        """For a run that nobody writes to."""
        with warnings_heard() as heard:
            trial = tevent.create_trial(self._url, storage_options=self._store.direct)
            trial.dynamic_refresh = False
            table, before = trial.events(), self.shown
            self.status, self.steps, self.seams = trial.status, trial.steps(), trial.seams()
            self.shown = checked_rows([table], "the trial")
            self._settle_whether_it_began(before)
            lacking = self.unexplained(gaps(self.shown, self.steps))
            assert of_losses(heard) or not lacking, f"silent gaps: {some(lacking)}"
            lost_values = self._check_values(trial, table, every_new_one=was_cut)
        heard = of_losses(heard) if has_spool else heard
        self._has_been_cut |= was_cut
        folders = self._read_folders(may_be_damaged=self._has_been_cut)
        self._check_rows(folders)

        is_whole = was_repaired or (self.status in ENDED and not self.is_untidy)
        problems = []
        is_due = is_whole or self.may_be_thinned or self._rng.random() < 0.1
        if was_cut or lacking or (is_due and not has_spool):
            problems = tevent.verify(self._url, storage_options=self._store.direct).problems
            if self.is_untidy:
                problems = [each for each in problems if "`tevent repair` mends that" not in each]
            assert problems or not (lacking or lost_values), "verify passes a run with losses"
            self._tally["verifications"] += 1
        if was_cut and (heard or problems):
            self.is_harmed = True
            self._tally["power cuts with reported losses"] += 1
        assert self.is_harmed or not (heard or problems), f"losses: {heard + problems}"
        if is_whole:
            self._check_plain_parquet(table, folders)
            self.was_raced = False
            self._tally[f"plain reads of {'repaired' if was_repaired else 'ended'} runs"] += 1

    def _settle_whether_it_began(self, shown_before):
        """A restart that left no row may have hidden all that it abandons, or none."""
        life = self.lives[-1]
        if life.first_step is None or life.due or any(r.life == life.number for r in self.shown):
            return
        if any(row.step >= life.first_step for row in shown_before & self.shown):
            life.first_step = None

    def _rows_with_values(self, table):
        return self.shown

    def _check_values(self, trial, table, every_new_one):
        """Returns how many are lost."""
        rows = sorted(self._rows_with_values(table))
        new = [row for row in rows if row.life == len(self.lives) - 1]
        sample = {*new[-3:], *self._rng.sample(rows, min(len(rows), 5))}
        lost = 0
        for row in sample.union(new if every_new_one else ()):
            life = self.lives[row.life]
            index = (row.step - life.first_step) * len(NAMES) + NAMES.index(row.name)
            if index >= life.safe_values:
                try:
                    trial.tensor(row.name).value(row.step)
                except DamagedRunError:
                    lost += 1
                    continue
            value = trial.tensor(row.name).value(row.step)
            assert is_value_of(row, value), f"a wrong value for {row}"
            self._tally["values"] += 1
        return lost

    def _files(self):
        return self._store.fs.find(self._url, detail=True)

    def _read_folders(self, may_be_damaged):
        """The tables in each folder of rows. A file does not change, so it is read once."""
        fs, folders = self._store.fs, {"events": [], "live": [], "abandoned": []}
        for path, details in self._files().items():
            if (folder := path.split("/")[-2]) in folders:
                key = path, details["size"], details.get("mtime"), details.get("ETag")
                if may_be_damaged and folder == "live" and not details["size"]:
                    continue
                if key not in self._plain:
                    self._plain[key] = plain_table(fs, path, columns=None)
                folders[folder].append(self._plain[key])
        return folders

    def check_for_doubles(self, tables, was_raced):
        if not was_raced:
            checked_rows(tables, "events/")
            return
        apart = [checked_rows([table], "events/") for table in tables]
        is_doubled = sum(map(len, apart)) > len(set().union(*apart))
        self._tally["plain reads with doubles after a race"] += is_doubled

    def _check_absent(self, absent, stored):
        assert not absent, f"rows are in no file: {some(absent)}"

    def _check_rows(self, folders):
        self.check_for_doubles(folders["events"], self.was_raced)
        stored = set()
        for folder, tables in folders.items():
            stored.update(*(checked_rows([table], f"{folder}/") for table in tables))
        self._check_absent(set().union(*(life.due for life in self.lives)) - stored, stored)
        kept = {row for row in stored if not self.is_abandoned(row.life, row.step)}
        assert kept <= self.shown, f"the trial hides rows: {some(kept - self.shown)}"
        assert self.shown <= kept, f"the trial shows abandoned rows: {some(self.shown - kept)}"
        for life in self.lives:
            life.due |= {row for row in stored if row.life == life.number}
            ended = {s for s in life.ended_steps if not self.is_abandoned(life.number, s)}
            assert ended <= set(self.steps), f"unlisted steps: {sorted(ended - set(self.steps))}"

    def _check_plain_parquet(self, table, folders):
        plain = checked_rows(folders["events"], "events/")
        assert self.shown <= plain, f"events/ lacks rows: {some(self.shown - plain)}"
        assert plain <= self.shown, f"events/ holds abandoned rows: {some(plain - self.shown)}"
        if plain:
            order = [("writer", "ascending"), ("seq", "ascending")]
            whole = pa.concat_tables(folders["events"]).cast(table.schema)
            assert whole.sort_by(order).equals(table.sort_by(order)), "events/ has other cells"
        assert not folders["live"], f"{len(folders['live'])} files stay in live/"
