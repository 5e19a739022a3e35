"""What a retention may take from a run. It goes by the manual, and uses none of tevent's own
selection."""

import collections
import contextlib
import functools
import json
import re
import time
from unittest import mock

import numpy as np
import pyarrow.compute as pc

import tevent
from tests.torture.jobs import SHORTEST_WINDOW, SUMMARY_FILES
from tests.torture.ledger import Ledger
from tests.torture.rows import (
    COLUMNS,
    checked_rows,
    content,
    has_nan,
    some,
    warnings_heard,
)
from tevent._store.read import summaries
from tevent.trials.trial import run_of

_ROW_FILE = re.compile(r".*/(\w+)/(\w{16})-(\d+)-(\d+)(?:-v\d+)?(?:-r(\d+))?\.parquet")
_ROUNDING = 1e-6  # by which stored statistics may tie where the exact ones do not


@functools.cache
def _statistics(row):
    values = content(row).astype(float)
    found = np.array([f(values[np.isfinite(values)]) for f in (np.max, np.mean, np.std)])
    return np.concatenate([found, -found])


class ThinnedLedger(Ledger):
    may_be_thinned = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.asked = []
        """Every retention that a job or a compaction has been given."""
        self.steps_begun = []
        """For each life, a function that gives its steps with the times before their rows."""
        self._absent, self._valueless, self._abandoned = set(), set(), set()
        self._last_time = 0.0
        """Of any row so far."""

    # What the run says has gone. Each answer also holds for whatever was read before it.

    def _records(self):
        fs, folder = self._store.fs, f"{self._url}/meta/compactions"
        while True:
            with contextlib.suppress(FileNotFoundError):  # also while the whole run is away
                parts = fs.ls(f"{self._url}/meta", detail=False)
                if not any(part.endswith("/compactions") for part in parts):
                    return []
                # A listing may miss both a record and its successor.
                paths = fs.ls(folder, detail=False) or fs.ls(folder, detail=False)
                return [json.loads(text) for text in map(fs.cat_file, paths) if text]
            time.sleep(0.01)

    def unexplained(self, lacking):
        lacking = set(lacking)
        if not lacking or not any({"age", "size"} & each.keys() for each in self.asked):
            return lacking
        records = self._records()
        window = max([SHORTEST_WINDOW, *(record["window"] for record in records)])
        thinned = [span for record in records for span in record["thinned"]]
        return {
            row
            for row in lacking
            if row.name == "single"
            or has_nan(row)
            or row.step % window == 0
            or not any(first <= row.step <= last for first, last in thinned)
        }

    def may_lack_value(self, row):
        is_said = any(row.step < record["values_before"] for record in self._records())
        return (is_said and row.name != "single") or not self.unexplained([row])

    # What was asked for

    def _are_too_recent(self, rows, for_values):
        begun = [dict(steps()) for steps in self.steps_begun]
        latest = max([self._last_time, *(at for times in begun for at in times.values())])

        def is_old(row, retention):
            later = max(max(times, default=-1) for times in begun[row.life :]) - row.step
            age = latest - begun[row.life][row.step]
            return (
                ("size" in retention and later > 0)
                or (age >= retention.get("age", np.inf) and later > 0)
                or (for_values and later >= retention.get("value_steps", np.inf))
            )

        return {row for row in rows if not any(is_old(row, each) for each in self.asked)}

    def _rows_with_values(self, table):
        kept = checked_rows([_with_values(table)], "the trial")
        if len(table):
            self._last_time = max(self._last_time, pc.max(table["time"]).as_py().timestamp())
        new = self.shown - kept - self._valueless
        before = max((record["values_before"] for record in self._records()), default=0)
        wrong = {row for row in new if row.name == "single" or row.step >= before}
        wrong |= self._are_too_recent(new, for_values=True)
        assert not wrong, f"values have gone that were to stay: {some(wrong)}"
        self._valueless |= new
        self._tally["values that went"] += len(new)
        return kept

    def _files(self):
        """Without those that a waiting replacement stands for."""
        files = super()._files()
        names = {path: m.groups() for path in files if (m := _ROW_FILE.fullmatch(path))}
        for folder, writer, first, last, revision in names.values():
            if folder == "live" and revision:
                for path, (_, other, begin, end, lower) in names.items():
                    is_within = other == writer and first <= begin and end <= last
                    if is_within and int(lower or 0) < int(revision):
                        files.pop(path, None)
        return files

    def _check_absent(self, absent, stored):
        new = absent - self._absent
        wrong = self.unexplained(new) | self._are_too_recent(new, for_values=False)
        assert not wrong, f"rows have gone that were to stay: {some(wrong)}"
        wrong = new & self._abandoned
        assert not wrong, f"abandoned rows have gone: {some(wrong)}"
        # A row goes only for others of its window that reach as far, and that counted just now.
        window = max([SHORTEST_WINDOW, *(record["window"] for record in self._records())])
        reach = collections.defaultdict(list)
        for row in stored - self._abandoned if new else ():
            reach[row.name, row.step // window].append(_statistics(row))
        for row in new:
            others = np.max(reach[row.name, row.step // window] or [[-np.inf]], axis=0)
            slack = _ROUNDING * (1 + row.life)
            assert (others + slack >= _statistics(row)).all(), f"the extreme {row} has gone"
        self._absent |= new
        self._abandoned = {row for row in stored if self.is_abandoned(row.life, row.step)}
        self._tally["rows that went"] += len(new)
        self._tally["rows that stayed"] += len(stored) * bool(new)

    def check(self, **options):
        with mock.patch.object(summaries, "SUMMARY_FILES", SUMMARY_FILES):
            super().check(**options)
            with warnings_heard():
                self._check_summaries()

    def _check_summaries(self):
        first = self._rng.choice(self.steps or [0])
        trials = [tevent.create_trial(self._url, storage_options=self._store.direct) for _ in "ab"]
        if not run_of(trials[0]).reader.summaries():
            return
        run_of(trials[1]).reader.summaries = dict

        def answers(trial):
            trial.dynamic_refresh = False
            reader, names = run_of(trial).reader, trial.tensor_names()
            stretch = checked_rows([reader.table(COLUMNS, steps=(first, first + 5))], "a stretch")
            series = [[a.tobytes() for a in trial.tensor(n).series("max")] for n in names]
            return trial.steps(), names, stretch, series, [trial.tensor(n).steps() for n in names]

        assert answers(trials[0]) == answers(trials[1]), "summaries change the answers"
        self._tally["comparisons with and without summaries"] += 1


def _with_values(table):
    return table.filter(pc.or_(table["data"].is_valid(), table["blob_parts"].is_valid()))
