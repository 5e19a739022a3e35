"""Keeps the step counters beside SageMaker's checkpoints, in smdebug's `metadata.json`."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from tevent._session.counters import GLOBAL, TRAIN_STEP, counters_at, counters_of_state
from tevent._session.listener import Listener
from tevent._session.session import Session
from tevent._store.format import FOLDERS
from tevent._warnings import warn_safely
from tevent.config._json_file import read_json_document
from tevent.config._modes import ALLOWED_MODE_NAMES
from tevent.config._sagemaker import CHECKPOINT_CONFIG_FILE_PATH_ENV_VAR
from tevent.exceptions import SMDebugValueError

DEFAULT_CONFIG_PATH = "/opt/ml/input/config/checkpointconfig.json"
_METADATA = "metadata.json"
_ITERATIONS = "training-iterations"  # a key that smdebug lacks, and ignores


def find_checkpoints(run_root: str, tensorboard_dir: str | None) -> Checkpoints | None:
    """None unless a checkpoint configuration exists."""
    path = os.environ.get(CHECKPOINT_CONFIG_FILE_PATH_ENV_VAR) or DEFAULT_CONFIG_PATH
    if not os.path.isfile(path):
        return None
    folder = read_json_document(path).get("LocalPath")
    if not isinstance(folder, str) or not folder.strip():
        raise SMDebugValueError(
            f"{path}: LocalPath must name the checkpoints' folder, not {folder!r}"
        )
    return Checkpoints(
        Path(os.path.abspath(os.path.expanduser(folder.strip()))), run_root, tensorboard_dir
    )


def _counters_of(record: dict[str, Any]) -> dict[str, int]:
    step, mode_steps = record["latest-global-step-seen"], record["latest-mode-step"]
    state = {"step": step, "mode_steps": mode_steps, TRAIN_STEP: record.get(_ITERATIONS)}
    return counters_of_state(state)


def _record_of(counters: dict[str, int]) -> dict[str, Any]:
    """It has the number of iterations only where the steps do not tell it."""
    step = counters[GLOBAL]
    mode_steps = {mode: n for mode, n in counters.items() if n >= 0 and mode != TRAIN_STEP}
    record = {"latest-global-step-seen": step, "latest-mode-step": mode_steps}
    if counters_at(step, mode_steps)[TRAIN_STEP] != counters[TRAIN_STEP]:
        record[_ITERATIONS] = counters[TRAIN_STEP]
    return record


class Checkpoints(Listener):
    def __init__(self, folder: Path, run_root: str, tensorboard_dir: str | None) -> None:
        # These change all the time, and are no checkpoints.
        self._ignored = {os.path.join(run_root, path.partition("/")[0]) for path in FOLDERS}
        if tensorboard_dir:
            self._ignored |= {
                os.path.abspath(os.path.join(tensorboard_dir, mode)) for mode in ALLOWED_MODE_NAMES
            }
        self._folder, self._file = folder, folder / _METADATA
        self._records: list[dict[str, Any]] | None = []
        """None if the file is not ours to write."""
        self.counters: dict[str, int] | None = None
        """At the latest checkpoint that an earlier job made."""
        self._training_run = 0
        try:
            self._records = json.loads(self._file.read_bytes())
            if not isinstance(self._records, list):
                raise TypeError("it is not a list")
            if self._records:
                latest = max(reversed(self._records), key=lambda r: _counters_of(r)[GLOBAL])
                self.counters, self._training_run = _counters_of(latest), latest["training-run"] + 1
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError) as error:
            self._records = None
            warn_safely(f"{self._file} holds no step records, so it is left alone: {error!r}")
        self._seen = self._survey()

    def _survey(self) -> dict[str, tuple[int, int]]:
        files = {}
        for parent, folders, names in os.walk(self._folder):
            folders[:] = [
                name for name in folders if os.path.join(parent, name) not in self._ignored
            ]
            for name in names:
                if not (name.startswith(_METADATA) or "sagemaker-uploaded" in name):
                    with contextlib.suppress(OSError):
                        status = os.stat(path := os.path.join(parent, name))
                        files[path] = status.st_size, status.st_mtime_ns
        return files

    def attach(self, session: Session) -> None:
        self._session, session.needs_every_step = session, True
        session.listen(self)
        if self.counters:
            session.clock.counters_loaded(self.counters)

    def any_step_ending(self) -> None:
        """Adds a record if a checkpoint was written during the step."""
        if self._records is None or self._session.attempt.rank.index:
            return
        earlier, self._seen = self._seen, self._survey()
        if self._seen.items() <= earlier.items():  # pruning old checkpoints makes no new one
            return
        self._records.append(
            {
                "training-run": self._training_run,
                "latest-global-step-saved": self._session.last_saved_step,
                **_record_of(self._session.clock.counters),
            }
        )
        staged = self._file.with_name(f"{_METADATA}.{os.getpid()}")
        try:
            staged.write_text(json.dumps(self._records))
            staged.replace(self._file)
        except OSError as error:
            self._records = None
            warn_safely(f"cannot keep the step beside the checkpoints in {self._folder}: {error}")
