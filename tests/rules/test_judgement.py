"""`check`, `explain` and the report call a run healthy only if it was looked at and found sound."""

import contextlib
import math

import numpy as np
import pyarrow.parquet as pq
import pytest

import tevent
from tests.cli.running import invoke, lines_of, strict_json
from tests.rules.verdicts import firings, losses, record, recorded
from tests.runs import every_step
from tevent._core.recorder import Request
from tevent._store.files.folder import RunFolder
from tevent._store.firings import Firing
from tevent._store.write.imported import ImportedRun, ImportedWorker
from tevent.analysis import first_divergence, first_nonfinite
from tevent.exceptions import DamagedRunError
from tevent.rules._run_check import explain

pytestmark = pytest.mark.slow

NAN, INF = math.nan, math.inf
TRAIN, EVAL = tevent.modes.TRAIN, tevent.modes.EVAL
STATISTICS = {"reduction_config": tevent.ReductionConfig()}
damage_is_expected = pytest.mark.filterwarnings("ignore::tevent.exceptions.TeventWarning")


def agreed(run, code):
    """The one headline of `check` and `explain`, which both exit with `code`."""
    first, second = (
        lines_of(c, run, code=code)[0].partition(": ")[2] for c in ("check", "explain")
    )
    assert first == second
    return first


def named(run, rule, code):
    result = invoke("check", run, "--rule", rule, "--json", code=code)
    return strict_json(result.stdout)["runs"][0]["rules"][0]


def sparse(out_dir, steps, interval=500, lr=False):
    with tevent.Hook(out_dir, save_config=tevent.SaveConfig(save_interval=interval)) as hook:
        for step in range(steps):
            hook.begin_step()
            if step % interval == 0:
                hook.save_scalar("loss", 1.0)
            if lr:
                hook.save_scalar("learning_rate", 0.1)
    return out_dir


def attempts(out_dir, *parts, **arguments):
    """Each part follows the one before across a seam."""
    for part in parts:
        with every_step(out_dir, resume=True, **arguments) as hook:
            record(hook, part)
    return tevent.create_trial(out_dir)


# How much was looked at


@pytest.mark.parametrize(
    ("steps", "lr", "code", "headline"),
    [
        (400, False, 2, "not checked (finished, 1 saved step of 400, 1 of 9"),
        (400, True, 2, "not checked (finished, 400 saved steps of 400, 1 with a loss or tensor, "),
        (1000, False, 0, "healthy (finished, 2 saved steps of 1,000, 2 of 9 rules judged)"),
        (1, False, 0, "healthy (finished, 1 saved step of 1, "),
    ],
)
def test_one_early_step_does_not_speak_for_a_run(out_dir, steps, lr, code, headline):
    first = lines_of("check", sparse(out_dir, steps, lr=lr), "--rule", "default", code=code)[0]
    assert first.partition(": ")[2].startswith(headline)
    assert agreed(out_dir, 2).startswith("not checked")


def test_a_diagnosis_of_the_first_steps_does_not_speak_for_the_rest(tmp_path):
    falling = losses(1 / np.arange(1, 31))
    recorded(tmp_path / "whole", falling)
    assert agreed(tmp_path / "whole", 0).startswith("healthy")
    recorded(tmp_path / "part", [*falling, *[{}] * 40])
    assert agreed(tmp_path / "part", 2).startswith("not checked")
    assert "only from step 0 to 29" in lines_of("explain", tmp_path / "part", code=2)[1]


def test_a_learning_rate_alone_shows_no_health(out_dir):
    recorded(out_dir, [{"scalar/learning_rate": 0.1}] * 20)
    assert agreed(out_dir, 2).startswith("not checked")


def test_a_tensor_that_stopped_coming_is_not_vouched_for(out_dir):
    recorded(out_dir, [{"gradient/w": [1.0]}] * 3 + losses([1] * 20))
    assert "only from step 0 to 2" in named(out_dir, "VanishingGradient", 2)["note"]


def test_a_long_evaluation_at_the_end_hides_no_gradient(out_dir):
    recorded(out_dir, [{"gradient/w": [1.0], "mode": TRAIN}] * 3 + losses([1] * 20, EVAL))
    assert named(out_dir, "VanishingGradient", 0)["verdict"] == "healthy"


@pytest.mark.parametrize(
    "rule",
    ["VanishingGradient", "GradientSpike", "DeadRelu", "SaturatedActivation", "WeightUpdateRatio"],
)
@pytest.mark.parametrize(
    ("spoilt", "code"), [((), 0), ((5, 19), 0), (range(15, 20), 2), (range(20), 2)]
)
def test_nan_is_no_sign_of_health(out_dir, rule, spoilt, code):
    names = ["gradient/w", "a_relu_output", "a_tanh_input", "weight"]
    values = (np.full(20, NAN if step in spoilt else 1 + step / 100) for step in range(20))
    recorded(out_dir, [dict.fromkeys(names, value) for value in values], save_all=True)
    assert named(out_dir, rule, code)["verdict"] == ("unchecked" if code else "healthy")


def test_a_rule_that_could_not_have_fired_is_not_healthy(out_dir):
    recorded(out_dir, [{"frozen": [1.0]}] * 2)
    note = named(out_dir, "UnchangedTensor:tensor_regex=frozen", 2)["note"]
    assert note == "it takes 3 saved steps; the run is too short"


def test_a_loss_with_too_few_values_is_named(out_dir):
    recorded(out_dir, [*losses([1] * 15), {"scalar/loss": 1, "scalar/val_loss": 9}])
    assert "too few values of scalar/val_loss" in named(out_dir, "LossSpike", 0)["note"]


CUSTOM = """
from tevent.rules import Rule
class Mine(Rule):
    def __init__(self, trial, pattern, back=0):
        super().__init__(trial)
        self.pattern, self.back = pattern, int(back)
    def set_required_tensors(self, step):
        self.req_tensors.add(self.pattern, [step, step - self.back], should_match_regex=True)
    def invoke_at_step(self, step):
        return any(t.value(step) > t.value(step - self.back) for t in self.req_tensors.get())
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(CUSTOM)
    return f"{tmp_path}/mine.py:Mine"


@pytest.mark.parametrize(("pattern", "code"), [("loss", 0), ("absent", 2), ("early", 2)])
def test_a_custom_rule_must_have_seen_its_tensors(out_dir, mine, pattern, code):
    recorded(out_dir, [{"early": 1.0}, *losses([1] * 9)])
    assert named(out_dir, f"{mine}:pattern={pattern}", code)["firing_steps"] == 0


# One judgement


def test_a_rising_loss_is_a_fault_everywhere_and_nothing_is_stored(out_dir):
    trial = recorded(out_dir, losses(1.012 ** np.arange(300)))
    assert agreed(out_dir, 1).startswith("FIRED")
    assert "divergence: " in invoke("explain", out_dir, code=1).stdout
    assert "FIRED        DivergingLoss" in invoke("check", out_dir, "--rule=default", code=1).stdout
    # Nothing else is recorded, so nothing is left to go by.
    invoke("explain", out_dir, "--ignore", "loss", code=2)
    assert trial.firings() == []


def test_a_stored_firing_counts_unless_rules_are_named(out_dir):
    trial = recorded(out_dir, losses([1] * 12))
    trial._run.store_firings([Firing("Mine", 3, None, None, 1, 0, "it is odd")])
    assert agreed(out_dir, 1).startswith("FIRED")
    assert "Mine fired at step 3: it is odd" in lines_of("check", out_dir, code=1)[1]
    assert named(out_dir, "LossSpike", 0)["verdict"] == "healthy"


def test_a_failed_job_is_never_called_healthy(out_dir):
    with contextlib.suppress(KeyError), every_step(out_dir) as hook:
        record(hook, losses([1] * 12))
        raise KeyError
    assert agreed(out_dir, 1).startswith("JOB FAILED (failed with KeyError")
    assert ": no rule fired (failed with" in lines_of("check", out_dir, "--rule", "LossSpike")[0]


# Lost rows


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-50])


def spoil_a_column_that_no_rule_reads(path):
    group = pq.ParquetFile(path).metadata.row_group(0)
    columns = map(group.column, range(group.num_columns))
    column = next(column for column in columns if column.path_in_schema == "data")
    content = bytearray(path.read_bytes())
    start = column.dictionary_page_offset or column.data_page_offset
    content[start + column.total_compressed_size - 1] ^= 0xFF
    path.write_bytes(content)


@pytest.fixture(params=[cut_short, spoil_a_column_that_no_rule_reads, lambda path: path.unlink()])
def damaged(request, tmp_path):
    """Beside a whole run that is the same."""
    for name in ("whole", "damaged"):
        attempts(tmp_path / name, losses([1] * 12))
        earlier = set((tmp_path / name / "events").iterdir())
        with every_step(tmp_path / name, resume=True) as hook:
            for step in (12, 13):
                hook.begin_step(step)
                hook.save_tensor("x", np.arange(9.0))
    request.param(max(set((tmp_path / name / "events").iterdir()) - earlier))
    return tmp_path / "damaged"


@damage_is_expected
def test_no_command_passes_a_run_with_lost_rows(damaged, tmp_path):
    assert agreed(damaged, 2).endswith("some rows lost)")
    assert named(damaged, "LossSpike", 2)["verdict"] == "healthy"
    whole = tmp_path / "whole"
    named(whole, f"SimilarAcrossRuns:other_trials={damaged}", 2)
    assert lines_of("diff", whole, damaged, code=2)[0].startswith("Not settled")
    with pytest.raises(DamagedRunError, match="rows that are lost"):
        first_divergence(tevent.create_trial(whole), tevent.create_trial(damaged))


@damage_is_expected
def test_the_report_tells_of_lost_rows(damaged, tmp_path):
    pytest.importorskip("plotly")
    page = tmp_path / "report.html"
    invoke("report", tmp_path / "whole", "-o", page, code=0)
    assert "Rows are lost" not in page.read_text()
    invoke("report", tmp_path / "whole", damaged, "-o", page, code=2)
    assert '"verdict":"unchecked","limits":["Rows are lost' in page.read_text()


# Imported rows


def imported(out_dir, reductions):
    """One gradient, of which each step has only these reductions."""
    with (
        ImportedRun(RunFolder(out_dir)) as run,
        contextlib.closing(ImportedWorker(run, 0)) as worker,
    ):
        for step, saved in enumerate(reductions):
            worker.begin_step(step, "TRAIN", step)
            worker.add_summary("gradient/w", "gradient", None, saved, 1)
            worker.add_value("loss", "loss", np.ones(1), [], 1, True)
            worker.end_step()
        worker.finish(1, [], {"imported_from": "smdebug"})
    return out_dir


@pytest.mark.parametrize(
    ("last", "code"),
    [
        ({"l2": 1.0}, 0),
        ({"l2": NAN}, 1),
        ({"max": INF}, 1),
        ({"l2": INF}, 2),
        ({"max": 1}, 2),
        ({}, 2),
    ],
    ids=str,
)
def test_imported_reductions_count_as_far_as_they_prove(out_dir, last, code):
    imported(out_dir, [{"l2": 1.0}] * 3 + [last])
    agreed(out_dir, code)
    named(out_dir, "ExplodingTensor", code)


def test_each_rule_takes_the_imported_reduction_that_it_needs(out_dir):
    imported(out_dir, [{"l2": 1.0, "abs_mean": 0.1}] * 12 + [{"l2": 50.0, "abs_mean": 1e-9}])
    for rule, value in (("GradientSpike", 50), ("VanishingGradient", 1e-9)):
        assert [(f["step"], f["value"]) for f in named(out_dir, rule, 1)["firings"]] == [
            (12, value)
        ]
    note = named(out_dir, "TensorVariance:tensor_regex=.,max_threshold=1", 2)["note"]
    assert note == "gradient/w came from smdebug without values or std"


# Seams


def level(value):
    names = ["scalar/loss", "gradient/w", "weight"]
    return [{**dict.fromkeys(names, value - step / 100), "same": 1.0} for step in range(20)]


@pytest.mark.parametrize(
    "rule",
    [
        "LossSpike",
        "GradientSpike",
        "DivergingLoss",
        "LossNotDecreasing",
        "WeightUpdateRatio",
        "UnchangedTensor:tensor_regex=same,num_steps=21",
    ],
)
def test_no_rule_judges_across_a_seam(tmp_path, rule):
    parts = level(1), level(50)
    assert firings(rule, recorded(tmp_path / "one", [*parts[0], *parts[1]], save_all=True))
    assert firings(rule, attempts(tmp_path / "two", *parts, save_all=True)) == []


def test_epochs_are_not_counted_across_a_seam(tmp_path):
    epochs = [*losses([1, 1], TRAIN), *losses([2], EVAL)] * 2
    fine = [*losses([1, 1], TRAIN), *losses([1], EVAL)]
    assert firings("Overfit:patience=2", recorded(tmp_path / "one", epochs * 2))
    assert firings("Overfit:patience=2", attempts(tmp_path / "two", epochs, [*epochs, *fine])) == []


def test_a_custom_rule_skips_the_steps_that_reach_across_a_seam(out_dir, mine):
    attempts(out_dir, losses([3, 2, 1]), losses([9, 8, 7, 6]))
    assert "across the seam at step 3" in named(out_dir, f"{mine}:pattern=loss,back=1", 0)["note"]


def test_what_waits_at_a_seam_is_settled_there(out_dir):
    trial = attempts(out_dir, losses([1] * 20 + [1.9] * 30), losses([1] * 30))
    assert [firing.step for firing in firings("DivergingLoss", trial)] == [49]


def test_the_attempt_before_a_seam_does_not_speak_for_the_one_after(out_dir):
    attempts(out_dir, losses([1] * 30), losses([1] * 3))
    assert "since the seam at step 30" in named(out_dir, "LossSpike", 2)["note"]


@pytest.mark.parametrize("saved", [0, 1])
def test_a_rerun_that_saved_next_to_nothing_is_not_checked(out_dir, saved):
    attempts(out_dir, losses([1] * 30), [*losses([1] * saved), *[{}] * 9])
    assert agreed(out_dir, 2).startswith("not checked")


def test_seams_are_shown(out_dir):
    attempts(out_dir, losses([1] * 3), losses([1] * 3))
    for command in ("check", "explain", "ls"):
        assert "at step 3, where a restart was not told its step" in invoke(command, out_dir).stdout


def test_the_history_of_a_nan_begins_at_the_seam(out_dir):
    trial = attempts(out_dir, losses([5, 4]), losses([1, 2, NAN]))
    assert first_nonfinite(trial).history == ((2, 1), (3, 2))


def test_overflows_do_not_add_up_across_a_seam(tmp_path):
    fine = {"gradient/w": [1.0], "scalar/step_skipped": 0}
    skipped = {"gradient/w": [INF], "scalar/step_skipped": 1, "scalar/loss_scale": 0.5}
    parts = [fine, skipped, skipped], [skipped, skipped]
    assert first_nonfinite(recorded(tmp_path / "one", [*parts[0], *parts[1]])).step == 1
    found = explain(attempts(tmp_path / "two", *parts))
    assert (found.findings, found.examination.overflow_steps) == ([], (1, 2, 3, 4))
    assert ": healthy" in lines_of("check", tmp_path / "two", "--rule", "default")[0]


# Advice


def weights(out_dir, updated, **arguments):
    with every_step(out_dir, **arguments) as hook:
        for _ in range(4):
            hook.begin_step()
            for name in ("a.weight", "b.weight"):
                hook.session.sink.record(Request(name, "parameter"), np.ones(3))
            for name in updated:
                hook.session.sink.record(Request(f"update/{name}", "update"), np.full(3, 0.01))
    return out_dir


def test_a_weight_without_updates_is_passed_over_as_frozen(out_dir):
    weights(out_dir, ["b.weight"])
    assert named(out_dir, "WeightUpdateRatio", 0)["note"].endswith("optimizer: a.weight")
    assert "updates" not in named(out_dir, "WeightUpdateRatio:num_steps=2", 2)["note"]


@pytest.mark.filterwarnings("ignore:collection .* was due")
def test_advice_asks_for_nothing_that_the_job_has(out_dir):
    weights(out_dir, [], include_collections=["weights", "updates", "gradients"])
    assert "register the optimizer" in named(out_dir, "WeightUpdateRatio", 2)["note"]
    for rule in ("GradientSpike", "AllZero:collection_names=gradients"):
        assert '"gradients" is included, but' in named(out_dir, rule, 2)["note"]


@pytest.mark.parametrize(("interval", "advice"), [(1, "too short"), (4, "lower save_interval")])
def test_a_shorter_interval_is_advised_only_if_there_is_one(out_dir, interval, advice):
    assert named(sparse(out_dir, 9, interval), "LossSpike", 2)["note"].endswith(advice)
