"""Rewrites event files as a version of tevent with other columns would have written them."""

import pyarrow as pa
import pyarrow.parquet as pq

LATER = ["shard", "histogram", "extra"]
"""They stand for columns that were added after the run was stored."""


def _rewrite(files, change):
    assert files
    for file in files:
        table = change(pq.read_table(file, partitioning=None))
        pq.write_table(table.replace_schema_metadata(pq.read_metadata(file).metadata), file)


def drop_columns(files, names=LATER):
    _rewrite(files, lambda table: table.drop_columns(names))


def add_column(files):
    def marked(table):
        marks = [f"step {step}" for step in table["step"].to_pylist()]
        return table.add_column(0, "mark", pa.array(marks, pa.string()))

    _rewrite(files, marked)
