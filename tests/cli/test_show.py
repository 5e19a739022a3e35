import numpy as np
import pytest

import tevent
from tests.cli.running import error_of, invoke, json_of, lines_of, strict_json
from tests.runs import every_step, record_steps


def test_statistics_by_step_are_the_tensors_series(run, monkeypatch):
    monkeypatch.setattr("tevent.cli._commands.show._PAGE_ROWS", 7)
    monkeypatch.setattr("tevent.trials._overview._DESCRIBED_AT_ONCE", 9)
    tensor = tevent.create_trial(run).tensor("fc2.weight")
    rows = json_of("show", run, "fc2.weight")["rows"]
    for statistic in ("mean", "std", "min", "abs_max", "l2", "posinf_count"):
        steps, values = tensor.series(statistic)
        assert [row["step"] for row in rows] == steps.tolist()
        np.testing.assert_equal([float(row[statistic]) for row in rows], values)


def test_the_table_names_what_is_not_finite(run):
    assert lines_of("show", run, "fc2.weight", "--steps", "270:290") == [
        "fc2.weight: custom, float32, shape 64x32",
        "",
        "step  mode   mode_step  mean   std   min   max  abs_mean         l2  zeros  non-finite",
        " 270  TRAIN        270  1777  1182  -270  3824      1795  9.659e+04      1",
        " 280  TRAIN        280   inf   nan  -278   inf       inf        inf      1  1 +Inf",
    ]


def test_a_mode_counts_its_own_steps(run):
    table = lines_of("show", run, "scalar/loss", "--mode", "eval", "--steps", ":2")[2:]
    assert [line.split() for line in table] == [
        ["train_step", "step", "mode", "mode_step", "value"],
        ["390", "390", "EVAL", "0", "0.025"],
        ["390", "391", "EVAL", "1", "0.0225"],
    ]
    assert json_of("show", run, "fc1.weight", "--mode", "eval", "--step", 0)["step"] == 390


def test_one_value(run):
    expected = tevent.create_trial(run).tensor("fc1.weight").value(390)
    assert json_of("show", run, "fc1.weight", "--step", -1)["value"] == expected.tolist()
    assert "..." in invoke("show", run, "fc1.weight", "--step", 390).stdout
    whole = invoke("show", run, "fc1.weight", "--step", 390, "--full").stdout.partition("[")[2]
    printed = whole.replace("[", " ").replace("]", " ").split()
    assert list(map(float, printed)) == expected.ravel().tolist()


def test_a_step_without_values_shows_its_statistics_and_says_so(run):
    document = json_of("show", run, "gradient/fc1.weight", "--step", 80)
    assert (document["value"], document["mean"]) == (None, 10)
    assert "only statistics" in lines_of("show", run, "gradient/fc1.weight", "--step", 80)[-1]


def test_json_holds_every_dtype_exactly(odd_run, odd_values):
    def value(name):
        return json_of("show", odd_run, name, "--step", 0)["value"]

    assert value("bfloat16") == [*map(float, odd_values["bfloat16"][:2]), "NaN", 0]
    assert (value("uint64"), value("complex"), value("zero-d")) == ([2**64 - 1], [[3, 4]], 2.5)
    assert (value("words"), value("empty")) == (["a", "\x1b[2J"], [])


def test_every_call_of_a_step_is_listed_and_the_last_is_its_value(out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step()
        hook.save_tensor("x", np.array([np.nan]))
        hook.save_tensor("x", np.array([1.0, 3.0]))
    table = lines_of("show", out_dir, "x")[2:]
    assert [line.split()[:3] for line in table] == [
        ["step", "shape", "mean"],
        ["0", "1", "nan"],
        ["0", "2", "2"],
    ]
    document = json_of("show", out_dir, "x", "--step", 0)
    assert np.isnan(tevent.create_trial(out_dir).tensor("x").reduction_value(0, "mean"))
    assert (document["mean"], document["value"]) == ("NaN", [1, 3])


@pytest.mark.parametrize("elements", [5, 100])
def test_a_large_value_is_printed_as_json_piece_by_piece(run, monkeypatch, elements):
    whole = json_of("show", run, "fc2.weight", "--step", -1)
    monkeypatch.setattr("tevent.cli._commands.show._PAGE_ELEMENTS", elements)
    lines = lines_of("show", run, "fc2.weight", "--step", -1, "--json")
    assert strict_json("".join(lines)) == whole
    assert max(line.count(",") for line in lines[1:]) < elements


def test_a_name_without_its_prefix_is_completed(out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step()
        hook.save_scalar("loss", 1)
        hook.save_tensor("logs", np.ones(1))
    assert error_of("show", out_dir, "loss").endswith("did you mean 'scalar/loss'?")


def test_the_last_step_is_that_of_the_chosen_worker(out_dir, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    hooks = []
    for rank, steps in enumerate([3, 2]):
        monkeypatch.setenv("RANK", str(rank))
        hooks.append(record_steps(every_step(out_dir, include_workers="all"), steps))
    for hook in hooks:
        hook.close()
    assert json_of("show", out_dir, "x", "--step", -1, "--worker", "worker_1")["step"] == 1
