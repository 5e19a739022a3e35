import shutil
import threading

import numpy as np
import pytest

import tevent
from tests.cli.running import invoke, lines_of, strict_json
from tests.runs import every_step, record_steps
from tevent._core.recorder import Request
from tevent._store.firings import Firing
from tevent.cli._opening import open_snapshot
from tevent.exceptions import RunNotFound, TeventWarning
from tevent.trials._live_feed import follow
from tevent.trials.trial import run_of


def test_a_finished_run_gives_its_last_lines(run):
    assert lines_of("tail", run, "-n", 2) == [
        "train step 390 (global step 398)  EVAL 8  scalar/loss=0.005",
        "train step 390 (global step 399)  EVAL 9  scalar/loss=0.0025",
        "the run has finished",
    ]
    assert lines_of("tail", run)[0].endswith("scalar/loss=0.025  NON-FINITE: fc2.weight")
    assert lines_of("tail", run, "-n", 0) == ["the run has finished"]
    assert len(lines_of("tail", run, "-n", 10**20)) == 401


def test_chosen_tensors_as_json_lines(run):
    lines = lines_of("tail", run, "-n", 2, "-r", "^fc[12]\\.", "--statistic", "max", "--json")
    *steps, end = map(strict_json, lines)
    assert [(news["step"], news["values"]) for news in steps] == [
        (step, {"fc1.weight": 2047 - step, "fc2.weight": "Infinity"}) for step in (380, 390)
    ]
    assert end == {"event": "end", "status": "finished", "error": None}


def test_a_pattern_that_matches_nothing_is_pointed_out(run):
    with pytest.warns(TeventWarning, match="did you mean 'scalar/loss'"):
        list(follow(run_of(open_snapshot(run)), ["scalar/los$"], None, 10))


@pytest.mark.slow
def test_it_follows_rows_firings_and_a_restart_to_the_end(out_dir):
    hook = record_steps(every_step(out_dir), 2)
    news = follow(run_of(open_snapshot(out_dir)), ["x"], None, 1)
    assert next(news)["values"] == {"x": 1}

    record_steps(hook, 2)
    hook.save_tensor("x", np.array([-7.0]))
    hook.save_tensor("other", np.array([np.inf]))
    hook.flush()
    told = [next(news) for _ in range(3)]
    assert [(n["step"], n["values"]["x"], n["nonfinite"]) for n in told] == [
        (2, 2, []),
        (3, 3, []),
        (3, -7, ["other"]),
    ]

    tevent.create_trial(out_dir)._run.store_firings([Firing("R", 1, "x", None, np.nan, 0.0, "why")])
    assert next(news)["message"] == "why"

    hook.load_state_dict({"step": 1, "mode_steps": {"GLOBAL": 1}})
    record_steps(hook, 1, offset=100).close()
    assert [(n["event"], n.get("step"), n.get("values")) for n in news] == [
        ("restart", 2, None),
        ("step", 2, {"x": 102}),
        ("end", None, None),
    ]


def test_a_failed_run_exits_with_1(out_dir):
    with pytest.raises(KeyError), every_step(out_dir) as hook:
        hook.begin_step()
        hook.save_tensor("error", np.array([-1.0, -2.0]), "losses")
        hook.save_scalar("accuracy", 0.5)
        raise KeyError
    assert lines_of("tail", out_dir, code=1) == [
        "step 0  error=-1.5  scalar/accuracy=0.5",
        "the run has failed: KeyError",
    ]


@pytest.mark.filterwarnings("ignore::tevent.exceptions.TeventWarning")
def test_a_finished_run_that_lost_rows_exits_with_2(out_dir):
    record_steps(every_step(out_dir), 3).close()
    (earlier,) = (out_dir / "events").iterdir()
    record_steps(every_step(out_dir, resume=True), 3).close()
    invoke("tail", out_dir, code=0)
    earlier.unlink()
    assert "rows are lost" in invoke("tail", out_dir, code=2).stderr


def test_it_waits_for_a_job_if_asked(out_dir):
    job = threading.Timer(0.1, lambda: record_steps(every_step(out_dir), 1).close())
    job.start()
    assert invoke("tail", out_dir, "--wait", 60).stdout.endswith("the run has finished\n")
    job.join()


@pytest.mark.filterwarnings("ignore:.*deleted")
def test_it_ends_when_the_run_is_deleted(out_dir):
    record_steps(every_step(out_dir), 1)
    news = follow(run_of(open_snapshot(out_dir)), [], None, 1)
    next(news)
    shutil.rmtree(out_dir)
    with pytest.raises(RunNotFound, match="deleted"):
        next(news)


def test_a_nan_that_only_a_capture_holds_is_told(out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step()
        for name, value in {"capture/offender": np.nan, "capture/MSELoss_output_0": 1.0}.items():
            hook.session.sink.record(Request(name, "capture", keep=True), np.array([value]))
    assert lines_of("tail", out_dir)[0] == "step 0  2 tensors  NON-FINITE: capture/offender"
