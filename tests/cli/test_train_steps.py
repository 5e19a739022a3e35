"""The commands on runs whose train steps are not their global steps, or that have none."""

import shutil

import numpy as np
import pytest

import tevent
from tests.cli.running import error_of, invoke, json_of, lines_of, strict_json
from tests.cli.training import LOSS, TRAINING, VALIDATION, train
from tests.conftest import ROOT
from tests.report.test_thinning import cells_of, embedded
from tests.runs import every_step, record_steps
from tests.tensorboard_export.test_tensorboard import histograms, scalars
from tevent.cli._opening import open_snapshot
from tevent.trials._live_feed import follow
from tevent.trials.trial import run_of

pytestmark = pytest.mark.slow

FORMAT_1 = ROOT / "tests/fixtures/format-1"
MEANS = {
    mode: [(step, np.mean(losses)) for step, losses in points.items()]
    for mode, points in (("TRAIN", TRAINING), ("EVAL", VALIDATION))
}


@pytest.fixture(scope="module")
def by_update(tmp_path_factory):
    """Global steps 0, 1, 5 and 6 train, each on two micro-batches."""
    return train(tmp_path_factory.mktemp("by_update") / "run")


@pytest.fixture(scope="module")
def by_call(tmp_path_factory):
    return train(tmp_path_factory.mktemp("by_call") / "run", steps_are_updates=False)


@pytest.fixture(params=["by_update", "by_call"])
def job(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def predictions(out_dir):
    with every_step(out_dir) as hook:
        hook.set_mode(tevent.modes.PREDICT)
        record_steps(hook, 3)
    return out_dir


def test_ls_leads_with_train_steps_and_names_classes(by_update):
    lines, document = lines_of("ls", by_update, "-r", "Loss_output"), json_of("ls", by_update)
    steps = "train steps 0 to 4; global steps: 10 saved, from 0 to 9 (TRAIN 4, EVAL 6)"
    assert lines[3].endswith(steps)
    assert lines[6].endswith("first at train step 2 (global step 5)")
    assert lines[-2].split()[:6] == ["name", "layer_type", "shape", "dtype", "train_step", "step"]
    assert lines[-1].split()[:6] == [LOSS, "L1Loss", "()", "float32", "4", "9"]
    assert (document["last_train_step"], document["last_step"]) == (4, 9)
    (output,) = (tensor for tensor in document["tensors"] if tensor["name"] == "1_output_0")
    assert (output["layer"], output["layer_type"]) == ("1", "ReLU")


def test_show_lists_the_series(job):
    rows = json_of("show", job, LOSS)["rows"]
    tensor = tevent.create_trial(job).tensor(LOSS)
    for statistic in ("mean", "max", "nan_count"):
        found = [[row["step"] for row in rows], [float(row[statistic]) for row in rows]]
        np.testing.assert_equal(found, list(map(list, tensor.series(statistic))))
    assert sum(row["batches"] for row in rows) == 14
    assert lines_of("show", job, "0_output_0")[0].startswith(
        "0_output_0: output of layer 0 (Linear)"
    )


@pytest.mark.parametrize("mode", ["TRAIN", "EVAL"])
def test_show_pools_the_batches_of_a_train_step(job, mode):
    for step, losses in (TRAINING if mode == "TRAIN" else VALIDATION).items():
        row = json_of("show", job, LOSS, "--train-step", step, "--mode", mode)
        np.testing.assert_equal(float(row["mean"]), np.mean(losses))
        assert (row["train_step"], row["batches"], row["value"]) == (step, len(losses), losses[-1])


def test_a_train_step_means_the_training_and_points_to_the_evaluation(job):
    result = invoke("show", job, LOSS, "--train-step", 2)
    assert result.stderr == "Train step 2 also has steps of mode EVAL; see --mode eval\n"
    assert "1 NaN" in result.stdout and "The last batch" in result.stdout
    assert json_of("show", job, LOSS, "--train-step", -1)["mean"] == 6
    assert error_of("show", job, LOSS, "--train-step", 9).endswith("train step 9; nearest saved: 4")
    assert "not both" in error_of("show", job, LOSS, "--train-step", 1, "--step", 1)


def test_ranges_of_train_steps_and_of_global_steps(by_update):
    def steps(*options):
        return [row["step"] for row in json_of("show", by_update, LOSS, *options)["rows"]]

    assert steps("--train-steps", "2:4") == [2, 3, 4, 5, 6]
    assert steps("--train-steps", "2:4", "--mode", "train") == [5, 6]
    assert steps("--steps", "2:4") == [2, 3]


def test_tail_gives_a_line_for_each_step(by_update):
    assert lines_of("tail", by_update, "-r", "Loss_output")[:6] == [
        f"step 0  TRAIN 0  {LOSS}=2",
        f"step 1  TRAIN 1  {LOSS}=5",
        f"step 2  EVAL 0  {LOSS}=10",
        f"train step 2 (global step 3)  EVAL 1  {LOSS}=20",
        f"train step 2 (global step 4)  EVAL 2  {LOSS}=60",
        f"train step 2 (global step 5)  TRAIN 2  {LOSS}=nan  NON-FINITE: {LOSS}",
    ]
    last = strict_json(lines_of("tail", by_update, "--json")[-2])
    assert (last["train_step"], last["step"]) == (4, 9)


def test_tail_keeps_the_micro_batches_that_it_has_told(out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step()
        hook.save_scalar("loss", 1)
        hook.flush()
        news = follow(run_of(open_snapshot(out_dir)), [], None, 1)
        told = [next(news)]
        for name, value in (("loss", 5), ("rate", 7), ("loss", np.nan), ("loss", 1)):
            hook.save_scalar(name, value)
            hook.flush()
            told.append(next(news))
    expected = [{"scalar/loss": 1}, {"scalar/loss": 3}, {"scalar/rate": 7}]
    expected += [{"scalar/loss": np.nan}] * 2
    np.testing.assert_equal([event["values"] for event in told], expected)
    assert [event["rows"] for event in told] == [1] * 5


def test_export_writes_every_batch_of_a_train_step(job):
    document = json_of("export", job, "x.npz", "--train-step", 2)
    tensors = {tensor["name"]: tensor for tensor in document["tensors"]}
    assert document["train_step"] == tensors[LOSS]["train_step"] == 2
    assert tensors[LOSS]["earlier_batches"] == [f"{LOSS}#0"]
    weight = tensors["Sequential_0.weight"]
    assert (weight["layer"], weight["layer_type"], weight["earlier_batches"]) == ("0", "Linear", [])
    with np.load("x.npz") as archive:
        np.testing.assert_equal([archive[f"{LOSS}#0"], archive[LOSS]], TRAINING[2])
    lines = lines_of("export", job, "x.npz", "--train-step", 2, "--mode", "eval", "-r", LOSS)
    assert "of train step 2 (global steps " in lines[0] and "earlier batches" in lines[1]
    with np.load("x.npz") as archive:
        assert [archive[LOSS + end] for end in ("#0", "#1", "")] == VALIDATION[2]


def test_an_earlier_batch_never_takes_another_tensors_key(out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step()
        for value, name in enumerate(["loss", "loss", "loss#0"]):
            hook.save_tensor(name, np.array(value))
    lines_of("export", out_dir, "x.npz")
    with np.load("x.npz") as archive:
        assert dict(archive) == {"loss#0": 0, "loss": 1, "loss%230": 2}


def test_tensorboard_has_a_point_for_each_global_step(by_update):
    lines_of("export", by_update, "--tensorboard", "board")
    trial = tevent.create_trial(by_update)
    steps, means = trial.tensor(LOSS).series()
    found = sorted(scalars("board/TRAIN")[LOSS] + scalars("board/EVAL")[LOSS])
    np.testing.assert_equal(found, list(zip(steps, means, strict=True)))
    (targets,) = (h for tag, h in histograms("board/TRAIN").items() if "Loss_input_1" in tag)
    assert [(step, h.num, h.min, h.max) for step, h in targets[:2]] == [(0, 2, 1, 3), (1, 2, 2, 8)]
    assert scalars("board/TRAIN")["nonfinite/L1Loss_input_1"] == [(5, 1)]


def test_tensorboard_by_train_step(job):
    lines_of("export", job, "--tensorboard", "board", "--axis", "train_step")
    for mode, expected in MEANS.items():
        np.testing.assert_equal(scalars(f"board/{mode}")[LOSS], expected)
    weights = histograms("board/TRAIN")["weights/Sequential_0.weight"]
    assert [(step, histogram.num) for step, histogram in weights] == [(s, 1) for s in range(4)]


def report_of(folder, *arguments):
    lines_of("report", *arguments, "-o", folder / "r.html")
    return embedded(folder / "r.html")


def test_the_report_lays_validation_over_training(job, tmp_path):
    (run,) = report_of(tmp_path, job)
    assert (run["axis"], run["firstStep"], run["lastStep"]) == ("train_step", 0, 4)
    assert run["nonfinite"]["place"] == 2
    for mode, expected in MEANS.items():
        cells = cells_of(run, LOSS, mode)
        for side in ("meanLow", "meanHigh"):
            np.testing.assert_equal(list(zip(cells["step"], cells[side], strict=True)), expected)
    assert cells_of(run, LOSS, "TRAIN")["marks"].tolist() == [0, 0, 1, 0]
    assert cells_of(run, LOSS, "EVAL")["maxHigh"].tolist() == [60, 9]


def test_two_data_sets_are_never_averaged(out_dir, tmp_path):
    with every_step(out_dir) as hook:
        hook.set_mode(tevent.modes.TRAIN)
        record_steps(hook, 1)
        hook.set_mode(tevent.modes.EVAL)
        for losses in ([1, 3], [10, 20, 60]):
            for loss in losses:
                hook.begin_step()
                hook.save_tensor("loss", np.array(loss, float), "losses")
            hook.save_scalar("val_loss", np.mean(losses))
    (run,) = report_of(tmp_path, out_dir)
    lines_of("export", out_dir, "--tensorboard", "board", "--axis", "train_step")
    for name in ("loss", "scalar/val_loss"):
        row = json_of("show", out_dir, name, "--train-step", 1)
        assert [each["mean"] for each in (*row["earlier_evaluations"], row)] == [2, 30]
        assert "Evaluation 2 of 2" in lines_of("show", out_dir, name, "--train-step", 1)
        cells = cells_of(run, name, "EVAL")
        assert (cells["meanLow"].tolist(), cells["meanHigh"].tolist()) == ([2], [30])
        assert scalars("board/EVAL")[name] == [(1, 2), (1, 30)]


def test_the_reports_options(by_update, tmp_path):
    (run,) = report_of(tmp_path, by_update, "--from-train-step", 2, "--to-train-step", 3)
    assert cells_of(run, LOSS, "TRAIN")["step"].tolist() == [2, 3]
    assert cells_of(run, LOSS, "EVAL")["meanHigh"].tolist() == [30]
    (run,) = report_of(tmp_path, by_update, "--axis", "step", "--to-train-step", 2)
    assert cells_of(run, LOSS, "EVAL")["meanHigh"].tolist() == [10, 20, 60]
    assert report_of(tmp_path, by_update, "--from-train-step", 99)[0]["series"] == []
    assert "not both" in error_of("report", by_update, "--to-step", 1, "--to-train-step", 1)


def test_check_and_explain_lead_with_train_steps(by_update):
    for command in ("check", "explain"):
        assert "train step 2 (global step 5)" in invoke(command, by_update, code=1).stdout
    assert "    step 1  8" in lines_of("explain", by_update, code=1)
    document = strict_json(invoke("check", by_update, "--rule=default", "--json", code=1).stdout)
    fired = document["runs"][0]["rules"][0]
    assert (fired["last_firing_train_step"], fired["last_firing_step"]) == (2, 5)


def test_diff_finds_a_nan_in_a_micro_batch_that_one_run_lacks(tmp_path):
    for name, losses in (("a", [1]), ("b", [1, np.nan, 1])):
        with every_step(tmp_path / name) as hook:
            hook.set_mode(tevent.modes.EVAL)
            record_steps(hook, 2)
            for loss in losses:
                hook.save_scalar("loss", loss)
    assert "differs at train step 0 (global step 1)" in lines_of("diff", "a", "b", code=1)[0]


def test_a_job_that_only_predicts_is_charted_by_global_step(predictions, tmp_path):
    (run,) = report_of(tmp_path, predictions)
    assert (run["axis"], cells_of(run, "x")["step"].tolist()) == ("step", [0, 1, 2])
    assert [line.split()[:2] for line in lines_of("show", predictions, "x")[2:]] == [
        ["train_step", "step"],
        *(["0", str(step)] for step in range(3)),
    ]


def test_a_run_without_train_steps_says_so(by_update, tmp_path):
    for command in (
        ["show", FORMAT_1, "scalar/mark", "--train-step", 0],
        ["show", FORMAT_1, "scalar/mark", "--train-steps", ":"],
        ["export", FORMAT_1, "--train-step", 0],
        ["report", FORMAT_1, "--to-train-step", 3],
    ):
        assert "recorded without train steps; use --" in error_of(*command)
    for command in (["report", FORMAT_1], ["export", FORMAT_1, "--tensorboard"]):
        assert "without a train step" in error_of(*command, "--axis", "train_step")
    for command in ("ls", "tail"):
        assert "train step" not in invoke(command, FORMAT_1).stdout.replace("_", " ")
    assert json_of("ls", FORMAT_1)["last_train_step"] is None
    assert {run["axis"] for run in report_of(tmp_path, by_update, FORMAT_1)} == {"step"}


def test_an_older_run_that_was_continued_shows_what_it_has(out_dir, tmp_path):
    shutil.copytree(FORMAT_1, out_dir)
    with tevent.Hook(out_dir, resume=True) as hook:
        hook.set_mode(tevent.modes.EVAL)
        for _ in range(2):
            hook.begin_step()
            hook.save_scalar("mark", 1)
    first, *_, last = (line.split()[0] for line in lines_of("show", out_dir, "scalar/mark")[3:])
    assert (first, last) == ("-", str(hook.train_step))
    assert json_of("show", out_dir, "scalar/mark", "--train-step", -1)["batches"] == 2
    assert report_of(tmp_path, out_dir)[0]["axis"] == "step"


def test_config_and_gaps_are_shown_as_text(tmp_path):
    for name, rate in (("a", 0.1), ("b", 0.2)):
        with every_step(tmp_path / name, config={"rate": rate, "note": "\x1b[2J\n"}) as hook:
            for _ in range(12):
                record_steps(hook, 1).save_scalar("loss", 1)
            with pytest.warns(tevent.exceptions.TeventWarning):
                hook.session.report_gap("key", "no \x1b[1mgradients")
    for command in (["ls", "a"], ["show", "a", "x"], ["show", "a", "x", "--step", 0]):
        lines = [line.split(maxsplit=1) for line in lines_of(*command)]
        assert ["config", r"rate=0.1, note=\x1b[2J\n"] in lines
        assert ["gap", r"no \x1b[1mgradients"] in lines
        document = json_of(*command)
        assert (document["config"]["rate"], document["gaps"]) == (0.1, ["no \x1b[1mgradients"])
    assert json_of("explain", "a")["not_recorded"] == document["gaps"]
    assert json_of("check", "a")["runs"][0]["not_recorded"] == document["gaps"]
    (run,) = report_of(tmp_path, "a")
    assert run["hasGaps"] and "no \x1b[1mgradients" in run["limits"][0] and run["tone"] == ""
    assert "config rate: 0.1 against 0.2" in lines_of("diff", "a", "b")
    assert json_of("diff", "a", "b")["config"] == {"rate": [0.1, 0.2]}
