"""Real Spark gives Trial's answers. One file, since a session takes long to start."""

import datetime
import importlib
import json
import re
import runpy
import secrets
import shutil
import sys
import threading

import fsspec
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.registry import _registry

import tevent
import tevent.spark
from benchmarks.workloads import spark as benchmark
from tests.conftest import ROOT
from tests.durability.columns import add_column, drop_columns
from tests.durability.jobs import advance, as_rank, kill, worker
from tests.runs import eventually, every_step, record_steps
from tests.s3.proxy import REFUSED, Proxy
from tests.s3.server import BUCKET, KEY, SECRET, environment_for, options_for, s3_server
from tests.test_docs import examples
from tevent._core.recorder import Request
from tevent._store.files.folder import RunFolder
from tevent._store.read.inventory import Span, read_span
from tevent._store.read.values import WHOLE_BYTES
from tevent.exceptions import DamagedRunError, RunNotFound, StoreUnavailable, TeventWarning
from tevent.spark._stores import named_runs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:PySpark does not yet fully")]

FORMAT_1 = ROOT / "tests/fixtures/format-1"
DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
]


@pytest.fixture(scope="module")
def server():
    with s3_server() as server:
        yield server


@pytest.fixture(scope="module")
def spark(tmp_path_factory, server):
    """Its executors have credentials that the server refuses."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**environment_for(server.port), "AWS_ACCESS_KEY_ID": "nobody"}.items():
            patch.setenv(name, value)
        patch.chdir(tmp_path_factory.mktemp("spark"))
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")  # short queries start sooner
        with benchmark.local_session() as session:
            session.conf.set("spark.sql.shuffle.partitions", 2)
            # tevent must not let these hide a loss.
            session.conf.set("spark.sql.files.ignoreCorruptFiles", True)
            session.conf.set("spark.sql.files.ignoreMissingFiles", True)
            yield session


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By the name that they get, under paths that Hadoop could misread in several ways."""
    root = tmp_path_factory.mktemp("runs")
    made = {
        "a/run": root / "_a b%20[1]{x,y}*?\\" / "a/run",
        "b/run": root / "[1]" / "10:30" / "b/run",
        "zoo": root / "step=7" / "10:30 é" / "zoo",
        "shrunk": root / ".hidden" / "shrunk",
    }
    record_zoo(made["zoo"])
    record_shrinking_job(made["shrunk"])
    shutil.copytree(FORMAT_1, made["a/run"])
    # A copy has the same writers, but without the later attempt none of their rows is hidden.
    shutil.copytree(FORMAT_1, made["b/run"])
    for file in (made["b/run"] / "events").iterdir():
        for later in list(made["b/run"].rglob(f"{file.name[:16]}*")):
            later.unlink()
    return made


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


def uploaded(server, run, scheme="s3"):
    root = f"{BUCKET}/{secrets.token_hex(4)}/run"
    files = (file for file in run.rglob("*") if file.is_file())
    server.fs.pipe({f"{root}/{file.relative_to(run)}": file.read_bytes() for file in files})
    return f"{scheme}://{root}"


@pytest.fixture
def mounted(monkeypatch, tmp_path):
    """Registers a protocol for local folders, from a module that the executors cannot import."""
    (tmp_path / "driver_only.py").write_text(
        "from fsspec.implementations.local import LocalFileSystem\n"
        "class Mounted(LocalFileSystem):\n"
        "    protocol = 'viewfs'\n"
        "    _strip_protocol = classmethod(lambda _, url: re.sub('^viewfs://[^/]*', '', url))\n"
        "import re\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(_registry, "viewfs", importlib.import_module("driver_only").Mounted)
    yield
    del sys.modules["driver_only"]


def record_zoo(out_dir):
    rng = np.random.default_rng(0)
    frozen = rng.normal(size=(400, 800)).astype(np.float32)
    with every_step(out_dir, max_buffer_bytes=4 << 20) as hook:  # so that a blob spans files
        hook.get_collection("reduced").reduction_config = tevent.ReductionConfig(["median"])
        hook.get_collection("reduced").include("^reduced$")
        hook.begin_step()
        for dtype in map(np.dtype, DTYPES):
            for shape in ((), (0, 3), (2, 3), (3, 1500)):
                bits = rng.integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize))
                values = bits.astype(np.uint8).view(dtype).reshape(shape)
                hook.save_tensor(f"{dtype.name} {shape}", values)
        for name, shape in (("shared", (30, 40)), ("shared, flat", -1)):
            hook.save_tensor(name, frozen[:30, :40].reshape(shape))
        hook.save_tensor("special", np.array([np.nan, np.inf, -np.inf, -0.0]))
        hook.save_tensor("naïve words", np.array(["a", "b" * 5000]))
        hook.save_tensor("reduced", np.array([1, np.nan]), "reduced")
        for offset, rows in ((0, 3), (3, 2), (5, 0)):
            request = Request(
                "sharded",
                "parameter",
                keep=True,
                shard=((5, 400), (offset, 0)),
                layer="fc",
                layer_type="Linear",
            )
            hook.session.sink.record(request, np.full((rows, 400), offset, np.float32))
        hook.session.sink.record(Request("stride/output", "state", keep=True), np.float64(2))
        for _ in range(2):
            hook.begin_step()
            hook.save_tensor("frozen", frozen)
            hook.save_scalar("twice", 1.0)
            hook.save_scalar("twice", 2.0)


def record_shrinking_job(out_dir):
    """Three workers die at step 5, one of them in mid-merge, and one goes on from step 3."""
    hooks = [advance(worker(out_dir, rank, 3), 5) for rank in range(3)]
    for hook in hooks:
        kill(out_dir, hook)
    live = next((out_dir / "live").iterdir())
    shutil.copy(live, out_dir / "events")
    with as_rank(0, 1), every_step(out_dir, resume=True) as hook:
        hook.begin_step(3)
        advance(hook, 4, offset=100)


def by_identity(rows):
    identified = {(row["run"], row["writer"], row["seq"]): row for row in rows}
    assert len(identified) == len(rows)
    return identified


def trial_rows(runs, **selection):
    tables = {name: tevent.create_trial(run).events(**selection) for name, run in runs.items()}
    return by_identity([{"run": n, **row} for n, t in tables.items() for row in t.to_pylist()])


def spark_rows(frame):
    return by_identity(frame.toArrow().to_pylist())


def kept_values(runs, **selection):
    """Each event row that has numeric values, and what Trial makes of them."""
    trials, kept = {name: tevent.create_trial(run) for name, run in runs.items()}, {}
    for key, row in trial_rows(runs, **selection).items():
        if row["kind"] == "state":
            continue
        if row["name"] in ("sharded", "twice", "scalar/twice"):  # Trial answers for the whole step
            kept[key] = row, np.full(row["shape"], row["mean"] or 0, row["dtype"])
        elif (row["data"] is not None or row["blob"]) and row["dtype"] != "string":
            tensor = trials[row["run"]].tensor(row["name"])
            kept[key] = row, tensor.value(row["step"], worker=row["worker"])
    return kept


def assert_describes(result, event):
    shared = result.keys() & event.keys()
    assert {"run", "worker", "step", "mode", "name", "dtype", "shape", "shard"} <= shared
    assert {"train_step", "layer", "layer_type"} <= shared
    assert {key: result[key] for key in shared} == {key: event[key] for key in shared}


def plan_of(frame):
    frame.sparkSession.conf.set("spark.sql.maxMetadataStringLength", 10_000)
    return frame._jdf.queryExecution().executedPlan().toString()


def pushed_filters(frame):
    return re.findall(r"PushedFilters: \[(.*?)\], ReadSchema", plan_of(frame))


def flip_byte(file, position):
    content = bytearray(file.read_bytes())
    content[position] ^= 0xFF
    file.write_bytes(content)


def test_stock_spark_reads_a_run_and_pushes_filters_down(spark, out_dir):
    record_zoo(out_dir)
    rows = spark.read.parquet(f"{out_dir}/events")
    assert spark_rows(rows.selectExpr("'r' as run", "*")) == trial_rows({"r": out_dir})
    [pushed] = pushed_filters(rows.where("name = 'frozen' and step > 1"))
    assert "EqualTo(name,frozen)" in pushed and "GreaterThan(step,1)" in pushed
    stored = spark.read.parquet(f"{out_dir}/tensors").selectExpr("sum(length(data))").first()[0]
    assert 400 * 800 * 4 < stored < 2 * 400 * 800 * 4  # the frozen tensor is there once


def test_events_are_those_of_trial(spark, runs):
    found = spark_rows(tevent.spark.events(spark, list(runs.values())))
    assert found == trial_rows(runs)
    shrunk = [(r["worker"], r["step"], r["mean"]) for r in found.values() if r["run"] == "shrunk"]
    before = [(f"worker_{rank}", step, step) for rank in range(3) for step in range(3)]
    assert sorted(shrunk) == sorted([*before, ("worker_0", 3, 103), ("worker_0", 4, 104)])
    assert {row["run"] for row in found.values() if row["name"] == "abandoned"} == {"b/run"}
    assert all(row["time"].utcoffset() == datetime.timedelta(0) for row in found.values())


def test_filters_reach_the_files_of_every_run_and_need_no_python(spark, runs):
    rows = tevent.spark.events(spark, runs).where("name = 'frozen' and step > 1")
    pushed = pushed_filters(rows)
    assert len(pushed) > 1
    assert all("EqualTo(name,frozen)" in p and "GreaterThan(step,1)" in p for p in pushed)
    assert not re.search("Arrow|Python|ExistingRDD", plan_of(rows))
    unrelated = [runs[name] for name in ("a/run", "zoo", "shrunk")]
    assert len(pushed_filters(tevent.spark.events(spark, unrelated))) == 1  # one scan for all
    assert "data:binary" not in plan_of(rows.select("mean"))
    for steps, filter in ((range(1, 9), "GreaterThanOrEqual(step,1)"), (2, "EqualTo(step,2)")):
        [pushed] = pushed_filters(tevent.spark.tensors(spark, runs["zoo"], "frozen", steps))
        assert filter in pushed


def test_building_a_frame_reads_no_rows(spark, runs, monkeypatch):
    tracker = spark.sparkContext.statusTracker()
    before = tracker.getJobIdsForGroup()
    monkeypatch.setattr("pyarrow.parquet.ParquetFile", None)
    tevent.spark.tensors(spark, runs, "frozen")
    tevent.spark.map_tensors(spark, runs, len, "int")
    assert tracker.getJobIdsForGroup() == before


def test_a_snapshot_of_a_live_run_outlasts_the_merge_of_its_files(spark, out_dir):
    hook = every_step(out_dir)
    for _ in range(3):
        record_steps(hook, 2, size=2000).flush()
    frame, expected = tevent.spark.events(spark, out_dir), trial_rows({"run": out_dir})
    assert len(expected) == 6 and spark_rows(frame) == expected
    record_steps(hook, 2).close()
    assert not list((out_dir / "live").iterdir())
    assert spark_rows(frame) == expected
    next((out_dir / "events").iterdir()).unlink()
    with pytest.raises(Exception, match="DamagedRunError: no file of .* holds row 0"):
        frame.count()


def test_a_run_without_rows_is_an_empty_frame(spark, out_dir):
    with every_step(out_dir):
        assert tevent.spark.events(spark, out_dir).where("name = 'x'").count() == 0


def test_chunks_hold_the_values_of_trial(spark, runs):
    chunks = {}
    table = tevent.spark.tensors(spark, runs, partitions=2).toArrow()
    for chunk in table.sort_by("offset").to_pylist():
        chunks.setdefault((chunk["run"], chunk["writer"], chunk["seq"]), []).append(chunk)
    expected = kept_values(runs)
    assert chunks.keys() == expected.keys()
    assert any(len({p["file"] for p in e["blob_parts"] or ()}) > 1 for e, _ in expected.values())
    assert max(map(len, chunks.values())) >= 3
    for key, (event, value) in expected.items():
        joined = {"values": [], "imaginary": [], "integers": []}
        for chunk in chunks[key]:
            assert_describes(chunk, event)
            assert chunk["offset"] == len(joined["values"])
            for column, elements in joined.items():
                elements += chunk[column] or []
        flat, is_complex = value.reshape(-1), "complex" in event["dtype"]
        with np.errstate(invalid="ignore"):
            real = (flat.real if is_complex else flat).astype(np.float64)
            imaginary = flat.imag.astype(np.float64) if is_complex else []
        np.testing.assert_array_equal(joined["values"], real, strict=True)
        np.testing.assert_array_equal(joined["imaginary"], imaginary)
        assert joined["integers"] == (flat.tolist() if "int64" in event["dtype"] else [])


def test_a_function_gets_the_arrays_of_trial(spark, runs):
    def describe(array):
        return {"bytes": array.tobytes(), "type": array.dtype.name, "dims": np.array(array.shape)}

    schema = "type string, dims array<int>, bytes binary"
    found = spark_rows(tevent.spark.map_tensors(spark, runs, describe, schema))
    expected = kept_values(runs)
    assert found.keys() == expected.keys()
    for key, (event, value) in expected.items():
        assert_describes(found[key], event)
        assert found[key]["bytes"] == value.tobytes()
        assert (found[key]["type"], found[key]["dims"]) == (value.dtype.name, list(value.shape))
    offsets = sorted(row["shard"]["offsets"] for row in found.values() if row["shard"])
    assert offsets == [[0, 0], [3, 0], [5, 0]]


@pytest.mark.parametrize(
    "selection",
    [
        {"regex": [r"(?P<in_python_only>fro)zen\Z", "^uint"], "steps": range(4, -1, -2)},
        {"regex": "matches nothing", "steps": np.array([0, 1])},
    ],
    ids=["some", "none"],
)
def test_tensors_are_chosen_as_by_trial(spark, runs, selection):
    chosen = {name: runs[name] for name in ("zoo", "a/run")}
    frame = tevent.spark.map_tensors(spark, chosen, np.size, "long", **selection, partitions=1)
    sizes = {key: row["value"] for key, row in spark_rows(frame).items()}
    assert sizes == {key: row["numel"] for key, row in trial_rows(chosen, **selection).items()}


def test_a_large_tensor_is_checked_before_any_of_it_is_given(spark, out_dir):
    size = WHOLE_BYTES // 8 + 1000
    with every_step(out_dir) as hook:
        hook.save_tensor("large", np.arange(size, dtype=np.float64))
    chunks = tevent.spark.tensors(spark, out_dir, partitions=1)
    in_place = "values[0] = offset and element_at(values, -1) = offset + size(values) - 1"
    assert chunks.where(in_place).selectExpr("sum(size(values))").first()[0] == size
    flip_byte(max((out_dir / "tensors").iterdir()), 4000)
    with pytest.raises(Exception, match="DamagedRunError: the bytes of 'large' at step 0"):
        chunks.first()


def test_a_lost_or_changed_chunk_fails_the_query(spark, out_dir):
    record_steps(every_step(out_dir), 1, size=5000).close()
    [file] = (out_dir / "tensors").iterdir()
    flip_byte(file, 9000)
    with pytest.raises(Exception, match="DamagedRunError: the bytes of 'x' at step 0"):
        tevent.spark.map_tensors(spark, out_dir, np.sum, "double", partitions=1).count()
    file.unlink()
    with pytest.raises(Exception, match=f"DamagedRunError: .*{file.name} is missing; after a"):
        tevent.spark.tensors(spark, out_dir, partitions=1).count()


def test_a_lost_or_changed_event_file_is_never_passed_over(spark, out_dir):
    with every_step(out_dir) as hook:
        hook.save_tensor("x", np.frombuffer(b"needle" * 9, np.uint8))
    [file] = (out_dir / "events").iterdir()
    frame = tevent.spark.events(spark, out_dir)
    flip_byte(file, file.read_bytes().index(b"needle"))
    with pytest.raises(Exception, match="CRC checksum verification failed"):
        frame.collect()
    file.write_bytes(b"")
    with pytest.raises(DamagedRunError, match=f"{file.name} is damaged: it is empty"):
        tevent.spark.events(spark, out_dir)
    file.unlink()
    with pytest.raises(Exception, match="FILE_NOT_EXIST"):
        frame.select("name").collect()
    with pytest.warns(TeventWarning, match="no file holds rows 0 to 0"):
        tevent.spark.events(spark, out_dir)


def test_a_failing_function_is_named_with_its_tensor(spark, runs):
    frame = tevent.spark.map_tensors(spark, runs["zoo"], len, "int", r"^bool \(\)", partitions=1)
    with pytest.raises(Exception, match=r"fn failed on 'bool \(\)' at step 0 of the run 'zoo'"):
        frame.count()


@pytest.mark.parametrize(
    ("result", "types", "cells"),
    [
        (np.float16(1.5), ["double"], [1.5]),
        ((np.int8(1),), ["double"], [1.0]),
        ({"c0": np.array(3.0)}, ["int32"], [3]),
        ([None, np.bool_(True)], ["string", "bool"], [None, True]),
        ((2, 3), [pa.list_(pa.int64())], [[2, 3]]),
        (np.eye(2, dtype=np.float32), [pa.list_(pa.list_(pa.float64()))], [[[1, 0], [0, 1]]]),
        (1.5, ["int64"], None),
        (np.array([1.5]), [pa.list_(pa.int32())], None),
        (2**40, ["int32"], None),
        (1j, ["double"], None),
        (np.ones(2), ["double"], None),
        (1.0, ["double", "double"], None),
        ({"c0": 1.0, "other": 2.0}, ["double", "double"], None),
    ],
)
def test_a_result_fits_its_schema_or_is_refused(result, types, cells):
    from tevent.spark._tasks import apply

    trial = tevent.create_trial(FORMAT_1)
    row = {"run": "r", **trial.events("mark").to_pylist()[0]}
    schema = pa.schema([(f"c{index}", kind) for index, kind in enumerate(types)])
    results = apply(lambda _: result, schema, trial._run.reader.folder, row)
    if cells is None:
        with pytest.raises(TypeError, match="result for 'scalar/mark' at step 0 .* does not fit"):
            next(results)
    else:
        arrays = next(results)
        assert [array.type for array in arrays] == schema.types
        assert [array[0].as_py() for array in arrays] == cells


def test_mistakes_are_named_on_the_driver(spark, runs):
    zoo, module = runs["zoo"], tevent.spark
    for call, error, message in [
        (lambda: module.events(spark, []), ValueError, "runs is empty"),
        (lambda: module.events(spark, [zoo, f"{zoo}/"]), ValueError, "is given 2 times"),
        (lambda: module.events(spark, zoo / "events"), RunNotFound, "is a part of a run"),
        (lambda: module.events(spark, f"{zoo}o"), RunNotFound, "no tevent run"),
        (lambda: module.events(spark, 3), TypeError, "a path or a URL"),
        (lambda: module.events(zoo, spark), TypeError, "a path or a URL"),
        (lambda: module.events(None, zoo), TypeError, "SparkSession"),
        (lambda: module.tensors(spark, zoo, "*.weight"), ValueError, "not globs"),
        (lambda: module.tensors(spark, zoo, steps=[1.5]), TypeError, "whole numbers"),
        (lambda: module.tensors(spark, zoo, partitions=0), ValueError, "partitions"),
        (lambda: module.events(spark, "nowhere://run"), ValueError, "nowhere"),
        (lambda: module.diagnose(spark, "nowhere://run"), ValueError, "nowhere"),
        (lambda: module.diagnose(spark, zoo, ignore="*.x"), ValueError, "not globs"),
        (lambda: module.diagnose(None, zoo), TypeError, "SparkSession"),
        (lambda: module.map_tensors(spark, zoo, "x", "int"), TypeError, "fn must be"),
        (lambda: module.map_tensors(spark, zoo, len, "n dubble"), ValueError, "schema 'n dubble'"),
        (lambda: module.map_tensors(spark, zoo, len, float), TypeError, "schema is a string"),
        (lambda: module.map_tensors(spark, zoo, len, "Step int"), ValueError, "'Step' already"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_manual(spark):
    found = {}
    exec(examples("docs/spark.md"), found)
    assert sorted(map(tuple, found["losses"].collect())) == [(s, 1 / (1 + s)) for s in range(5, 10)]
    tensors = {
        run: tevent.create_trial(f"runs/{run}").tensor("weight") for run in ("wide", "narrow")
    }
    peaks = {row.run: row.peak for row in found["peaks"].collect() if row.name == "weight"}
    assert peaks == {run: tensor.series("abs_max")[1].max() for run, tensor in tensors.items()}
    outliers = [
        (run, step, position, value)
        for run, tensor in tensors.items()
        for step in (0, 3, 6, 9)
        for position, value in enumerate(tensor.value(step).flat)
        if abs(value) > 20
    ]
    assert outliers and sorted(map(tuple, found["outliers"].collect())) == sorted(outliers)
    assert {row.run for row in found["verdicts"].collect()} == set(tensors)
    spectra = found["spectra"].collect()
    assert sorted(row.rank for row in spectra) == [4] * 10 + [48] * 10
    for row in spectra:
        assert row.top == pytest.approx(np.linalg.norm(tensors[row.run].value(row.step), 2))


def test_the_example_ranks_layers_by_gradient_growth(spark, capsys):
    runpy.run_path(str(ROOT / "examples/spark_gradient_growth.py"))["main"]([])
    table = [line.split("|") for line in capsys.readouterr().out.splitlines() if "|lr-" in line]
    printed = [(cells[1].strip(), cells[3].strip(), float(cells[-2])) for cells in table]
    assert len(printed) == 9 and printed == sorted(printed, key=lambda row: -row[2])
    assert printed[0][0] == "lr-0.3" and printed[0][2] > 100 * printed[-1][2]
    for run, name, growth in printed:
        _, norms = tevent.create_trial(f"runs/growth/{run}").tensor(name).series("l2")
        assert growth == pytest.approx(norms.max() / norms[0])


def test_the_benchmark_checks_its_sums(spark, tmp_path):
    times = benchmark.measure(spark, str(tmp_path), 1 << 16)
    assert list(times)[:3] == ["tensors", "map_tensors", "Trial, in one process"]


def test_a_column_that_files_lack_is_null_and_an_unknown_one_is_passed_over(spark, out_dir):
    record_steps(every_step(out_dir), 2).session.end("failure")
    hook = record_steps(every_step(out_dir, flush_seconds=3600), 2)
    hook.flush()
    eventually(lambda: not hook.session.attempt.writer._publisher.merger.is_busy)
    expected = trial_rows({"run": out_dir})
    files = [*out_dir.glob("events/*"), *out_dir.glob("live/*")]
    drop_columns(files)
    add_column(files)
    assert spark_rows(tevent.spark.events(spark, out_dir)) == expected
    hook.close()
    assert spark_rows(tevent.spark.events(spark, out_dir)) == expected  # now by Spark's own reader


def test_a_list_may_mix_stores(spark, runs, server, proxy, mounted):
    memory = f"memory://{secrets.token_hex(4)}/run"
    fsspec.filesystem("memory").put(str(FORMAT_1), memory, recursive=True)
    local = {**runs, "memory": FORMAT_1, "disk": FORMAT_1}
    mixed = {
        "zoo": uploaded(server, runs["zoo"]),
        "shrunk": uploaded(server, runs["shrunk"], "s3a"),
        "a/run": f"viewfs://unknown-to-hadoop{FORMAT_1}",
        "memory": memory,
        "disk": FORMAT_1,
    }
    local, options = {name: local[name] for name in mixed}, options_for(proxy.port)
    rows = tevent.spark.events(spark, mixed, storage_options=options)
    assert spark_rows(rows) == trial_rows(local)
    assert not re.search(f"{KEY}|{SECRET}", rows._jdf.queryExecution().toString())
    values = tevent.spark.map_tensors(
        spark, mixed, np.ndarray.tobytes, "binary", partitions=1, storage_options=options
    )
    found = {key: row["value"] for key, row in spark_rows(values).items()}
    assert found == {key: value.tobytes() for key, (_, value) in kept_values(local).items()}


def test_hadoop_reads_the_runs_that_it_can_reach(spark, mounted):
    spark.conf.set(f"fs.viewfs.mounttable.known.link.{ROOT}", f"file://{ROOT}")
    rows = tevent.spark.events(spark, {"run": f"viewfs://known{FORMAT_1}"})
    assert "viewfs://known" in plan_of(rows) and not re.search("Arrow|Python", plan_of(rows))
    assert spark_rows(rows) == trial_rows({"run": FORMAT_1})


def test_a_query_fetches_only_its_columns_and_row_groups(
    spark, out_dir, server, proxy, monkeypatch
):
    rng = np.random.default_rng(0)
    with every_step(out_dir) as hook:
        for _ in range(400):
            hook.begin_step()
            for index, values in enumerate(rng.normal(size=(200, 16))):
                hook.save_tensor(f"t{index:03}", values)
    stored = sum(file.stat().st_size for file in out_dir.glob("events/*"))
    for name, value in environment_for(proxy.port).items():  # the executors lack these
        monkeypatch.setenv(name, value)
    url, trial = uploaded(server, out_dir), tevent.create_trial(out_dir)

    def fetched(frame, expected):
        """The share of the stored bytes, and the number of requests."""
        proxy.take_requests()
        assert sorted(frame.toArrow()[0].to_pylist()) == sorted(expected[0].to_pylist())
        requests = proxy.take_requests()
        return sum(request.reply_size for request in requests) / stored, len(requests)

    rows, data = tevent.spark.events(spark, url), ["data"]
    one_name = rows.where("name = 't007'").select(data)
    assert fetched(one_name, trial.events("t007").select(data))[0] < 0.2
    # The same frame, which must not remember that filter.
    assert fetched(rows.select("mean"), trial.events().select(["mean"]))[0] < 0.1
    last_step = trial.events(steps=399).select(["name"])
    _, filtered = fetched(rows.where("step = 399").select("name"), last_step)
    _, chosen = fetched(tevent.spark.events(spark, url, steps=399).select("name"), last_step)
    parquet = pq.ParquetFile(next(out_dir.glob("events/*")))
    steps = [parquet.read_row_group(g, ["step"])[0] for g in range(parquet.num_row_groups)]
    assert filtered - chosen >= sum(399 not in group.to_pylist() for group in steps) > 0
    chunks = tevent.spark.tensors(spark, url, "t007", partitions=1).select("seq")
    assert fetched(chunks, trial.events("t007").select(["seq"]))[0] < 0.3
    both = one_name.union(rows.where("mean > 0.9 or name = 't100'").select(data))
    others = [r for r in trial.events().to_pylist() if r["mean"] > 0.9 or r["name"] == "t100"]
    assert both.count() == 400 + len(others)


def test_faults_of_a_bucket_are_named_without_credentials(spark, runs, server, proxy):
    url, options = uploaded(server, runs["shrunk"]), options_for(proxy.port)
    rows = tevent.spark.events(spark, url, storage_options=options)
    server.fs.rm(server.fs.ls(f"{url}/events"))
    with pytest.raises(Exception, match="has gone or changed since the frame was made") as gone:
        rows.count()
    proxy.fail_all(REFUSED)
    with pytest.raises(Exception, match="StoreUnavailable: cannot read s3://") as refused:
        rows.count()
    with pytest.raises(StoreUnavailable, match="InvalidAccessKeyId") as at_once:
        tevent.spark.events(spark, url, storage_options=options)
    [row] = tevent.spark.diagnose(spark, url, storage_options=options).collect()
    assert row.verdict == "unchecked" and "InvalidAccessKeyId" in row.reason
    for text in (gone.value, refused.value, at_once.value, row.reason):
        assert not re.search(f"{KEY}|{SECRET}|at org.apache", str(text))


def test_runs_are_opened_together_by_one_client(spark, runs, server, proxy):
    first, *others = urls = [uploaded(server, runs["shrunk"]) for _ in range(4)]
    prefixes = {url.split("/", 3)[3] for url in others}
    together = threading.Barrier(len(others), timeout=60)

    def hold_first_request(request):
        if (prefix := "/".join(request.key.split("/")[:2])) in prefixes:
            prefixes.remove(prefix)
            together.wait()

    proxy.fault = hold_first_request
    tevent.spark.events(spark, urls, storage_options=options_for(proxy.port))
    assert not prefixes and not together.broken
    stores = named_runs([first, others[0]], options_for(proxy.port)).values()
    assert len({id(store.open().fs) for store in stores}) == 1


def test_a_span_refuses_the_rows_of_a_later_compaction(out_dir):
    record_steps(every_step(out_dir), 3).close()
    [file] = (out_dir / "events").iterdir()
    file.rename(file.with_stem(f"{file.stem}-r1"))
    folder, writer = RunFolder(out_dir), file.name[:16]
    assert sum(map(len, read_span(folder, Span(writer, 1, 2, 1, revision=1)))) == 2
    with pytest.raises(DamagedRunError, match="compacted since the frame was made"):
        next(read_span(folder, Span(writer, 1, 2, 1)))


def test_every_run_gets_a_verdict(spark, tmp_path, server, proxy):
    def record(name, spike=0.0):
        hook = every_step(tmp_path / name)
        for step in range(60):
            hook.begin_step()
            hook.save_scalar("loss", 2 - step / 100 + spike * (30 <= step < 35))
        return hook

    record("sound").close()
    record("spike", 7).close()
    record("crashed").session.end("failure")
    record_steps(every_step(tmp_path / "bare"), 3).close()
    for name in ("cut", "emptied"):
        shutil.copytree(tmp_path / "sound", tmp_path / name)
    flip_byte(next(tmp_path.glob("cut/events/*")), 100)
    next(tmp_path.glob("emptied/events/*")).unlink()
    names = ("sound", "crashed", "bare", "cut", "emptied", "missing")
    runs = {**{n: tmp_path / n for n in names}, "spike": uploaded(server, tmp_path / "spike")}
    frame = tevent.spark.diagnose(
        spark, runs, partitions=1, storage_options=options_for(proxy.port)
    )
    assert not proxy.take_requests()
    rows = frame.collect()
    assert [row.run for row in rows] == list(runs)
    for row, verdict, status, reason in zip(
        rows,
        ["healthy", "failed", *["unchecked"] * 4, "fired"],
        ["finished", "failed", *["finished"] * 3, None, "finished"],
        [None, None, "too little", "is damaged", "no file holds", "no tevent run", None],
        strict=True,
    ):
        assert (row.verdict, row.status, row.kind is None) == (verdict, status, verdict != "fired")
        assert reason in row.reason if reason else row.reason is None
    [finding], row = tevent.diagnose(tmp_path / "spike"), rows[-1].asDict()
    row.update(evidence=json.loads(row["evidence"]), effects=tuple(row["effects"]))
    assert vars(finding).items() <= row.items() and row["position"] == 0
