"""What `compact` and a hook's `retention` remove, and all that they must not."""

import datetime
import json
import shutil
import warnings

import numpy as np
import pyarrow.parquet as pq
import pytest

import tevent
from tests.cli.running import error_of, json_of, lines_of
from tests.conftest import ROOT
from tests.durability.jobs import kill
from tests.runs import eventually, every_step
from tests.trials.test_micro_batches import save
from tevent._store.write import merger
from tevent.analysis import compare_runs
from tevent.config._retention import Retention, checked_retention
from tevent.exceptions import (
    DamagedRunError,
    SMDebugTypeError,
    SMDebugValueError,
    TensorUnavailableForStep,
    TeventWarning,
)
from tevent.rules import Rule, invoke_rule

STEPS, NAMES = 2000, [f"w{n}" for n in range(12)]
SPIKE, DIP, FIRING, LOSS_SPIKE = 333, 555, 700, 900
STATISTICS = ("min", "max", "mean", "std", "abs_min", "abs_max", "abs_mean", "l2", "zero_count")
ONLY_STATISTICS = {"reduction_config": tevent.ReductionConfig()}


def files_of(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def size_of(run):
    return sum(map(len, files_of(run).values()))


def rows_of(run):
    rows = tevent.create_trial(run).events().to_pylist()
    return {(row["writer"], row["seq"]): row for row in rows}


def train(hook, steps, rng):
    for step in steps:
        hook.begin_step()
        hook.save_scalar("loss", 2 - step / 4000 + 7 * (LOSS_SPIKE <= step < LOSS_SPIKE + 5))
        for name, values in zip(NAMES, rng.normal(size=(len(NAMES), 8)), strict=True):
            values[0] += 99 * (name == "w1" and step == SPIKE)
            hook.save_tensor(name, values * (1e-9 if name == "w2" and step == DIP else 1))
        if step % 100 == 99:
            hook.flush()


class Fires(Rule):
    def invoke_at_step(self, step):
        return step == FIRING


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run of twenty files, which no test changes."""
    run = tmp_path_factory.mktemp("original") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merger, "MERGE_SECONDS", 0)
        with every_step(run, **ONLY_STATISTICS) as hook:
            train(hook, range(STEPS), np.random.default_rng(0))
    invoke_rule(Fires(tevent.create_trial(run)), FIRING, FIRING + 1, raise_eval_cond=False)
    return run


@pytest.fixture
def run(original, out_dir):
    return shutil.copytree(original, out_dir)


@pytest.fixture(scope="module")
def thinned(original, tmp_path_factory):
    run = shutil.copytree(original, tmp_path_factory.mktemp("thinned") / "run")
    return run, tevent.compact(run, {"size": size_of(run) / 2})


def test_the_size_is_met_and_what_stays_is_unchanged(original, thinned):
    (run, done), before = thinned, rows_of(original)
    after = rows_of(run)
    assert size_of(run) == done.bytes_after <= size_of(original) / 2 == done.bytes_before / 2
    assert after.items() <= before.items()
    assert len(before) - len(after) == done.rows_removed
    gone = [row for key, row in before.items() if key not in after]
    assert max(row["step"] for row in gone) == done.thinned_before - 1 < 0.85 * STEPS
    assert {row["name"] for row in gone} == set(NAMES)
    assert not [r for r in gone if min(abs(r["step"] - s) for s in (FIRING, LOSS_SPIKE)) <= 16]
    assert tevent.verify(run).ok
    assert sorted(pq.read_table(run / "events")["seq"].to_pylist()) == sorted(s for _, s in after)


def assert_same_extremes(whole, thin, window, names, **options):
    for name in names:
        for statistic in STATISTICS:
            series = [trial.tensor(name).series(statistic, **options) for trial in (whole, thin)]
            (steps, values), (kept_steps, kept) = series
            assert len(kept) < len(values)
            np.testing.assert_array_equal(kept, values[np.isin(steps, kept_steps)])
            for at in np.unique(steps // window):
                was, stays = values[steps // window == at], kept[kept_steps // window == at]
                assert (np.nanmin(was), np.nanmax(was)) == (np.nanmin(stays), np.nanmax(stays))


def test_each_window_keeps_its_extremes(original, thinned):
    whole, thin = map(tevent.create_trial, (original, thinned[0]))
    assert_same_extremes(whole, thin, thinned[1].window, ["w1", "w2"])
    assert SPIKE in thin.tensor("w1").steps()
    assert DIP in thin.tensor("w2").steps()
    assert thin.steps() == whole.steps()


def test_readers_take_thinned_steps_as_unknown(original, thinned):
    run, done = thinned
    whole, thin = map(tevent.create_trial, (original, run))
    assert tevent.diagnose(run) == tevent.diagnose(original) != []
    found = compare_runs(whole, thin)
    assert (found.divergence, found.thinned) == (None, done.rows_removed)
    missing = min(set(whole.steps()) - set(thin.tensor("w1").steps()))
    with pytest.raises(TensorUnavailableForStep, match="retention left it out; nearest saved"):
        thin.tensor("w1").reduction_value(missing, "mean")
    said = f"before global step {done.thinned_before:,}, each name keeps its extremes"
    assert said in "\n".join(lines_of("ls", run))
    assert said in " ".join(" ".join(lines_of("explain", run, code=1)).split())


def test_a_dry_run_says_what_would_go_and_changes_nothing(run, thinned):
    before, done = files_of(run), thinned[1]
    said = json_of("compact", run, "--size", f"{size_of(run) / 2}B", "--dry-run")
    assert files_of(run) == before
    for key in ("rows_removed", "thinned_before", "window", "replaced", "removed", "bytes_before"):
        assert said[key] == getattr(done, key)
    assert said["bytes_after"] == pytest.approx(done.bytes_after, rel=0.4)
    lines = lines_of("compact", run, "--size", f"{size_of(run) / 2}B", "--dry-run")
    assert lines[0].startswith(f"would remove {done.rows_removed:,} rows from before step")


def test_a_dry_run_counts_the_rows_that_a_killed_job_left_in_live(out_dir, rng):
    train(hook := every_step(out_dir, **ONLY_STATISTICS), range(400), rng)
    kill(out_dir, hook)
    said, done = (tevent.compact(out_dir, {"age": 1e-6}, dry_run) for dry_run in (True, False))
    assert said.rows_removed == done.rows_removed > 0


@pytest.mark.parametrize("retention", [None, "1GB", "1h", {"value_steps": 1}])
def test_files_are_joined_and_no_row_goes_unless_it_must(original, run, retention):
    assert tevent.compact(run, retention).rows_removed == 0
    assert len(list((run / "events").iterdir())) == 1
    assert rows_of(run) == rows_of(original)
    before = files_of(run)
    assert lines_of("compact", run)[0].startswith("nothing to do")
    assert files_of(run) == before


def test_the_age_counts_from_the_last_row(original, run):
    times = tevent.create_trial(run).events(regex="loss", columns="time")["time"].to_pylist()
    age = times[-1] - times[1200] + (times[1200] - times[1199]) / 2
    assert tevent.compact(run, age).thinned_before in (1199, 1200)
    assert tevent.compact(run, age).rows_removed == 0


def test_thinning_again_loses_no_extreme_of_the_wider_windows(original, run):
    first = tevent.compact(run, {"size": size_of(run) * 0.9})
    second = tevent.compact(run, {"size": size_of(original) / 4})
    assert second.window > first.window
    whole, thin = map(tevent.create_trial, (original, run))
    assert_same_extremes(whole, thin, second.window, ["w1"])
    assert tevent.diagnose(run) == tevent.diagnose(original)


def test_a_file_whose_older_steps_are_thinned_is_cut_by_where_its_bytes_lie(out_dir, rng):
    with every_step(out_dir) as hook:
        for values in rng.normal(size=(2000, 64)):
            hook.begin_step()
            hook.save_tensor("x", values)
    for size in (600_000, 250_000, 100_000):
        assert not tevent.compact(out_dir, {"size": size}).left
        assert size / 3 < size_of(out_dir) <= size


def test_a_size_that_cannot_be_met_is_said_and_costs_no_scalar(run):
    lines = lines_of("compact", run, "--size", "20kB", code=1)
    assert "above the limit of 19.5 KiB" in lines[-1]
    trial = tevent.create_trial(run)
    assert trial.tensor("scalar/loss").steps() == list(range(STEPS))
    assert trial.tensor("w1").steps()[-5:] == list(range(STEPS - 5, STEPS))


def test_every_nan_stays_but_a_mask_is_thinned(out_dir, rng):
    nans = {400, 401, 402, 403, 460, *range(520, 700)}
    with every_step(out_dir, **ONLY_STATISTICS) as hook:
        for step in range(800):
            hook.begin_step()
            hook.save_tensor("x", rng.normal(size=4) + (np.nan if step in nans else 0))
            hook.save_tensor("mask", np.array([-np.inf, rng.normal()]))
            hook.save_tensor("late", np.array([-np.inf if step in nans else 0, rng.normal()]))
    assert tevent.compact(out_dir, {"age": 1e-6}).thinned_before > max(nans)
    trial = tevent.create_trial(out_dir)
    for name in ("x", "late"):
        assert nans < set(steps := trial.tensor(name).steps())
        assert len(steps) < 400
    assert len(trial.tensor("mask").steps()) < 200


def test_shards_and_micro_batches_stay_or_go_together(tmp_path, monkeypatch, rng):
    monkeypatch.setenv("WORLD_SIZE", "2")
    hooks = []
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        hooks.append(hook := every_step(tmp_path / "a", include_workers="all", **ONLY_STATISTICS))
        for _ in range(400):
            hook.begin_step()
            save(hook, "parameter", rng.normal(size=(1, 4)), "sharded", shard=((2, 4), [rank, 0]))
            for _ in range(3):
                save(hook, "output", rng.normal(size=4), "batched")
    for hook in hooks:
        hook.close()
    done = tevent.compact(shutil.copytree(tmp_path / "a", tmp_path / "b"), {"age": 1e-6})
    whole, thin = (tevent.create_trial(tmp_path / name) for name in "ab")
    assert_same_extremes(whole, thin, done.window, ["sharded", "batched"])
    peaks = (t.tensor("batched").series("max", worker="worker_1")[1].max() for t in (whole, thin))
    first = whole.tensor("batched").series("max")[1].max()
    assert len({max(first, peak) for peak in peaks}) == 1


def save_values(hook, steps):
    for step in steps:
        hook.begin_step()
        hook.save_scalar("rate", step)
        hook.save_tensor("large", np.full(20_000, step, np.float32))
        hook.save_tensor("small", np.full(4, step))
        hook.save_tensor("frozen", np.arange(5000.0))
        if step % 10 == 0:
            hook.save_tensor("rare", np.full(2000, step))
        hook.flush()


def test_values_are_limited_to_each_tensors_last_steps(out_dir):
    with every_step(out_dir) as hook:
        save_values(hook, range(40))
    stale, before = tevent.create_trial(out_dir), size_of(out_dir)
    stale.tensor("large").value(5)
    done = tevent.compact(out_dir, {"value_steps": 3})
    assert (done.rows_removed, done.values_removed) == (0, 3 * 37 + 1)
    assert size_of(out_dir) < before / 4
    for trial in (stale, tevent.create_trial(out_dir)):
        with pytest.raises(TensorUnavailableForStep, match="retention has removed the values"):
            trial.tensor("large").value(5)
        assert trial.tensor("large").reduction_value(5, "max") == 5
        for name, steps in dict.fromkeys(["large", "small"], (37, 38, 39)).items():
            assert {s: v[0] for s, v in trial.tensor(name).values().items()} == {
                s: s for s in steps
            }
        assert list(trial.tensor("rare").values()) == [10, 20, 30]
        assert trial.tensor("frozen").value(39)[-1] == 4999
        assert len(trial.tensor("scalar/rate").values()) == 40
    assert tevent.verify(out_dir).ok


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
def test_values_that_share_a_file_with_others_free_their_bytes(out_dir, rng, compression):
    values, frozen = rng.normal(size=(100, 10_000)), rng.normal(size=300_000).astype(np.float32)
    with every_step(out_dir, compression=compression, flush_seconds=600) as hook:
        for step_values in values:
            hook.begin_step()
            hook.save_tensor("x", step_values)
            hook.save_tensor("frozen", frozen)
    assert len(list((out_dir / "tensors").iterdir())) == 1
    stale = tevent.create_trial(out_dir).tensor("x")
    stale.value(99)
    said, done = (tevent.compact(out_dir, "5MB", dry_run) for dry_run in (True, False))
    assert (said.removed, done.left) == (done.removed, [])
    assert 2e6 < size_of(out_dir) < 3e6
    trial = tevent.create_trial(out_dir)
    for tensor in (stale, trial.tensor("x")):
        np.testing.assert_array_equal(tensor.value(99), values[99])
        kept = tensor.values()
        assert len(kept) >= 15
        np.testing.assert_array_equal(list(kept.values()), values[-len(kept) :])
    np.testing.assert_array_equal(trial.tensor("frozen").value(99), frozen)
    assert tevent.verify(out_dir).ok
    tevent.compact(out_dir, {"value_steps": 1})
    assert size_of(out_dir) < 1.5e6
    assert len(list((out_dir / "tensors").iterdir())) == 1


def test_a_running_job_keeps_the_values_that_it_may_point_at_again(out_dir, monkeypatch):
    monkeypatch.setattr(merger, "MERGE_SECONDS", 0)
    with every_step(out_dir) as hook:
        hook.begin_step()
        hook.save_tensor("seldom", np.arange(3000.0))
        hook.flush()
        save_values(hook, range(1, 20))
        eventually(lambda: not list((out_dir / "live").iterdir()))
        assert tevent.compact(out_dir, {"age": 1e-6}).removed
        hook.begin_step()
        hook.save_tensor("seldom", np.arange(3000.0))
    assert tevent.create_trial(out_dir).tensor("seldom").value(20)[-1] == 2999
    assert tevent.verify(out_dir).ok


def test_a_reader_carries_on_in_the_midst_of_a_scan(original, run, monkeypatch):
    monkeypatch.setattr("tevent._store.read.reader._PIECE_ROWS", 1)
    trial = tevent.create_trial(run)
    tensor = trial.tensor("w1")
    assert len(tensor.steps()) == STEPS
    scan = trial._run.reader.scan(["seq"])
    seen = next(scan)["seq"].to_pylist()
    tevent.compact(run, {"size": size_of(run) / 2})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        seen += [seq for rows in scan for seq in rows["seq"].to_pylist()]
        assert len(set(seen)) == len(seen)
        assert set(seen) >= {seq for _, seq in rows_of(run)}
        assert tensor.steps() == tevent.create_trial(run).tensor("w1").steps()


def test_a_restart_into_thinned_steps(run, rng):
    tevent.compact(run, {"size": size_of(run) / 2})
    with every_step(run, resume=True, **ONLY_STATISTICS) as hook:
        hook.begin_step(499)
        train(hook, range(500, 800), rng)
    trial = tevent.create_trial(run)
    assert trial.tensor("w1").steps()[-300:] == list(range(500, 800))
    assert tevent.diagnose(run) == []  # the spike was abandoned
    assert json_of("ls", run)["compaction"]["thinned_before"] == 499
    assert not trial._run.compacted(np.arange(499, 800)).any()
    assert len(pq.read_table(run / "events")) == len(trial.events())
    assert tevent.verify(run).ok
    assert tevent.compact(run, {"age": 1e-6}).rows_removed > 200 * len(NAMES)


def test_nothing_goes_from_a_damaged_run(run):
    path = sorted((run / "events").iterdir())[3]
    path.write_bytes(path.read_bytes()[:-99])
    before = files_of(run)
    with pytest.raises(DamagedRunError, match=path.name):
        tevent.compact(run, "100kB")
    assert files_of(run) == before


def test_a_hook_keeps_its_run_within_the_size(original, out_dir, monkeypatch):
    monkeypatch.setattr("tevent.hook._retention._LEAST_MERGE_BYTES", 1)
    limit = size_of(original) // 2
    with every_step(out_dir, retention={"size": limit}, **ONLY_STATISTICS) as hook:
        train(hook, range(STEPS - 200), rng := np.random.default_rng(0))
        eventually(lambda: list(out_dir.glob("events/*-r*")))
        train(hook, range(STEPS - 200, STEPS), rng)
    assert size_of(out_dir) <= limit
    whole, thin = map(tevent.create_trial, (original, out_dir))
    window = json_of("ls", out_dir)["compaction"]["window"]
    assert_same_extremes(whole, thin, window, ["w1"])
    assert [finding.step for finding in tevent.diagnose(thin)] == [LOSS_SPIKE]
    assert tevent.verify(out_dir).ok


def test_a_finding_that_passes_is_not_kept(out_dir, rng, monkeypatch):
    monkeypatch.setattr(merger, "MERGE_SECONDS", 0)
    with every_step(out_dir, **ONLY_STATISTICS) as hook:
        for step in range(2500):
            hook.begin_step()
            loss = 0.3 + 2 * np.exp(-step / 100) + 1.5 * (500 < step < 1500)
            hook.save_scalar("loss", loss + rng.normal(0, 0.01))
            hook.save_tensor("w", rng.normal(size=8))
            if step == 1400:
                hook.flush()
                eventually(lambda: not list((out_dir / "live").iterdir()))
                assert tevent.compact(out_dir, {"age": 1e-6}).whole
                assert [finding.kind for finding in tevent.diagnose(out_dir)] == ["divergence"]
    assert "divergence" not in [finding.kind for finding in tevent.diagnose(out_dir)]


def test_a_stored_finding_is_given_and_ignoring_it_is_no_health(run):
    tevent.compact(run, {"age": 1e-6})
    (path,) = (run / "meta/compactions").iterdir()
    record = json.loads(path.read_text())
    (spike,) = record["findings"]
    record["findings"] = [{**spike, "kind": "dead_units", "tensor": "w3", "effects": [spike]}]
    path.write_text(json.dumps(record))
    (cause,) = tevent.diagnose(run)
    assert (cause.kind, [each.kind for each in cause.effects]) == ("dead_units", ["loss_spike"])
    with pytest.warns(TeventWarning, match="only an ignored finding is known"):
        assert tevent.diagnose(run, ignore="w3|loss") == []


def test_the_rank_that_closes_last_applies_the_size(out_dir, monkeypatch, rng):
    monkeypatch.setenv("WORLD_SIZE", "2")
    hooks, options = [], {"include_workers": "all", "retention": "250kB", "flush_seconds": 600}
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        hooks.append(hook := every_step(out_dir, **options, **ONLY_STATISTICS))
        for _ in range(500):
            hook.begin_step()
            for name in NAMES:
                hook.save_tensor(name, rng.normal(size=8))
    for hook in hooks:
        hook.close()
    assert size_of(out_dir) <= 250_000


def test_it_says_that_it_brings_a_run_of_format_1_up_to_date(out_dir):
    shutil.copytree(ROOT / "tests/fixtures/format-1-restarted", out_dir)
    before = tevent.create_trial(out_dir).events(columns=["name", "step", "digest"])
    assert lines_of("compact", out_dir, "--dry-run")[0].startswith("would rewrite")
    assert lines_of("compact", out_dir)[0].startswith("rewrote")
    assert tevent.create_trial(out_dir).events(columns=before.column_names) == before


def test_a_script_that_just_exits_keeps_only_the_last_values(out_dir, run_python):
    script = """
        import sys, tevent
        from tests.retention.test_retention import save_values
        settings = {"retention": {"value_steps": 2}, "save_config": {"save_interval": 1}}
        save_values(tevent.Hook.from_config(settings, out_dir=sys.argv[1]), range(12))
    """
    assert run_python(script, out_dir).stderr == ""
    assert list(tevent.create_trial(out_dir).tensor("large").values()) == [10, 11]


def test_a_hook_says_if_the_size_cannot_be_met(out_dir):
    save_values(hook := every_step(out_dir, retention="20kB"), range(3))
    with pytest.warns(TeventWarning, match="above the limit of 19.5 KiB: the newest steps"):
        hook.close()


def test_a_hook_that_cannot_compact_warns_and_records_on(out_dir, monkeypatch):
    def refuse(*_):
        raise PermissionError("no deleting here")

    monkeypatch.setattr("tevent._store.maintenance.rewriting.Rewriting.store_record", refuse)
    hook = every_step(out_dir, retention={"value_steps": 2})
    save_values(hook, range(5))
    with pytest.warns(TeventWarning, match="cannot compact .* no deleting here"):
        hook.close()
    assert len(tevent.create_trial(out_dir).tensor("large").values()) == 5


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("10GB", Retention(size=1e10)),
        (" 1.5 gib ", Retention(size=1.5 * 2**30)),
        ("7d", Retention(age=7 * 86400)),
        ("30 minutes", Retention(age=1800)),
        (datetime.timedelta(hours=1), Retention(age=3600)),
        ({"size": 1000, "age": "1w", "value_steps": None}, Retention(1000, 7 * 86400)),
        ({}, Retention()),
    ],
)
def test_the_forms_of_a_retention(given, meant):
    assert checked_retention(given) == meant


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ("10", SMDebugValueError, 'a size such as "10GB", or an age'),
        ("5m", SMDebugValueError, "30min"),
        ("0GB", SMDebugValueError, "above zero"),
        (1000, SMDebugTypeError, "a dict with size, age or value_steps"),
        (True, SMDebugTypeError, "not True"),
        ({"size": "7d"}, SMDebugValueError, "size must be a size"),
        ({"ages": "7d"}, SMDebugValueError, "did you mean 'age'"),
        ({"value_steps": 0}, SMDebugValueError, "1 or more"),
    ],
)
def test_a_wrong_retention_leaves_no_run(out_dir, given, error, message):
    with pytest.raises(error, match=message):
        tevent.Hook(out_dir, retention=given)
    assert not out_dir.exists()


def test_the_command_wants_units(original):
    assert "--size must be a size" in error_of("compact", original, "--size", "10")
