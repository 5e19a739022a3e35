"""Builds the frame of some runs' event rows, on the driver."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from tevent._store.format import EVENTS_SCHEMA
from tevent._store.read.inventory import Inventory, take_inventory
from tevent._store.read.reader import RunReader
from tevent.exceptions import SMDebugError, SMDebugTypeError, StoreUnavailable
from tevent.spark import _hadoop
from tevent.spark._reading import FIRST_COLUMNS, PLACE, LateColumn, Piece, Pieces, Selection, scan
from tevent.spark._stores import Store
from tevent.trials._polling import wait_for_run

_EVENTS = from_arrow_schema(pa.schema(field.with_nullable(True) for field in EVENTS_SCHEMA))
_WRITERS = pa.schema([("writer", pa.string()), ("run", pa.string()), ("hidden_from", pa.int64())])
_OPENING_THREADS = 16
_TASK_BYTES = 128 << 20
_REQUEST_BYTES = 1 << 20  # what could be read in the time that opening a file takes


def check_session(spark: object) -> None:
    if not hasattr(spark, "createDataFrame"):
        raise SMDebugTypeError(f"the first argument must be a SparkSession, not {spark!r}")


def parallelism(spark: SparkSession) -> int:
    try:
        return int(spark.sparkContext.defaultParallelism)
    except (AttributeError, NotImplementedError):  # Spark Connect
        return int(spark.conf.get("spark.sql.shuffle.partitions"))


def event_rows(
    spark: SparkSession,
    runs: Mapping[str, Store],
    selection: Selection,
    columns: Sequence[str] | None = None,
) -> DataFrame:
    """`run` and these columns, for at least the selected rows. Without `columns` it has them all,
    and reads those that a query uses."""
    check_session(spark)
    names = EVENTS_SCHEMA.names if columns is None else [c for c in columns if c != "run"]
    # A scan for each run would take long to plan. So runs share one, and are told apart by their
    # writers. Copies of a run have the same writers, so the nth copy goes into the nth scan.
    scans: dict[int, dict[str, tuple[Inventory, str]]] = defaultdict(dict)
    next_scan: dict[str, int] = {}  # by writer
    late: list[Piece] = []
    whole: list[Piece] = []
    for (run, store), (inventory, url) in zip(runs.items(), _opened(spark, runs), strict=True):
        hidden_from = inventory.hidden_from
        whole += [Piece(run, s, s.size, hidden_from[s.writer]) for s in inventory.spans]
        if url:
            number = max((next_scan.get(writer, 0) for writer in hidden_from), default=0)
            next_scan.update(dict.fromkeys(hidden_from, number + 1))
            scans[number][run] = inventory, url
        else:
            # PySpark 4.0 has no Arrow UDFs, and a run in memory would travel with each of them.
            is_late = columns is None and hasattr(F, "arrow_udf") and not store.is_in_memory
            pieces = [Piece(run, f, n, hidden_from[f.writer]) for f, n in inventory.files.items()]
            (late if is_late else whole).extend(pieces)
    frames = [frame for some in scans.values() for frame in _through_hadoop(spark, some)]
    if whole:
        frames.append(_scan(spark, whole, _packed(whole, runs), selection, _schema(names)))
    if late:
        frames.append(_with_late_columns(spark, late, _packed(late, runs), selection))
    frames = frames or [spark.createDataFrame([], from_arrow_schema(_schema(names)))]
    return functools.reduce(DataFrame.union, (frame.select("run", *names) for frame in frames))


def _opened(spark: SparkSession, runs: Mapping[str, Store]) -> list[tuple[Inventory, str | None]]:
    """Each run's inventory, and its URL for Hadoop if it has one."""
    hadoop = _hadoop.Hadoop(spark)

    def open_run(store: Store) -> tuple[Inventory, str | None]:
        reader = RunReader(folder := store.open())
        try:
            wait_for_run(reader, timeout=0)
        except SMDebugError:
            raise
        except Exception as error:  # the search for a similar path asks the store directly
            raise StoreUnavailable(f"cannot read {folder.url}: {folder.describe(error)}") from None
        inventory = take_inventory(reader.roster)
        return inventory, hadoop.url_of(folder, inventory)

    first, *others = runs.values()
    opened = [open_run(first)]  # alone, so that the others find its connections
    with ThreadPoolExecutor(_OPENING_THREADS, "open-run") as threads:
        return opened + list(threads.map(open_run, others))


def _through_hadoop(
    spark: SparkSession, runs: Mapping[str, tuple[Inventory, str]]
) -> list[DataFrame]:
    """The rows in the files of runs that have no writer in common."""
    writers, urls = [], []
    for run, (inventory, url) in runs.items():
        urls += [f"{url}/{file.path}" for file in inventory.files]
        for writer, step in inventory.hidden_from.items():
            writers.append({"writer": writer, "run": run, "hidden_from": step})
    if not urls:
        return []
    return [
        functools.reduce(DataFrame.union, _hadoop.scans(spark, urls, _EVENTS))
        .join(F.broadcast(spark.createDataFrame(pa.Table.from_pylist(writers, _WRITERS))), "writer")
        .where("hidden_from is null or step < hidden_from")
    ]


def _schema(columns: Sequence[str]) -> pa.Schema:
    fields = (EVENTS_SCHEMA.field(name).with_nullable(True) for name in columns)
    return pa.schema([("run", pa.string()), *fields])


def _packed(pieces: list[Piece], runs: Mapping[str, Store]) -> bytes:
    needed = dict.fromkeys(piece.run for piece in pieces)
    return Pieces(pieces, {run: runs[run].for_executors() for run in needed}).packed()


def _scan(
    spark: SparkSession,
    pieces: list[Piece],
    packed: bytes,
    selection: Selection,
    schema: pa.Schema,
) -> DataFrame:
    """Small pieces share a task, as long as every core gets one."""
    costs = [piece.size + _REQUEST_BYTES for piece in pieces]
    most = min(_TASK_BYTES, sum(costs) / parallelism(spark))
    tasks, start, total = [], 0, 0
    for end, cost in enumerate(costs, 1):
        total += cost
        if total >= most or end == len(costs):
            tasks.append(range(start, end))
            start, total = end, 0
    task = functools.partial(scan, packed, tasks, selection, schema)
    numbers = spark.range(len(tasks), numPartitions=len(tasks))
    return numbers.mapInArrow(task, from_arrow_schema(schema))


def _with_late_columns(
    spark: SparkSession, pieces: list[Piece], packed: bytes, selection: Selection
) -> DataFrame:
    schema = pa.schema([*_schema(FIRST_COLUMNS), *((name, pa.int32()) for name in PLACE)])

    def column(name: str) -> Column:
        late = LateColumn(packed, EVENTS_SCHEMA.field(name))

        def fetch(piece: pa.Array, group: pa.Array, row: pa.Array) -> pa.Array:
            return late.at(piece, group, row)

        fetch.__name__ = f"fetch_{name}"  # for plans
        return F.arrow_udf(fetch, _EVENTS[name].dataType)(*PLACE).alias(name)

    others = (column(name) for name in _EVENTS.names if name not in FIRST_COLUMNS)
    return _scan(spark, pieces, packed, selection, schema).select("run", *FIRST_COLUMNS, *others)
