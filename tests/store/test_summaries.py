"""A summary makes questions cheap, and never changes their answers."""

import shutil
from unittest import mock

import numpy as np
import pytest

import tevent
from tests.cli.running import json_of
from tests.runs import eventually, every_step
from tests.trials.test_micro_batches import save
from tevent._store.read import row_groups
from tevent._store.read.summaries import greatest_of_each
from tevent._store.write import merger

STEPS = 1000


def train(hook, steps, rng):
    """Ten steps make a file."""
    for step in steps:
        hook.set_mode(tevent.modes.EVAL if step % 7 == 6 else tevent.modes.TRAIN)
        hook.begin_step(step)
        hook.save_scalar("loss", rng.normal())
        hook.save_tensor("text", "words")
        hook.save_tensor("x", rng.normal(size=4) + (np.nan if step in (77, 640) else 0))
        hook.session.record_state("stride/output", 2 if step < 50 else 1)
        if step < 300:
            save(hook, "output", rng.normal(size=3), "early")
        if step % 10 == 9:
            hook.flush()


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("long") / "run"
    with mock.patch.object(merger, "MERGE_SECONDS", 0), every_step(run) as hook:
        train(hook, range(STEPS), np.random.default_rng(0))
    return run


@pytest.fixture
def run(long_run, out_dir):
    return shutil.copytree(long_run, out_dir)


@pytest.fixture
def opened(monkeypatch):
    """The event files that have been opened."""
    found, parsed = set(), row_groups.RowGroups._parsed

    def noting(self, file, *rest):
        found.add(file)
        return parsed(self, file, *rest)

    monkeypatch.setattr(row_groups.RowGroups, "_parsed", noting)
    return found


def answers(run, **options):
    trial = tevent.create_trial(run, **options)
    last, x = trial.steps()[-1], trial.tensor("x")
    listings = [json_of("ls", run, *more) for more in ((), ("--mode", "eval"), ("--regex", "x|e"))]
    for listing in listings:
        del listing["bytes"]
        for tensor in listing["tensors"]:  # the cells' edges may differ, but not the extremes
            tensor["trend"] = "NaN" in tensor["trend"]
    return {
        "steps": [trial.steps(mode) for mode in tevent.modes],
        "names": (trial.tensor_names(), trial.has_tensor("stride/output"), trial.has_tensor("y")),
        "rows": [trial.events(steps=step).to_pylist() for step in (last, 255, 256)],
        "values": [x.value(s).tolist() for s in (last, 256)]
        + x.value(40, tevent.modes.EVAL).tolist(),
        "series": str([column.tolist() for column in x.series("max")]),
        "listings": listings,
    }


def assert_as_without_summaries(run, **options):
    found = answers(run, **options)
    (run / "meta/summaries").rename(run / "away")
    assert found == answers(run, **options)
    (run / "away").rename(run / "meta/summaries")


@pytest.mark.parametrize("range_steps", [None, (200, 700)])
def test_the_answers_are_those_of_the_rows(run, range_steps):
    assert_as_without_summaries(run, range_steps=range_steps)


def test_the_latest_step_and_a_listing_open_few_files(long_run, opened):
    assert len(list((long_run / "events").iterdir())) >= 100
    trial = tevent.create_trial(long_run)
    assert len(trial.events(steps=trial.steps()[-1])) >= 3
    assert len(opened) <= 17
    listing = json_of("ls", long_run)
    assert len(opened) <= 18
    assert listing["strides"] == {"output": 2}
    assert len(list((long_run / "meta/summaries").iterdir())) <= 2


def test_a_trend_shows_the_extremes_of_whole_windows(long_run):
    trend = {t["name"]: t["trend"] for t in json_of("ls", long_run)["tensors"]}["scalar/loss"]
    steps, losses = tevent.create_trial(long_run).tensor("scalar/loss").series()
    cells = (steps // 16) * 20 // 63
    for at, shown in enumerate(trend):
        assert shown in (losses[cells == at].min(), losses[cells == at].max())


def test_a_restart_gets_a_new_summary_of_the_steps_that_stay(run, rng, opened):
    with mock.patch.object(merger, "MERGE_SECONDS", 0), every_step(run, resume=True) as hook:
        hook.load_state_dict({"step": 504, "mode_steps": {"TRAIN": 432, "EVAL": 71}})
        train(hook, range(505, 520), rng)
    opened.clear()
    assert tevent.create_trial(run).steps() == list(range(520))
    assert len(opened) <= 4
    assert_as_without_summaries(run)


def test_a_summary_is_not_believed_once_its_files_have_changed(run):
    sorted((run / "events").iterdir())[2].unlink()
    with pytest.warns(tevent.exceptions.TeventWarning, match="no file holds rows"):
        assert 25 not in tevent.create_trial(run).steps()


def test_a_damaged_summary_is_passed_over(run):
    expected = answers(run)
    for path in (run / "meta/summaries").iterdir():
        path.write_bytes(path.read_bytes().replace(b'"x"', b'"y"'))
    assert answers(run) == expected
    tevent.compact(run)
    assert answers(run) == expected


def test_a_follower_sees_the_rows_after_the_summary(out_dir, rng, monkeypatch):
    monkeypatch.setattr(merger, "MERGE_SECONDS", 0)
    with every_step(out_dir) as hook:
        train(hook, range(170), rng)
        eventually(lambda: list(out_dir.glob("meta/summaries/*")))
        trial = tevent.create_trial(out_dir)
        assert trial.tensor("x").value(168).shape == (4,)
        train(hook, range(170, 520), rng)
        assert trial.steps() == list(range(519))
        assert [trial.tensor("x").value(step).shape for step in (200, 518)] == [(4,)] * 2


def test_names_without_end_cost_no_more_memory(out_dir, monkeypatch):
    monkeypatch.setattr(merger, "MERGE_SECONDS", 0)
    monkeypatch.setattr("tevent._store.write.summarising._MOST_CELLS", 10)
    with every_step(out_dir) as hook:
        for step in range(20):
            hook.begin_step()
            hook.save_scalar(f"at/{step}", step)
            hook.flush()
    trial = tevent.create_trial(out_dir)
    assert [summary.labels for summary in trial._run.reader.summaries().values()] == [None]
    assert len(trial.tensor_names()) == len(trial.steps()) == 20


@pytest.mark.parametrize("spread", [5, 10**9])
def test_the_greatest_row_of_each_step(rng, spread):
    columns = np.stack([rng.integers(spread, size=40), *rng.integers(-1, 2, (2, 40))])
    rows = sorted(map(tuple, columns.T.tolist()))
    assert greatest_of_each(columns).T.tolist() == [*map(list, {r[0]: r for r in rows}.values())]
