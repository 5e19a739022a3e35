"""Plain Parquet readers on a released run, before and after today's code has written to it."""

import duckdb
import fastparquet
import pyarrow.parquet as pq
import pytest

import tevent
from tests.durability.jobs import as_rank, snapshot
from tests.durability.test_format_1_restarted import (
    MARKS,
    STEPS,
    assert_holds_the_released_rows,
    run,  # noqa: F401
)
from tests.runs import every_step

pytestmark = pytest.mark.slow

COLUMNS = ["writer", "seq", "attempt", "step", "mode_step", "name", "numel", "mean"]


def by_pyarrow(folder):
    return pq.read_table(folder, columns=COLUMNS).to_pylist()


def by_duckdb(folder):
    with duckdb.connect() as connection:
        rows = connection.read_parquet(f"{folder}/*.parquet").select(*COLUMNS).fetchall()
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows]


def by_fastparquet(folder):
    rows = []
    for path in folder.iterdir():
        with path.open("rb") as file:
            frame = fastparquet.ParquetFile(file).to_pandas(COLUMNS)
        rows += frame.astype(object).where(frame.notna(), None).to_dict("records")
    return rows


def in_order(rows):
    return sorted(rows, key=lambda row: (row["writer"], row["seq"]))


def assert_plain_readers_agree(folder, abandoned):
    table = tevent.create_trial(folder).events()
    expected = in_order(table.select(COLUMNS).to_pylist())
    for read in (by_pyarrow, by_duckdb, by_fastparquet):
        assert in_order(read(folder / "events")) == expected, read.__name__
    schemas = [pq.read_schema(file) for file in (folder / "events").iterdir()]
    assert all(schema.equals(schemas[0]) for schema in schemas)
    assert schemas[0].names == table.column_names
    assert len(by_pyarrow(folder / "abandoned")) == abandoned
    found = tevent.verify(folder)
    assert (found.problems, found.notes) == ([], [])


def test_verify_notes_the_rows_that_plain_readers_miss(run):  # noqa: F811
    before = snapshot(run)
    found = tevent.verify(run)
    assert found.ok and any("live/" in note for note in found.notes)
    assert snapshot(run) == before


def test_repair_makes_it_plain(run):  # noqa: F811
    assert tevent.repair(run).left == []
    assert_holds_the_released_rows(tevent.create_trial(run))
    assert_plain_readers_agree(run, abandoned=20)


@pytest.mark.parametrize(("first_step", "abandoned"), [(12, 20), (9, 36)])
def test_it_can_be_continued(run, first_step, abandoned):  # noqa: F811
    state = {"step": first_step - 1, "mode_steps": {"GLOBAL": first_step - 1}}
    hooks = []
    for rank in (0, 1):
        with as_rank(rank, 2):
            hooks.append(hook := every_step(run, include_workers="all", resume=True))
            hook.load_state_dict(state)
            for _ in range(2):
                hook.begin_step()
                hook.save_scalar("mark", 400.0 + hook.step)
    for hook in hooks:
        hook.close()

    trial, new = tevent.create_trial(run), [first_step, first_step + 1]
    kept = MARKS[: first_step - 6]
    assert (trial.status, trial.steps()) == ("finished", [s for s in STEPS if s < first_step] + new)
    assert trial.tensor("scalar/mark").series()[1].tolist() == kept + [400 + s for s in new]
    assert_holds_the_released_rows(trial, kept)
    assert_plain_readers_agree(run, abandoned)
