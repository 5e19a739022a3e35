"""What holds for every detector: long runs, live runs, seams, damage and odd records."""

import dataclasses
import json

import numpy as np
import pytest

import tevent
from tevent._core.recorder import Request
from tevent.analysis._diagnosis import diagnosis, sample, stretch
from tevent.analysis._diagnosis.changes import lasting
from tevent.analysis._diagnosis.detectors import OF_EVENTS, OF_TRENDS
from tevent.analysis._diagnosis.kinds import KINDS
from tevent.exceptions import DamagedRunError, RunNotFound, TeventWarning
from tevent.trials.trial import run_of


def record(out_dir, steps, change=lambda step, row: None, **options):
    """Two layers that learn. `change` may edit each step's tensors."""
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.5, (2, 4, 4))
    with tevent.Hook(out_dir, **options) as hook:
        for step in range(steps):
            hook.begin_step()
            row = {
                "parameter": weights,
                "gradient": rng.normal(0, 1, weights.shape),
                "update": rng.normal(0, 1e-3, weights.shape),
                "input": rng.normal(0, 1, (8, 4)),
                "loss": (1 + 1 / (1 + 20 * step / steps)) * rng.normal(1, 0.01),
            }
            change(step, row)
            save = hook.session.sink.record
            save(Request("Net_input_0", "input", layer="", layer_type="Net"), row["input"])
            for kind in ("parameter", "gradient", "update"):
                for layer, value in zip("ab", row[kind], strict=True):
                    name = f"{kind}/Net_{layer}.weight".removeprefix("parameter/")
                    save(Request(name, kind, layer=layer, layer_type="Linear"), value)
            hook.save_scalar("loss", row["loss"])
            weights += row["update"]
    return tevent.create_trial(out_dir)


def places(findings):
    return [(finding.kind, finding.module, finding.step) for finding in findings]


def three_events(step, row):
    row["input"] *= 100 if step == 301 else 1
    row["parameter"][1] *= 3 if step == 777 else 1
    row["loss"] *= 5 if 1201 <= step < 1205 else 1


EVENTS = [
    ("corrupt_batch", None, 301),
    ("unexplained_change", "b", 777),
    ("loss_spike", None, 1201),
]


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    return record(tmp_path_factory.mktemp("eventful") / "run", 1500, three_events)


def test_each_fault_is_one_finding_of_plain_json(eventful):
    findings = tevent.diagnose(eventful)
    assert places(findings) == EVENTS
    assert findings == tevent.diagnose(eventful.path)
    for finding in findings:
        evidence = json.loads(json.dumps(dataclasses.asdict(finding), allow_nan=False))["evidence"]
        assert 0 < len(evidence["steps"]) == len(evidence["values"]) <= 200
        assert f"step {finding.step}" in finding.message
    assert max(findings[0].evidence["values"]) > 50


def test_a_single_step_is_found_in_a_run_too_long_to_hold(eventful, monkeypatch):
    monkeypatch.setattr(diagnosis, "_PIECE_ROWS", 800)
    monkeypatch.setattr(stretch, "_RECENT_ROWS", 1600)
    monkeypatch.setattr(sample, "_MOST_STEPS", 100)
    monkeypatch.setattr(sample, "_MOST_POINTS", 64)
    (engine := diagnosis.Diagnosis(eventful)).read()
    assert places(engine.findings(is_over=True)) == EVENTS
    held = [*engine._stretch._overviews.values(), *engine._stretch._recent.values()]
    assert sum(each.rows for each in held) < run_of(eventful).row_count() / 3


@pytest.mark.parametrize("size", [37, 400])
def test_steps_that_come_one_piece_at_a_time_give_the_same(eventful, size):
    engine, run = diagnosis.Diagnosis(eventful), run_of(eventful)
    for first in range(0, 1500, size):
        engine.add(run.rows_at(list(range(first, min(first + size, 1500)))))
        assert len(engine.findings(is_over=False)) == sum(e[2] < first + size for e in EVENTS)
    assert engine.findings(is_over=True) == tevent.diagnose(eventful)


def test_what_follows_from_a_fault_is_its_effect(out_dir):
    def change(step, row):
        row["parameter"][0] *= 3 if step == 50 else 1
        row["loss"] *= 5 if 50 <= step < 55 else np.nan if step >= 60 else 1

    (finding,) = tevent.diagnose(record(out_dir, 70, change))
    assert places([finding]) == [("unexplained_change", "a", 50)]
    assert [effect.kind for effect in finding.effects] == ["loss_spike", "nonfinite"]


def test_what_is_merely_unusual_counts_only_if_harm_follows(tmp_path):
    def large_inputs(step, row):
        row["input"] *= 6

    def and_no_progress(step, row):
        row["input"] *= 6
        row["loss"] = 2.0

    assert tevent.diagnose(record(tmp_path / "a", 120, large_inputs)) == []
    assert tevent.diagnose(record(tmp_path / "b", 120, lambda _, row: row.update(loss=2.0))) == []
    found = tevent.diagnose(record(tmp_path / "c", 120, and_no_progress))
    assert places(found) == [("inputs_not_normalized", None, 0)]


def test_a_spike_names_the_layer_that_moved_first(out_dir):
    def change(step, row):
        row["gradient"][1] *= 50 if 94 <= step < 103 else 1
        row["loss"] *= 5 if 100 <= step < 104 else 1

    (finding,) = tevent.diagnose(record(out_dir, 150, change))
    assert places([finding]) == [("loss_spike", "b", 100)]
    assert "the gradient of layer b (Linear) moved first, 6 steps earlier" in finding.message


@pytest.mark.filterwarnings("ignore::tevent.exceptions.TeventWarning")
def test_nothing_is_compared_across_a_seam_and_each_side_has_its_nan(out_dir):
    def nan_at_the_end(step, row):
        row["loss"] = np.nan if step == 59 else row["loss"] / (1 + step)

    record(out_dir, 60, nan_at_the_end)
    trial = record(out_dir, 60, nan_at_the_end, resume=True)
    assert trial.seams() == [60]
    assert places(tevent.diagnose(trial)) == [("nonfinite", None, 59), ("nonfinite", None, 119)]


def losses(out_dir, values, rates=None):
    with tevent.Hook(out_dir) as hook:
        for step, value in enumerate(values):
            hook.begin_step()
            hook.save_scalar("loss", value)
            if rates is not None:
                hook.save_scalar("learning_rate", rates[step])
    return tevent.create_trial(out_dir)


@pytest.mark.parametrize(("first", "starts"), [(2, [300]), (2, [300, 500, 800]), (10.5, [300])])
def test_a_spike_counts_beside_others_and_after_a_high_start(out_dir, rng, first, starts):
    values = (0.5 + (first - 0.5) * 0.95 ** np.arange(1000)) * rng.normal(1, 0.02, 1000)
    for start in starts:
        values[start : start + 5] = 4.5
    assert places(tevent.diagnose(losses(out_dir, values))) == [("loss_spike", None, 300)]


def test_a_rate_of_zero_may_be_a_warm_up_until_the_run_ends(out_dir):
    (engine := diagnosis.Diagnosis(losses(out_dir, np.ones(90), np.zeros(90)))).read()
    assert engine.findings(is_over=False) == []
    assert places(engine.findings(is_over=True)) == [("learning_rate_zero", None, 0)]


def test_a_loss_and_a_rate_are_enough_to_blame_the_rate(out_dir):
    steps = np.arange(100)
    trial = losses(out_dir, np.where(steps > 60, 9, 2 - steps / 100), np.where(steps < 60, 0.01, 1))
    assert places(tevent.diagnose(trial)) == [("learning_rate_too_high", None, 60)]


def test_an_earlier_attempts_nan_does_not_hide_a_new_one(out_dir):
    trial = losses(out_dir, np.where(np.arange(90) % 40 == 30, np.nan, 1))
    (engine := diagnosis.Diagnosis(trial, since=50)).read()
    assert places(engine.findings(is_over=False)) == [("nonfinite", None, 70)]


def test_a_detector_that_fails_spares_the_others_and_is_told_of(eventful, monkeypatch):
    monkeypatch.setitem(OF_TRENDS, lambda history: 1 / 0, ("dead_units",))
    assert places(tevent.diagnose(eventful)) == EVENTS
    with pytest.warns(TeventWarning, match="ZeroDivisionError"):
        assert tevent.diagnose(eventful, ignore="input|loss|weight") == []


def test_ignored_names_are_passed_over(eventful):
    assert places(tevent.diagnose(eventful, ignore=["input", "loss"])) == EVENTS[1:2]


def test_a_damaged_run_is_not_called_healthy(out_dir):
    record(out_dir, 30)
    (path,) = (out_dir / "events").iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DamagedRunError), pytest.warns(TeventWarning):
        tevent.diagnose(out_dir)


def test_a_run_with_nothing_to_go_by_says_so(out_dir):
    with tevent.Hook(out_dir) as hook:
        hook.save_scalar("accuracy", 0.5)
    with pytest.warns(TeventWarning, match="too little"):
        assert tevent.diagnose(out_dir) == []


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(RunNotFound):
        tevent.diagnose(tmp_path / "missing")
    with pytest.raises(TypeError):
        tevent.diagnose(7)


def test_every_kind_has_a_detector():
    detected = {kind for kinds in (*OF_TRENDS.values(), *OF_EVENTS.values()) for kind in kinds}
    assert detected | {"nonfinite", "odd_rank", "replicas_differ"} == set(KINDS)
    assert all(kind.leads_to <= set(KINDS) for kind in KINDS.values())


@pytest.mark.parametrize(
    ("column", "since"),
    [
        ("0011111", 2),
        ("1011111", 2),
        ("1110111", 0),
        ("1111110", -1),
        ("0000011", -1),
        ("01?1?1?", 1),
    ],
)
def test_lasting(column, since):
    marks = np.array(list(column))
    assert lasting(marks == "1", marks != "?") == since


NAMES = {
    "parameter": "Net_{}.weight",
    "gradient": "gradient/Net_{}.weight",
    "update": "update/Net_{}.weight",
    "output": "{}_output_0",
}
CLASSES = ["Linear", "ReLU", "Tanh", "Embedding", "LayerNorm", "Softmax", None]
SHAPES = [(), (0,), (3,), (4, 4), (12, 4), (2, 3, 12)]


@pytest.mark.filterwarnings("ignore::tevent.exceptions.TeventWarning")
@pytest.mark.parametrize("seed", range(80))
def test_no_record_makes_a_detector_raise(out_dir, seed):
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    requests = [Request("Net_input_0", "input", layer="", layer_type="Net")]
    loss = pick(["mse_loss", "CrossEntropyLoss", "BCEWithLogitsLoss", "nll_loss"])
    requests += [Request(f"{loss}_input_{k}", "input") for k in range(2)]
    requests += [Request(f"{loss}_output_0", "loss"), Request("scalar/val_loss", "scalar")]
    for name in ("learning_rate", "learning_rate.1", "loss_scale", "step_skipped"):
        requests.append(Request(f"scalar/{name}", "scalar"))
    for layer in "abcdefg"[: rng.integers(8)]:
        owner = {"layer": layer, "layer_type": kind} if (kind := pick(CLASSES)) else {}
        requests += [Request(name.format(layer), kind, **owner) for kind, name in NAMES.items()]
    kinds = [kind for kind in (*NAMES, "input", "loss", "scalar") if rng.random() < 0.8]
    plans = [
        (
            request,
            () if request.kind in ("loss", "scalar") else pick(SHAPES),
            pick([np.float32, np.float16, np.float64]),
            pick([1, 1, 1, 2, 7, 100]),
            pick([0, 0, 0, 20]),
            pick([1, 1, 0.8, 1.3]),
            pick([1, 0, 0, 1e-8, 1e3, np.nan, np.inf]),
            pick([np.abs, np.positive, np.ones_like, lambda x: -np.abs(x)]),
        )
        for request in requests
        if request.kind in kinds and rng.random() < 0.9
    ]
    steps = pick([1, 3, 40, 130])
    with tevent.Hook(out_dir) as hook, np.errstate(all="ignore"):
        for step in range(steps):
            hook.set_mode(tevent.modes.EVAL if step % 20 == 19 else tevent.modes.TRAIN)
            hook.begin_step()
            for state in (
                "training/a",
                "modal/a",
                "uncleared/Net_a.weight",
                "trainable/Net_a.weight",
            ):
                hook.session.record_state(state, pick([0, 1]) if step < 5 else seed % 2)
            for request, shape, dtype, stride, first, growth, later, form in plans:
                if step >= first and step % stride == 0:
                    size = growth**step * (later if step > steps / 2 else 1)
                    value = np.asarray(form(rng.normal(0, 1, shape)) * size, dtype)
                    hook.session.sink.record(request, value)
    (engine := diagnosis.Diagnosis(tevent.create_trial(out_dir))).read()
    findings = engine.findings(is_over=bool(seed % 3))
    assert engine._stretch.failure is None
    for finding in findings:
        json.dumps(dataclasses.asdict(finding), allow_nan=False)
        assert 0 <= finding.step < steps and finding.message.endswith(".")
