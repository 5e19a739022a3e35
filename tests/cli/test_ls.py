import numpy as np
import pyarrow as pa
import pytest

import tevent
from tests.cli.running import json_of, lines_of
from tests.runs import every_step, record_steps
from tevent._store.firings import Firing
from tevent._store.read import reader
from tevent.trials._overview import survey
from tevent.trials._run import Subset
from tevent.trials._trends import Trends

STATISTICS = ("min", "max", "mean", "std", "abs_min", "abs_max", "abs_mean", "l2")


def by_name(document):
    return {tensor["name"]: tensor for tensor in document["tensors"]}


def test_it_states_the_facts_of_the_run(run):
    document = json_of("ls", run)
    size = sum(file.stat().st_size for file in run.rglob("*") if file.is_file())
    assert document["bytes"] == size
    lines = lines_of("ls", run)
    assert lines.pop(5).startswith("cost ")
    assert lines[:6] == [
        f"run      {run}",
        "status   finished",
        "workers  worker_0",
        "steps    train steps 0 to 390; "
        "global steps: 400 saved, from 0 to 399 (TRAIN 390, EVAL 10)",
        f"size     {size / 2**10:.1f} KiB",
        "tensors  5, in 559 rows; 2 with NaN or Inf, first at step 280",
    ]


@pytest.mark.parametrize("piece_rows", [1, 1 << 16])
def test_latest_statistics_are_those_that_the_trial_gives(run, piece_rows, monkeypatch):
    monkeypatch.setattr(reader, "_PIECE_ROWS", piece_rows)
    trial, tensors = tevent.create_trial(run), by_name(json_of("ls", run))
    assert list(tensors)[:3] == ["fc1.weight", "fc2.weight", "fc10.weight"]
    assert sorted(tensors) == trial.tensor_names()
    for name, listed in tensors.items():
        tensor = trial.tensor(name)
        assert (listed["step"], listed["rows"]) == (tensor.steps()[-1], len(tensor.steps()))
        for statistic in STATISTICS:
            expected = tensor.reduction_value(listed["step"], statistic)
            np.testing.assert_equal(float(listed[statistic]), expected)


def test_the_trend_shows_one_spike_and_one_nan_among_400_steps(run):
    loss = by_name(json_of("ls", run))["scalar/loss"]
    assert (loss["trend"][170 // 20], loss["trend"][333 // 20]) == (5.0, "NaN")
    assert loss["first_nonfinite_step"] == 333
    *_, sparkline, _, step = lines_of("ls", run)[-1].split()
    assert (sparkline.index("█"), sparkline.index("!"), step) == (8, 16, "333")
    assert sparkline.count("█") == sparkline.count("!") == 1


@pytest.mark.parametrize("jump", [0.7, -0.7, 1.7e308])
def test_thinning_keeps_a_spike_or_a_dip_wherever_it_lies(rng, jump):
    steps = np.arange(10_000)
    for at in rng.integers(len(steps), size=20):
        values, trends = 1 - steps / len(steps), Trends(steps, 20)
        values[at] += jump
        for part in np.array_split(rng.permutation(steps), 3):
            trends.add(np.zeros(len(part), int), part, values[part], np.ones(len(part), bool))
        assert trends.of(0).peak[at // 500] == values[at]
        assert {"▁", "█"} <= set(trends.of(0).sparkline())


def test_options_choose_the_rows_and_the_statistic(run):
    assert list(by_name(json_of("ls", run, "-r", "^fc1", "-r", "loss"))) == [
        *("fc1.weight", "fc10.weight", "scalar/loss")
    ]
    assert list(by_name(json_of("ls", run, "-c", "gradients"))) == ["gradient/fc1.weight"]
    weight = by_name(json_of("ls", run, "--mode", "eval", "--statistic", "min"))["fc1.weight"]
    assert (weight["rows"], weight["mode_step"]) == (1, 0)
    assert weight["trend"] == [-390, *[None] * 9]


def test_a_nan_on_another_worker_or_in_an_earlier_call_is_marked(out_dir, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    hooks = []
    for rank, calls in enumerate([[[1, 2], [3, 4]], [[5, 6], [np.nan, 8]]]):
        monkeypatch.setenv("RANK", str(rank))
        hooks.append(hook := every_step(out_dir, include_workers="all"))
        hook.begin_step()
        for value in calls:
            hook.save_tensor("x", np.array(value, float))
        hook.save_tensor("x", np.full(2, 10.0 + rank))
    for hook in hooks:
        hook.close()
    (both,), (first,), (second,) = (
        json_of("ls", out_dir, *more)["tensors"]
        for more in ([], ["--worker", "worker_0"], ["--worker", "worker_1"])
    )
    assert (both["mean"], both["first_nonfinite_step"], both["trend"]) == (10, 0, ["NaN"])
    assert (first["first_nonfinite_step"], second["mean"]) == (None, 11)


def test_it_tells_of_failure_restarts_and_firings_and_hides_abandoned_steps(out_dir):
    record_steps(every_step(out_dir), 9).close()
    with pytest.raises(KeyError), every_step(out_dir, resume=True) as hook:
        hook.load_state_dict({"step": 2, "mode_steps": {"GLOBAL": 2}})
        record_steps(hook, 2, offset=100)
        raise KeyError
    firing = Firing("Overfit", 4, None, None, np.nan, 1.0, "too good")
    tevent.create_trial(out_dir)._run.store_firings([firing])
    lines, document = lines_of("ls", out_dir), json_of("ls", out_dir)
    assert "status   failed (KeyError), 2 attempts" in lines
    assert "rules    Overfit fired at step 4: too good" in lines
    assert document["tensors"][0]["trend"] == [0, 1, 2, 103, 104]


def test_a_run_without_rows(out_dir):
    every_step(out_dir).flush()
    assert "steps    none saved" in lines_of("ls", out_dir)
    assert json_of("ls", out_dir)["tensors"] == []


def test_what_has_no_statistics_shows_none(odd_run):
    tensors = by_name(json_of("ls", odd_run))
    for name in ("words", "empty"):
        assert (tensors[name]["mean"], tensors[name]["trend"]) == (None, [None])
        assert tensors[name]["first_nonfinite_step"] is None


@pytest.mark.slow
def test_rows_are_not_kept_in_memory(out_dir, monkeypatch):
    monkeypatch.setattr(reader, "_PIECE_ROWS", 1)
    with every_step(out_dir) as hook:
        for _ in range(2500):
            hook.begin_step()
            for name in range(100):
                hook.save_scalar(f"s{name}", 1.0)
    trial, held, before = tevent.create_trial(out_dir), [], pa.total_allocated_bytes()
    tensors = survey(
        trial._run, Subset(), 20, advance=lambda _: held.append(pa.total_allocated_bytes())
    )
    assert sum(tensor.rows for tensor in tensors) == 250_000
    assert max(held) - before < 250_000 * 16  # the columns that are read take over 64 bytes a row
