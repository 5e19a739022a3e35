"""Makes runs of up to a hundred million rows in minutes.

A hook records the first few steps. Their rows are then repeated with later steps, and stored and
summarised by the code that a hook's merge uses.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

import tevent
from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.format import EVENTS, EventFile, head_path
from tevent._store.parquet.columns import with_column
from tevent._store.parquet.event_files import write_events
from tevent._store.read.catalog import list_event_files
from tevent._store.read.summaries import is_worth_summarising
from tevent._store.write.summarising import summarise

_FLUSH_STEPS = 4
_STEP_MICROSECONDS = 500_000


def name_of(number: int) -> str:
    return f"model.layers.{number // 8}.part{number % 8}.weight"


def make_run(out_dir: str, names: int, files: int, steps_per_file: int) -> None:
    """Each step has a loss and `names - 1` tensors. The run looks as if it were still going on."""
    rng, recorded_steps = np.random.default_rng(0), 15 * _FLUSH_STEPS
    every_step = tevent.SaveConfig(save_interval=1)
    with tevent.Hook(out_dir, False, None, False, tevent.ReductionConfig(), every_step) as hook:
        for step in range(recorded_steps):
            hook.begin_step()
            hook.save_scalar("loss", 1 / (1 + step))
            for number, values in enumerate(rng.standard_normal((names - 1, 64), np.float32)):
                hook.save_tensor(name_of(number), values)
    trial, folder = tevent.create_trial(out_dir), RunFolder(out_dir)
    template, (writer,) = trial.events().combine_chunks(), trial._run.writers.values()
    folder.remove(file.path for file in list_event_files(folder))

    def flushes(first: int) -> Iterator[pa.Table]:
        for step in range(first, first + steps_per_file, _FLUSH_STEPS):
            rows = template.slice(step % recorded_steps * names, _FLUSH_STEPS * names)
            rows = rows.take(np.arange(len(rows)))  # a slice would count with all of its buffers
            seqs = step * names + np.arange(len(rows))
            columns = dict.fromkeys(("step", "mode_step", "train_step"), pa.array(seqs // names))
            time = rows["time"].cast(pa.int64()).to_numpy() + seqs // names * _STEP_MICROSECONDS
            columns |= {"seq": pa.array(seqs), "time": pa.array(time, rows["time"].type)}
            for name, column in columns.items():
                rows = with_column(rows, name, column)
            yield rows

    id, unsummarised = writer.start.writer, []
    for first in range(0, files * steps_per_file, steps_per_file):
        end = first + steps_per_file
        file = EventFile(EVENTS, id, first * names, end * names - 1)
        record = records.FileRecord(end - 1, {"GLOBAL": end - 1, "train_step": end})
        folder.publish(file.path, lambda sink: write_events(sink, flushes(first), record, None))  # noqa: B023
        unsummarised.append(file)
        if is_worth_summarising(unsummarised):
            summarise(folder, id)
            unsummarised.clear()
    # A head that is never overdue, so that a refresh has to look.
    head = dataclasses.replace(writer.head, status="running", process={}, heartbeat_seconds=1e6)
    head = dataclasses.replace(
        head, last_seq=file.last_seq, merged=file.seqs, live_files=[], **vars(record)
    )
    folder.publish(head_path(id, 10**6), records.encode(head))
