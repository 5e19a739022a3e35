"""Builds the data frames, on the driver."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray
from pyspark.errors import ParseException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import DataType, StructType

from tevent._store.files.folder import Location, RunFolder
from tevent._store.format import EVENTS_SCHEMA, STATE
from tevent._store.read.inventory import Inventory, take_inventory
from tevent._store.read.reader import RunReader
from tevent.config._patterns import checked_patterns
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.spark import _tasks
from tevent.trials._polling import wait_for_run
from tevent.trials.trial import step_list

Runs = Location | Iterable[Location] | Mapping[str, Location]
StorageOptions = Mapping[str, Any] | None
Patterns = str | Iterable[str] | None
Steps = int | Iterable[int] | None

_EVENTS = from_arrow_schema(EVENTS_SCHEMA)
_WRITERS = pa.schema([("writer", pa.string()), ("run", pa.string()), ("hidden_from", pa.int64())])
_GLOB_CHARACTER = re.compile(r"[][{}*?\\]")
_READ_OPTIONS = {
    "parquet.page.verify-checksum.enabled": "true",
    # Either would make a silent gap, so the session's settings are overridden.
    "ignoreCorruptFiles": "false",
    "ignoreMissingFiles": "false",
}


def events(spark: SparkSession, runs: Runs, *, storage_options: StorageOptions = None) -> DataFrame:
    """Returns the event rows of some runs as a data frame.

    They are the rows that `Trial.events()` gives at this moment, after a column `run`.

    Args:
        spark: The session.
        runs: A path or URL, a list of them, or a dict of them by the name that `run` is to hold.
        storage_options: Options for fsspec. Spark's own reader takes its settings from the session.

    Example:
        >>> events(spark, ["runs/a", "runs/b"]).groupBy("run", "name").max("abs_max")
        DataFrame[run: string, name: string, max(abs_max): double]
    """
    return _events(spark, _named_runs(runs, storage_options))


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
    named = _named_runs(runs, storage_options)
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
    named = _named_runs(runs, storage_options)
    kept, results = _kept(spark, named, regex, steps, partitions), _result_columns(schema)
    apply = functools.partial(_tasks.apply, fn, to_arrow_schema(results))
    return _mapped(kept, named, apply, results)


def _named_runs(runs: Any, storage_options: StorageOptions) -> dict[str, RunFolder]:
    """The folders of `Runs`, by the name that the `run` column gives each."""
    if isinstance(runs, Mapping):
        for name in runs:
            if not isinstance(name, str):
                raise SMDebugTypeError(f"a run's name must be a string, not {name!r}")
        named = {name: RunFolder(location, storage_options) for name, location in runs.items()}
    else:
        one = isinstance(runs, str | bytes) or not isinstance(runs, Iterable)
        folders = [RunFolder(location, storage_options) for location in ([runs] if one else runs)]
        urls = [folder.root if folder.is_local else folder.url.rstrip("/") for folder in folders]
        named = dict(zip(_names(urls), folders, strict=True))
    if not named:
        raise SMDebugValueError("runs is empty; give the path or URL of at least one run")
    return named


def _names(paths: list[str]) -> list[str]:
    """The last part of each path, or as many parts as tell it from the others."""
    for path, count in Counter(paths).items():
        if count > 1:
            raise SMDebugValueError(f"the run {path} is given {count} times")

    def endings(path: str) -> list[str]:
        parts = path.split("/")
        return ["/".join(parts[start:]) for start in reversed(range(len(parts)))]

    uses = Counter(ending for path in paths for ending in endings(path))
    return [next((e for e in endings(path) if uses[e] == 1), path) for path in paths]


def _events(spark: SparkSession, runs: dict[str, RunFolder]) -> DataFrame:
    if not hasattr(spark, "createDataFrame"):
        raise SMDebugTypeError(f"the first argument must be a SparkSession, not {spark!r}")
    # A scan for each run would take long to plan. So runs share one, and are told apart by their
    # writers. Copies of a run have the same writers, so the nth copy goes into the nth scan.
    scans: dict[int, dict[str, Inventory]] = defaultdict(dict)
    next_scan: dict[str, int] = {}  # by writer
    for name, folder in runs.items():
        reader = RunReader(folder)
        wait_for_run(reader, timeout=0)
        inventory = take_inventory(reader.roster)
        number = max((next_scan.get(writer, 0) for writer in inventory.hidden_from), default=0)
        next_scan.update(dict.fromkeys(inventory.hidden_from, number + 1))
        scans[number][name] = inventory
    return functools.reduce(DataFrame.union, (_frame(spark, runs, s) for s in scans.values()))


def _frame(
    spark: SparkSession, runs: dict[str, RunFolder], inventories: dict[str, Inventory]
) -> DataFrame:
    """The rows of runs that have no writer in common."""
    writers, urls, spans = [], [], []
    for name, inventory in inventories.items():
        folder = runs[name]
        # A local path needs its scheme, since Hadoop's default filesystem need not be local.
        url = f"file://{folder.root}" if folder.is_local else folder.address[0].rstrip("/")
        urls += [f"{url}/{file.path}" for file in inventory.files]
        spans += [(folder.address, span) for span in inventory.spans]
        for writer, step in inventory.hidden_from.items():
            writers.append({"writer": writer, "run": name, "hidden_from": step})
    frames = _scans(spark, urls)
    if spans:
        numbers = spark.range(len(spans), numPartitions=len(spans))
        frames.append(numbers.mapInArrow(functools.partial(_tasks.read_spans, spans), _EVENTS))
    return (
        functools.reduce(DataFrame.union, frames)
        .join(F.broadcast(spark.createDataFrame(pa.Table.from_pylist(writers, _WRITERS))), "writer")
        .where("hidden_from is null or step < hidden_from")
        .select("run", *_EVENTS.names)
    )


def _scans(spark: SparkSession, urls: list[str]) -> list[DataFrame]:
    """Frames that together read these files.

    Hadoop takes a path for a glob, so special characters are escaped. A glob cannot match a folder
    with a colon in its name, so such files are read without globbing.
    """
    patterns, unmatchable = [], []
    for url in urls:
        pattern = _GLOB_CHARACTER.sub(r"\\\g<0>", url)
        if pattern != url and ":" in url.split("/", 3)[-1]:
            unmatchable.append(url)
        else:
            patterns.append(pattern)
    reader = spark.read.schema(_EVENTS).options(**_READ_OPTIONS)
    frames = [reader.parquet(*patterns)]
    # One scan for each file: without globbing, Spark reads n such paths n times each.
    return frames + [reader.option("__globPaths__", "false").parquet(url) for url in unmatchable]


def _kept(
    spark: SparkSession,
    runs: dict[str, RunFolder],
    regex: Patterns,
    steps: Steps,
    partitions: int | None,
) -> DataFrame:
    """The chosen event rows, spread evenly over tasks: one small file may point at many bytes."""
    if partitions is not None and not (isinstance(partitions, int) and partitions > 0):
        raise SMDebugValueError(f"partitions must be a whole number above 0, not {partitions!r}")
    has_value = F.col("data").isNotNull() | F.col("blob").isNotNull()
    is_numeric_tensor = (F.col("dtype") != "string") & (F.col("kind") != STATE)
    rows = _events(spark, runs).where(has_value & is_numeric_tensor)
    if steps is not None:
        rows = rows.where(_is_among(steps))
    rows = rows.select(*_tasks.INPUT_COLUMNS)
    if regex is not None:
        task = functools.partial(_tasks.keep_matching, checked_patterns(regex))
        rows = rows.mapInArrow(task, rows.schema)
    return rows.repartition(partitions or 2 * spark.sparkContext.defaultParallelism)


def _is_among(steps: int | Iterable[int]) -> Column:
    step = F.col("step")
    if isinstance(steps, range) and steps:
        low, high = sorted((steps[0], steps[-1]))
        return step.between(low, high) & ((step - low) % steps.step == 0)
    return step.isin(step_list(steps))


def _mapped(
    kept: DataFrame, runs: dict[str, RunFolder], results_of: Callable[..., Any], results: StructType
) -> DataFrame:
    """The key columns of each kept row, followed by each result that `results_of` yields for it."""
    addresses = {name: folder.address for name, folder in runs.items()}
    task = functools.partial(
        _tasks.for_each_tensor, addresses, results_of, to_arrow_schema(results)
    )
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
