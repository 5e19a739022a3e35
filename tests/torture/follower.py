"""Reads a run all the while it is written, through one trial and as plain Parquet."""

import contextlib
import math
import random
import threading
import time

import tevent
from tests.torture.rows import (
    COLUMNS,
    NAMES,
    checked_rows,
    gaps,
    has_nan,
    is_value_of,
    of_losses,
    plain_table,
    some,
    warnings_heard,
)
from tevent.exceptions import (
    DamagedRunError,
    RunNotFound,
    SMDebugError,
    StoreUnavailable,
    TensorUnavailableForStep,
)


class Follower:
    def __init__(self, url, store, ledger, seed, tally):
        self._url, self._store, self._is_harmed = url, store, ledger.is_harmed
        self._ledger = ledger
        self._rng, self._tally = random.Random(seed), tally
        self._trial, self._error, self._was_warned = None, None, False
        self._restarts, self._restarts_begun = [], 0
        self._moves = 0
        """Odd while the folder is away."""
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def expect_restart(self, step):
        """From that step on, rows may go between two queries."""
        self._restarts.append(step)

    def note_restart_is_over(self):
        self._restarts_begun = len(self._restarts)

    @contextlib.contextmanager
    def outage(self):
        self._moves += 1
        yield
        self._moves += 1

    def stop(self):
        self._stop.set()
        self._thread.join()
        if self._error:
            raise AssertionError(f"the live reader: {self._error}") from self._error

    def _follow(self):
        try:
            while not self._stop.is_set():
                began = time.monotonic()
                self._read_trial()
                self._read_plainly()
                self._stop.wait(time.monotonic() - began)  # or it would starve the jobs
        except BaseException as error:
            self._error = error

    def _read_trial(self):
        moves, begun = self._moves, self._restarts_begun

        def met_outage():
            return moves % 2 or moves != self._moves

        def is_settled(step):
            return step < min(self._restarts[begun:], default=math.inf)

        with warnings_heard() as heard:
            try:
                self._look(is_settled, heard)
            except (RunNotFound, StoreUnavailable, DamagedRunError):
                if not met_outage():
                    raise
        heard = of_losses(heard)
        self._was_warned |= self._is_harmed and bool(heard and self._trial)  # it warns only once
        assert self._is_harmed or met_outage() or not heard, f"false warnings: {heard}"

    def _look(self, is_settled, heard):
        trial = self._trial = self._trial or tevent.create_trial(
            self._url, storage_options=self._store.for_readers
        )
        trial.dynamic_refresh = True
        steps = trial.steps()
        trial.dynamic_refresh = False
        rows = checked_rows([trial.events(columns=COLUMNS)], "the trial")
        lacking = self._ledger.unexplained(r for r in gaps(rows, steps) if is_settled(r.step))
        name = self._rng.choice(NAMES)
        if self._ledger.may_be_thinned and any(row.name == name for row in rows):
            self._check_series(trial, name, rows, is_settled, heard)
        assert of_losses(heard) or self._was_warned or not lacking, f"silent gaps: {some(lacking)}"
        ordered = sorted(rows)
        for row in [*ordered[-1:], *self._rng.sample(ordered, min(len(rows), 1))]:
            try:
                value = trial.tensor(row.name).value(row.step)
            except SMDebugError as error:
                is_lost = self._is_harmed and isinstance(error, DamagedRunError)
                is_gone = isinstance(error, TensorUnavailableForStep) and "retention" in str(error)
                if is_gone and self._ledger.may_lack_value(row):
                    self._tally["live reads of values that had gone"] += 1
                elif is_settled(row.step) and not is_lost:
                    raise
            else:
                is_right = is_value_of(row, value)
                assert is_right or not is_settled(row.step), f"a wrong value for {row}"
        self._tally["live reads"] += 1
        if trial.status == "finished":  # such a trial looks no more, but the run may be resumed
            self._trial, self._was_warned = None, False

    def _check_series(self, trial, name, rows, is_settled, heard):
        """It comes after `rows` were read, so more of them may have gone by now."""
        own = {row.step: row for row in rows if row.name == name and is_settled(row.step)}
        if not own:
            return
        steps, lives = trial.tensor(name).series("min")
        assert len(set(steps)) == len(steps), f"the series of {name} has steps twice"
        for step, life in zip(steps.tolist(), lives.tolist(), strict=True):
            is_right = step not in own or not is_settled(step) or has_nan(own[step])
            assert is_right or own[step].life == life, f"a wrong series at {own[step]}"
        ended = set(trial.steps()) - set(steps.tolist())
        lacking = self._ledger.unexplained(own[s] for s in ended & own.keys() if is_settled(s))
        is_warned = of_losses(heard) or self._was_warned
        assert is_warned or not lacking, f"silent gaps in a series: {some(lacking)}"

    def _read_plainly(self):
        fs, ledger = self._store.fs, self._ledger
        was_raced = ledger.was_raced
        with contextlib.suppress(FileNotFoundError):  # which no engine passes over in silence
            paths = fs.ls(f"{self._url}/events", detail=False)
            tables = [plain_table(fs, path) for path in paths]
            ledger.check_for_doubles(tables, was_raced or ledger.was_raced)
            self._tally["live plain reads"] += 1
