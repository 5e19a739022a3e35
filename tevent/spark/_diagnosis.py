"""Diagnoses runs on the executors, and turns what comes of each into rows."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from tevent._store.files.filesystems import sharing_clients
from tevent._store.records import FAILED, STALLED
from tevent.analysis._diagnosis.diagnosis import diagnose
from tevent.analysis._diagnosis.finding import Finding
from tevent.exceptions import TeventWarning
from tevent.rules._judgement import FIRED, HEALTHY, UNCHECKED
from tevent.spark._stores import Store
from tevent.trials import create_trial
from tevent.trials.trial import run_of

_TEXT, _NUMBER = pa.string(), pa.int64()
_OF_FINDING = {
    **dict.fromkeys(("kind", "message", "advice"), _TEXT),
    **dict.fromkeys(("step", "train_step"), _NUMBER),
    **dict.fromkeys(("tensor", "module", "worker"), _TEXT),
}
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("run", "verdict", "status", "reason"), _TEXT),
        "position": pa.int32(),
        **_OF_FINDING,
        "effects": pa.list_(_TEXT),
        "evidence": _TEXT,
    }
)


def diagnose_each(
    runs: Sequence[tuple[str, Store]],
    ignore: Sequence[str] | None,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """Yields at least one row for each run whose index is in the input's `id` column."""
    for batch in batches:
        for name, store in (runs[index] for index in batch["id"].to_pylist()):
            of_run, findings = _judged(store, ignore)
            found = [{"position": at, **_columns(each)} for at, each in enumerate(findings)]
            rows = [{"run": name, **of_run, **finding} for finding in found or [{}]]
            yield pa.RecordBatch.from_pylist(rows, SCHEMA)


def _judged(store: Store, ignore: Sequence[str] | None) -> tuple[dict[str, Any], list[Finding]]:
    status, findings, doubts = None, [], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TeventWarning)
        try:
            url, options = store.open().address
            with sharing_clients():
                trial = create_trial(url, storage_options=options, timeout=0)
            status = trial.status
            findings = diagnose(trial, ignore=ignore)
            status = run_of(trial).status
            # The diagnosis reads only some columns, and damage may lie in any.
            doubts += run_of(trial).lost_rows(thorough=True)
        except Exception as error:  # one run must not fail the others
            doubts.append(f"{type(error).__name__}: {error}")
    warned = [str(each.message) for each in caught if issubclass(each.category, TeventWarning)]
    doubts += [text for text in warned if not any(text.split(": ", 1)[-1] in d for d in doubts)]
    if findings:
        verdict = FIRED
    elif status in (FAILED, STALLED):
        verdict = FAILED
    else:
        verdict = UNCHECKED if doubts else HEALTHY
    reason = store.masked("; ".join(doubts)).encode(errors="replace").decode()
    return {"verdict": verdict, "status": status, "reason": reason or None}, findings


def _columns(finding: Finding) -> dict[str, Any]:
    return {
        **{name: getattr(finding, name) for name in _OF_FINDING},
        "effects": [effect.kind for effect in finding.effects],
        "evidence": json.dumps(finding.evidence),
    }
