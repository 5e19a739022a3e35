"""`tevent check`."""

import secrets

import pytest

import tevent
from tests.cli.running import error_of, invoke, lines_of, start, strict_json
from tests.rules.verdicts import losses, record, recorded
from tests.runs import eventually, every_step
from tests.s3.server import BUCKET, environment_for, s3_server
from tevent.rules._run_check import DEFAULT_RULES

NAN = float("nan")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    recorded(folder / "good", losses([1] * 12))
    recorded(folder / "spiky", losses([1] * 11 + [1.4]))
    recorded(folder / "bad", losses([1] * 10 + [NAN] * 5))
    recorded(folder / "words", [{"x": "text"}])
    return folder


@pytest.fixture(autouse=True)
def among_the_runs(runs, monkeypatch):
    monkeypatch.chdir(runs)


def test_a_healthy_run_lists_what_was_not_checked():
    first, *rest = lines_of("check", "good", "--rule", "default")
    assert first == "good: healthy (finished, 12 saved steps of 12, 4 of 9 rules judged)"
    assert len(rest) == len(DEFAULT_RULES)
    assert rest[0].split() == ["healthy", "ExplodingTensor"]
    assert rest[3].startswith("  not checked  GradientSpike: no gradient has been saved; add")


def test_a_firing_is_told_and_the_run_is_left_as_it_was(runs):
    before = set(runs.rglob("*"))
    first, rule, firing, *_ = lines_of("check", "bad", "--rule", "default", code=1)
    assert first.startswith("bad: FIRED")
    assert rule.endswith("ExplodingTensor at 5 steps, from 10 to 14")
    assert firing.strip() == "step 10, worker_0: scalar/loss holds 1 NaN in 1 elements"
    assert set(runs.rglob("*")) == before


def test_store(out_dir):
    trial = recorded(out_dir, losses([NAN]))
    invoke("check", out_dir, "--rule", "default", "--store", code=1)
    assert [firing.rule for firing in trial.firings()] == ["ExplodingTensor", "LossSpike"]


def test_a_threshold_is_tried_on_several_runs():
    rules = ["--rule", "LossSpike", "--rule", "LossSpike:threshold=5"]
    document = strict_json(invoke("check", "good", "spiky", "bad", *rules, "--json", code=1).stdout)
    assert document["verdict"] == "fired"
    assert [[rule["firing_steps"] for rule in run["rules"]] for run in document["runs"]] == [
        [0, 0],
        [0, 1],
        [5, 5],
    ]
    (firing,) = document["runs"][1]["rules"][1]["firings"]
    expected = {"tensor": "scalar/loss", "step": 11, "worker": "worker_0", "threshold": 1.25}
    assert firing.items() >= {**expected, "value": 1.4}.items()
    assert document["runs"][2]["rules"][0]["firings"][0]["value"] == "NaN"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("good --rule VanishingGradient --rule LossSpike", 2),
        ("good --rule default --rule LossSpike", 0),
        ("good --rule default --rule LossNotDecreasing", 1),
        ("bad --rule VanishingGradient --rule default", 1),
        ("words", 2),
        ("good missing", 2),
        ("missing bad", 1),
        ("missing --json", 2),
    ],
)
def test_exit_codes(arguments, code):
    assert invoke("check", *arguments.split(), code=code).stdout


def test_mistakes_take_one_line():
    assert "did you mean 'LossSpike'" in error_of("check", "good", "--rule", "lossspike")
    assert "did you mean 'stoptraining'" in error_of("check", "good", "--action", "stop training")
    assert "No module named 'nowhere'" in error_of("check", "good", "--rule", "nowhere.Rule")
    assert "missing" in error_of("check", "missing")


def test_a_custom_rule_may_print_or_fail(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tevent.rules import Rule\n"
        "class Mine(Rule):\n"
        "    def __init__(self, trial, at):\n"
        "        super().__init__(trial)\n"
        "        self.at = {'5': 5, 'never': None}[at]\n"
        "    def invoke_at_step(self, step):\n"
        "        print('chatter')\n"
        "        return step - self.at == 0 and 'found it'\n"
    )
    rule = f"{tmp_path}/mine.py:Mine:at="
    (run,) = strict_json(invoke("check", "good", "--rule", rule + "5", "--json", code=1).stdout)[
        "runs"
    ]
    assert [(f["step"], f["message"]) for f in run["rules"][0]["firings"]] == [(5, "found it")]
    assert "Mine: TypeError" in lines_of("check", "good", "--rule", rule + "never", code=2)[1]
    assert "could not be built: KeyError" in error_of("check", "good", "--rule", rule + "6")


def test_a_custom_rule_that_gave_up_halfway_is_not_healthy(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tevent.exceptions import InsufficientInformationForRuleInvocation as Lack\n"
        "from tevent.rules import Rule\n"
        "class Mine(Rule):\n"
        "    def invoke_at_step(self, step):\n"
        "        if step == 8:\n"
        "            raise Lack(self.rule_name, 'no labels')\n"
    )
    _, line = lines_of("check", "good", "--rule", f"{tmp_path}/mine.py:Mine", code=2)
    assert line == "  not checked  Mine: no labels"


def test_a_live_run_is_checked_as_far_as_it_has_come(out_dir):
    record(every_step(out_dir), losses([1] * 13))
    assert "healthy (running, 12 saved steps of 13, " in lines_of("check", out_dir)[0]


@pytest.fixture(params=["disk", "s3"])
def location(request, out_dir, monkeypatch):
    if request.param == "disk":
        yield str(out_dir)
        return
    pytest.importorskip("s3fs")
    with s3_server() as server:
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        monkeypatch.setenv("TEVENT_SPOOL_DIR", str(out_dir))
        for name, value in environment_for(server.port).items():
            monkeypatch.setenv(name, value)
        yield f"s3://{BUCKET}/{secrets.token_hex(4)}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "rule", "steps"),
    [(["--rule=default"], b"ExplodingTensor", [1, 1, 2, 2]), ([], b"Diagnosis", [1])],
)
def test_a_follower_in_another_process_stops_the_job(location, options, rule, steps):
    with start("check", location, *options, "--follow", "--action", "stoptraining") as follower:
        try:
            hook = record(every_step(location, flush_seconds=0.05), losses([1, NAN, NAN]))
            assert rule + b" fired at step 1" in follower.stderr.readline()
            eventually(lambda: hook.should_stop)
            hook.close()
            assert follower.wait(60) == 1
            assert b"FIRED (finished, 3 saved steps of 3, " in follower.stdout.read()
        finally:
            follower.kill()
    assert [firing.step for firing in tevent.create_trial(location).firings()] == steps


@pytest.mark.slow
def test_following_ends_when_the_job_dies(out_dir):
    job = f"""
import os, sys, time, tevent
hook = tevent.Hook({str(out_dir)!r})
hook.save_scalar("loss", 1.0)
hook.flush()
print(flush=True)
time.sleep(0.5)
os._exit(0)
"""
    with start(python=("-c", job)) as process:
        process.stdout.readline()
        lines = lines_of("check", out_dir, "--follow", code=1)
    assert "(stalled, 1 saved step of 1, " in lines[0] and "died without closing" in lines[2]


def test_a_rule_that_could_not_settle_the_suspect_steps_is_not_healthy(out_dir):
    steps = [{"tanh_input": [-1, 1]}, {"tanh_input": [-99, 99]}]
    recorded(out_dir, steps, reduction_config=tevent.ReductionConfig())
    _, line = lines_of("check", out_dir, "--rule", "SaturatedActivation", code=2)
    assert "not checked" in line and "cannot settle tanh_input" in line
