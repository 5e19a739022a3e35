"""Builds the data frames, on the driver."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from numpy.typing import NDArray
from pyspark.errors import ParseException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import DataType, StructType

from tevent._store.format import STATE
from tevent._store.read.reader import ALL_STEPS
from tevent.config._patterns import checked_patterns
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.spark import _diagnosis, _tasks
from tevent.spark._events import check_session, event_rows, parallelism
from tevent.spark._reading import Selection
from tevent.spark._stores import Runs, StorageOptions, Store, named_runs
from tevent.trials.trial import step_list

Patterns = str | Iterable[str] | None
Steps = int | Iterable[int] | None


def events(
    spark: SparkSession, runs: Runs, *, steps: Steps = None, storage_options: StorageOptions = None
) -> DataFrame:
    """Returns the event rows of some runs as a data frame.

    They are the rows that `Trial.events()` gives at this moment, after a column `run`.

    Args:
        spark: The session.
        runs: A path or URL, a list of them, or a dict of them by the name that `run` is to hold.
        steps: The global step or steps to read. By default, all. Through fsspec this reads less
            than a later `where` does.
        storage_options: Options for fsspec, which travel to the executors.

    Example:
        >>> events(spark, ["runs/a", "runs/b"]).groupBy("run", "name").max("abs_max")
        DataFrame[run: string, name: string, max(abs_max): double]
    """
    named, (bounds, is_chosen) = named_runs(runs, storage_options), _chosen_steps(steps)
    rows = event_rows(spark, named, Selection(bounds))
    return rows if is_chosen is None else rows.where(is_chosen)


def tensors(
    spark: SparkSession,
    runs: Runs,
    regex: Patterns = None,
    steps: Steps = None,
    *,
    partitions: int | None = None,
    storage_options: StorageOptions = None,
) -> DataFrame:
    """Returns a data frame with one row for each chunk of each kept numeric tensor.

    `values` holds doubles, from element `offset` of the flattened tensor on. For complex numbers
    they are the real parts, beside `imaginary`. For 64-bit integers, `integers` has them exactly.

    Args:
        spark: The session.
        runs: As for `events`.
        regex: A pattern, or several, that names must match. It applies before any value is read.
        steps: The global step or steps to read. By default, all.
        partitions: The number of tasks. By default, twice Spark's default parallelism.
        storage_options: Options for fsspec, which travel to the executors.

    Example:
        >>> tensors(spark, "runs/a", regex="weight", steps=0).select("name", "offset")
        DataFrame[name: string, offset: bigint]
    """
    named = named_runs(runs, storage_options)
    kept = _kept(spark, named, regex, steps, partitions)
    return _mapped(kept, named, _tasks.chunks, from_arrow_schema(_tasks.CHUNK_SCHEMA))


def map_tensors(
    spark: SparkSession,
    runs: Runs,
    fn: Callable[[NDArray[Any]], Any],
    schema: str | DataType,
    regex: Patterns = None,
    steps: Steps = None,
    *,
    partitions: int | None = None,
    storage_options: StorageOptions = None,
) -> DataFrame:
    """Returns a data frame with one row for each kept numeric tensor, and what `fn` makes of it.

    Args:
        spark: The session.
        runs: As for `events`.
        fn: Runs on the executors. It takes a NumPy array, and returns a tuple or a dict that fits
            `schema`, or for one column just its value.
        schema: The columns of that result, as in "rank int, norm double". A bare type such as
            "double" makes the column `value`.
        regex: A pattern, or several, that names must match.
        steps: The global step or steps to read. By default, all.
        partitions: The number of tasks. By default, twice Spark's default parallelism.
        storage_options: Options for fsspec, which travel to the executors.

    Example:
        >>> map_tensors(spark, "runs/a", np.linalg.norm, "norm double").select("step", "norm")
        DataFrame[step: bigint, norm: double]
    """
    if not callable(fn):
        raise SMDebugTypeError(f"fn must be a function of one NumPy array, not {fn!r}")
    named = named_runs(runs, storage_options)
    kept, results = _kept(spark, named, regex, steps, partitions), _result_columns(schema)
    apply = functools.partial(_tasks.apply, fn, to_arrow_schema(results))
    return _mapped(kept, named, apply, results)


def diagnose(
    spark: SparkSession,
    runs: Runs,
    *,
    ignore: Patterns = None,
    partitions: int | None = None,
    storage_options: StorageOptions = None,
) -> DataFrame:
    """Returns what `tevent.diagnose` finds in each run. The executors open and read the runs.

    The frame has a row for each finding, and one for each run that has none. Its `verdict` is
    `fired`, `failed`, `unchecked` or `healthy`. A run that is missing, damaged or too bare is never
    healthy, and `reason` says why. Each action diagnoses anew, unless the frame is cached.

    Args:
        spark: The session.
        runs: As for `events`.
        ignore: Patterns of names to pass over, as for `tevent.diagnose`.
        partitions: The number of tasks. By default, twice Spark's default parallelism.
        storage_options: Options for fsspec, which travel to the executors.

    Example:
        >>> diagnose(spark, ["runs/a", "runs/b"]).select("run", "verdict", "kind", "step")
        DataFrame[run: string, verdict: string, kind: string, step: bigint]
    """
    stores = [
        (name, run.for_executors()) for name, run in named_runs(runs, storage_options).items()
    ]
    patterns = None if ignore is None else checked_patterns(ignore)
    numbers = min(len(stores), _task_count(spark, partitions))
    return spark.range(len(stores), numPartitions=numbers).mapInArrow(
        functools.partial(_diagnosis.diagnose_each, stores, patterns),
        from_arrow_schema(_diagnosis.SCHEMA),
    )


def _task_count(spark: SparkSession, partitions: int | None) -> int:
    check_session(spark)
    if partitions is not None and not (isinstance(partitions, int) and partitions > 0):
        raise SMDebugValueError(f"partitions must be a whole number above 0, not {partitions!r}")
    return partitions or 2 * parallelism(spark)


def _kept(
    spark: SparkSession,
    runs: dict[str, Store],
    regex: Patterns,
    steps: Steps,
    partitions: int | None,
) -> DataFrame:
    """The chosen event rows, spread evenly over tasks: one small file may point at many bytes."""
    count, (bounds, is_chosen) = _task_count(spark, partitions), _chosen_steps(steps)
    patterns = None if regex is None else checked_patterns(regex)
    has_value = F.col("data").isNotNull() | F.col("blob").isNotNull()
    is_numeric_tensor = (F.col("dtype") != "string") & (F.col("kind") != STATE)
    rows = event_rows(spark, runs, Selection(bounds, patterns), [*_tasks.INPUT_COLUMNS, "blob"])
    rows = rows.where(has_value & is_numeric_tensor)
    if is_chosen is not None:
        rows = rows.where(is_chosen)
    rows = rows.select(*_tasks.INPUT_COLUMNS)
    if patterns is not None:
        rows = rows.mapInArrow(functools.partial(_tasks.keep_matching, patterns), rows.schema)
    return rows.repartition(count)


def _chosen_steps(steps: Steps) -> tuple[tuple[float, float], Column | None]:
    """The least and the greatest of the steps, and a test for them."""
    if steps is None:
        return ALL_STEPS, None
    step = F.col("step")
    if isinstance(steps, range) and steps:
        low, high = sorted((steps[0], steps[-1]))
        return (low, high), step.between(low, high) & ((step - low) % steps.step == 0)
    listed = step_list(steps)
    return (min(listed, default=0), max(listed, default=-1)), step.isin(listed)


def _mapped(
    kept: DataFrame, runs: dict[str, Store], results_of: Callable[..., Any], results: StructType
) -> DataFrame:
    """The key columns of each kept row, followed by each result that `results_of` yields for it."""
    stores = {name: run.for_executors() for name, run in runs.items()}
    task = functools.partial(_tasks.for_each_tensor, stores, results_of, to_arrow_schema(results))
    keys = [kept.schema[name] for name in _tasks.KEY_COLUMNS]
    return kept.mapInArrow(task, StructType([*keys, *results]))


def _result_columns(schema: str | DataType) -> StructType:
    try:
        parsed = DataType.fromDDL(schema) if isinstance(schema, str) else schema
    except ParseException as error:
        cause = str(error).strip().splitlines()[0]
        raise SMDebugValueError(f"schema {schema!r} is not like 'norm double': {cause}") from None
    if not isinstance(parsed, DataType):
        raise SMDebugTypeError(f"schema is a string like 'norm double' or a type, not {schema!r}")
    results = parsed if isinstance(parsed, StructType) else StructType().add("value", parsed)
    taken = set(_tasks.KEY_COLUMNS)
    for name in results.names:
        if name.lower() in taken:
            raise SMDebugValueError(
                f"the result has a column {name!r} already; rename it in schema"
            )
        taken.add(name.lower())
    return results
