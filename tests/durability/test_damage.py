"""Damage costs its own rows, is named, and never gives a wrong answer."""

import json
import tracemalloc
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import tevent
from tests.fixtures import make_format_1
from tests.runs import every_step, record_steps, stored
from tevent._store import records
from tevent._store.format import EVENTS_SCHEMA, TENSORS_SCHEMA
from tevent._store.parquet.event_files import write_events
from tevent.cli import main
from tevent.exceptions import DamagedRunError

KEPT = ("frozen", "large", "half", "words")


def read_all(run):
    """Rows by identity, values (None where they raise), and all that was said."""
    values, errors = {}, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trial = tevent.create_trial(run)
        rows = {(row["writer"], row["seq"]): row for row in trial.events().to_pylist()}
        trial.collections()
        for key, row in rows.items():
            if row["name"] in KEPT:
                try:
                    tensor = trial.tensor(row["name"])
                    values[key] = tensor.value(row["step"], worker=row["worker"]).tobytes()
                except DamagedRunError as error:
                    errors.append(str(error))
    return rows, values, " ".join([*errors, *(str(warning.message) for warning in caught)])


def flipped(content, position, bit=0):
    changed = bytearray(content)
    changed[position] ^= 1 << bit
    return bytes(changed)


def started(run, attempt):
    """The id of rank 1's writer."""
    starts = (json.loads(file.read_bytes()) for file in run.glob("meta/starts/*"))
    return next(s["writer"] for s in starts if (s["rank"], s["attempt"]) == (1, attempt))


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "flipped": lambda content: flipped(content, 22 if content[:4] == b"PAR1" else 19, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("folder", "attempt"), [("live", 0), ("events", 1), ("meta/heads", 0), ("meta/starts", 1)]
)
def test_a_damaged_file_costs_only_its_own_rows(run, folder, attempt, damage):
    rows, values, _ = read_all(run)
    file = min(run.glob(f"{folder}/{started(run, attempt)}*"))
    own = pq.read_table(file).to_pylist() if file.suffix == ".parquet" else []
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    for row in own:
        del rows[row["writer"], row["seq"]]
    found_rows, found_values, said = read_all(run)
    assert found_rows == rows and file.name in said
    assert found_values == {key: value for key, value in values.items() if key in rows}
    assert file.name in " ".join(tevent.verify(run).problems)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_collections_record_costs_only_the_later_edits(out_dir, damage):
    with record_steps(every_step(out_dir), 1) as hook:
        hook.save_tensor("y", np.ones(2), "late")
    file = max(out_dir.glob("meta/collections/*"))
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    rows, _, said = read_all(out_dir)
    assert len(rows) == 2 and file.name in said
    assert file.name in " ".join(tevent.verify(out_dir).problems)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("damage", ["empty", "truncated", "middle"])
def test_damaged_values_raise(out_dir, rng, compression, damage):
    tensor = stored(out_dir, value := rng.random(5000), compression=compression)
    [file] = out_dir.glob("tensors/*")
    content = file.read_bytes()
    file.write_bytes(flipped(content, 20_000) if damage == "middle" else DAMAGE[damage](content))
    with pytest.raises(DamagedRunError, match=file.name):
        tensor.value(0)
    assert tensor.reduction_value(0, "max") == value.max()
    assert file.name in " ".join(tevent.verify(out_dir).problems)


@pytest.mark.slow
def test_after_any_flipped_bit_each_answer_is_right_or_reported(out_dir, rng):
    make_format_1.main(run := out_dir)
    rows, values, _ = read_all(run)
    files = sorted(path for path in run.rglob("*") if path.is_file() and path.stat().st_size)
    for _ in range(120):
        file = files[rng.integers(len(files))]
        content = file.read_bytes()
        flip = file.name, int(rng.integers(len(content))), int(rng.integers(8))
        file.write_bytes(flipped(content, *flip[1:]))
        found_rows, found_values, said = read_all(run)
        file.write_bytes(content)
        assert all(row == rows.get(key) for key, row in found_rows.items()), flip
        assert found_values.items() <= values.items(), flip
        if (len(found_rows), len(found_values)) != (len(rows), len(values)):
            assert file.name in said, flip


@pytest.mark.slow
@pytest.mark.parametrize("nearby", [b"\x18\trow_group", b"\x18\x05numel"])
def test_a_column_whose_repetition_is_flipped_in_the_footer_is_damage(run, nearby):
    rows, _, _ = read_all(run)
    content = (file := min(run.glob("events/*"))).read_bytes()
    file.write_bytes(flipped(content, content.index(nearby) - 1, 1))
    found, _, said = read_all(run)
    assert len(found) == len(rows) - 7 and file.name in said


def refused_without_allocating(read):
    tracemalloc.start()
    try:
        with pytest.raises(DamagedRunError, match="claims"):
            read()
        return tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("parts", [1, 4096])
def test_an_absurd_size_in_a_row_is_refused(out_dir, parts):
    stored(out_dir, np.ones(5000))
    [file] = out_dir.glob("events/*")
    [row] = pq.read_table(file).to_pylist()
    part = {**row["blob_parts"][0], "rows": 16}
    claimed = [{**part, "row_group": group} for group in range(parts)]
    row.update(numel=1 << 33, shape=[1 << 33], blob_parts=claimed)
    with pa.OSFile(str(file), "wb") as sink:
        table = pa.Table.from_pylist([row], EVENTS_SCHEMA)
        write_events(sink, [table], records.FileRecord(0, {}), None)
    tensor = tevent.create_trial(out_dir).tensor("x")
    assert refused_without_allocating(lambda: tensor.value(0))


def test_an_absurd_size_in_the_chunk_index_is_refused(out_dir):
    tensor = stored(out_dir, np.ones(5000))
    [file] = out_dir.glob("tensors/*")
    index = {"tevent.chunks": json.dumps([[[4, 1 << 40]]])}
    pq.write_table(pq.read_table(file).replace_schema_metadata(index), file)
    assert refused_without_allocating(lambda: tensor.value(0))


@pytest.mark.slow
def test_an_absurd_size_in_a_footer_is_refused(out_dir):
    tensor = stored(out_dir, np.ones(5000), compression="zstd")
    [file] = out_dir.glob("tensors/*")
    row = {"blob": "b", "dtype": "float64", "offset": 0, "data": bytes(20 << 20)}
    pq.write_table(pa.Table.from_pylist([row], TENSORS_SCHEMA), file, compression="zstd")
    assert refused_without_allocating(lambda: tensor.value(0))


@pytest.mark.filterwarnings("ignore::tevent.exceptions.TeventWarning")
@pytest.mark.parametrize("lost", ["firings", "records"])
def test_a_run_is_not_healthy_without_its_firings_or_a_writers_records(out_dir, lost):
    with record_steps(first := every_step(out_dir, rules="AllZero:tensor_regex=x"), 3):
        pass
    record_steps(every_step(out_dir, resume=True), 30).close()
    for file in out_dir.glob("meta/firings/*"):
        file.write_bytes(b"{") if lost == "firings" else file.unlink()
    for file in (
        out_dir.glob(f"meta/*/{first.session.attempt.writer.id}*") if lost == "records" else ()
    ):
        file.unlink()
    result = CliRunner().invoke(main, ["check", str(out_dir)])
    assert (
        result.exit_code == 2 and ("firings" if lost == "firings" else "no head") in result.output
    )
