"""The rule `Diagnosis`, and how `check` and `explain` show findings."""

import contextlib
import io
import math
import threading
import time

import numpy as np
import pytest

import tevent
from tests.cli.running import invoke, lines_of, start, strict_json
from tests.rules.verdicts import Collecting, firings, losses, record, recorded
from tests.runs import eventually, every_step
from tevent.analysis._diagnosis.diagnosis import Diagnosis as Engine
from tevent.analysis._diagnosis.finding import Finding
from tevent.exceptions import RuleEvaluationConditionMet, StopTraining
from tevent.rules import Diagnosis, invoke_rule
from tevent.rules._builtin import diagnosis
from tevent.rules._findings import finding_lines

pytestmark = pytest.mark.slow

NAN = math.nan
SPIKY = losses(9.0 if 40 <= step < 45 else 2 - step / 100 for step in range(60))


def finding(kind, step=0, effects=(), values=(1.0, 2.0)):
    steps = list(range(len(values)))
    evidence = {"label": "size", "steps": steps, "train_steps": steps, "values": list(values)}
    return Finding(kind, "It is so.", "Mend it.", step, step, None, None, None, evidence, effects)


def test_it_fires_once_for_each_finding(out_dir):
    trial = recorded(out_dir, SPIKY)
    (firing,), (found,) = firings("Diagnosis", trial), tevent.diagnose(trial)
    assert (firing.step, firing.tensor, firing.worker) == (40, "scalar/loss", "worker_0")
    assert firing.message == f"loss_spike: {found.message}"
    with pytest.raises(RuleEvaluationConditionMet):
        invoke_rule(Diagnosis(trial), raise_eval_cond=True)


def test_it_fires_only_within_the_steps_that_it_is_given(out_dir):
    trial = recorded(out_dir, [*SPIKY, *losses([NAN])])
    invoke_rule(rule := Diagnosis(trial), start_step=50, end_step=60)
    assert rule.report["RuleTriggered"] == 0


def test_ignore_reaches_the_engine(out_dir):
    recorded(
        out_dir, [{**step, "scalar/other_loss": 1 / (at + 1)} for at, step in enumerate(SPIKY)]
    )
    for command, *option in (
        ("explain", "--ignore=/loss"),
        ("check", "--rule=Diagnosis:ignore=/loss"),
    ):
        invoke(command, out_dir, code=1)
        invoke(command, out_dir, *option, code=0)


class Live:
    """A job, and a follower whose engine finds whatever `found` holds."""

    def __init__(self, out_dir, monkeypatch):
        self.found, self.looks, self.hook = [], [], every_step(out_dir)
        record(self.hook, losses([1])).flush()
        self.driver = Collecting("Diagnosis", tevent.create_trial(out_dir))
        monkeypatch.setattr(diagnosis, "_TIME_SHARE", math.inf)
        monkeypatch.setattr(Engine, "findings", self._findings)

    def _findings(self, is_over):
        self.looks.append(self.hook.step)
        return self.found

    def go(self, steps, loss=1):
        record(self.hook, losses([loss] * steps)).flush()
        self.driver.poll()
        return [firing.message.partition(":")[0] for firing in self.driver.found]


@pytest.fixture
def live(out_dir, monkeypatch):
    return Live(out_dir, monkeypatch)


def test_a_passing_state_does_not_fire_and_a_lasting_one_fires_once(live):
    live.found = [finding("no_progress")]
    assert live.go(20) == []
    live.found = [finding("dead_units"), finding("detached")]
    assert live.go(20) == []
    assert live.go(20) == live.go(20) == ["dead_units", "detached"]


def test_a_nan_fires_at_once_even_as_an_effect(live):
    live.found = [finding("dead_units")]
    assert live.go(20) + live.go(20) == ["dead_units"]
    live.found = [finding("dead_units", effects=(finding("nonfinite", 41),))]
    assert live.go(2, NAN) == ["dead_units", "nonfinite"]


def test_looks_grow_apart_but_not_beyond_a_minute_or_a_share_of_the_time(live, monkeypatch):
    for _ in range(40):
        live.go(25)
    assert len(live.looks) < 20 and np.diff(live.looks)[-1] >= 100
    monkeypatch.setattr(diagnosis, "_SECONDS", 0)
    live.go(1)
    assert live.looks[-1] == 1001
    monkeypatch.setattr(diagnosis, "_TIME_SHARE", 0)
    live.go(500)
    assert live.looks[-1] == 1001


def test_steps_that_a_restart_replaced_are_diagnosed_again(live):
    live.go(5)
    state = live.hook.state_dict()
    live.found = [finding("detached"), finding("dead_units", 10)]
    assert live.go(20) + live.go(20) == ["detached", "dead_units"]
    live.hook.load_state_dict(state)
    live.go(20)
    assert live.go(20) == ["detached", "dead_units", "dead_units"]


def test_a_resumed_job_is_judged_with_its_past(out_dir):
    with every_step(out_dir) as hook:
        state = record(hook, losses(np.linspace(2, 1, 40))).state_dict()
    with every_step(out_dir, resume=True, rules="Diagnosis") as hook:
        hook.load_state_dict(state)
        record(hook, losses([1, *[20] * 5, *[1] * 30]))
    (firing,) = tevent.create_trial(out_dir).firings()
    assert (firing.step, firing.message.partition(":")[0]) == (41, "loss_spike")


def test_a_nan_after_a_seam_stops_the_rerun_too(out_dir):
    recorded(out_dir, losses([1, NAN]))
    rule = "Diagnosis:action=stoptraining"
    with every_step(out_dir, resume=True, rules=rule, flush_seconds=0.05) as hook:
        record(hook, losses([1, NAN, NAN])).flush()
        eventually(lambda: hook.should_stop)
    assert [firing.step for firing in tevent.create_trial(out_dir).firings()] == [3]


def train_without_zero_grad(out_dir, **arguments):
    torch = pytest.importorskip("torch")
    model, deadline = torch.nn.Linear(4, 1), time.monotonic() + 60
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with tevent.watch(model, out_dir=out_dir, flush_seconds=0.1, **arguments):
        while time.monotonic() < deadline:
            batch = torch.randn(16, 4)
            torch.nn.functional.mse_loss(model(batch), batch[:, :1]).backward()
            optimizer.step()
            time.sleep(0.002)


def test_it_stops_the_job_of_its_hook(out_dir, capsys):
    with pytest.raises(StopTraining, match="gradients_not_cleared"):
        train_without_zero_grad(out_dir, rules="Diagnosis:action=stoptraining")
    assert tevent.create_trial(out_dir).firings()[0].rule == "Diagnosis"
    for told in capsys.readouterr().err, invoke("explain", out_dir, code=1).stdout:
        assert told.count("gradients_not_cleared: ") == 1


def test_a_follower_stops_the_job(out_dir):
    with start("check", out_dir, "--follow", "--action", "stoptraining") as follower:
        try:
            with pytest.raises(StopTraining, match="gradients_not_cleared"):
                train_without_zero_grad(out_dir)
            assert follower.wait(60) == 1
            assert b"Try: Call optimizer.zero_grad()" in follower.stdout.read()
        finally:
            follower.kill()


def test_the_commands_show_findings_and_what_was_not_checked(out_dir):
    (found,) = tevent.diagnose(recorded(out_dir, SPIKY))
    for command in ("check", "explain"):
        lines = [line.strip() for line in lines_of(command, out_dir, code=1)]
        at = lines.index(f"loss_spike: {found.message}")
        assert "|█" in lines[at + 1] and lines[at + 2] == f"Try: {found.advice}"
        assert "learning_rate_zero: the learning rate is not recorded" in lines[at:]
        document = strict_json(invoke(command, out_dir, "--json", code=1).stdout)
        document = document.get("runs", [document])[0]
        assert document["findings"][0]["evidence"] == found.evidence
        assert document["unchecked"]["learning_rate_zero"] == "the learning rate is not recorded"


def test_a_stored_firing_is_told_only_if_its_finding_has_passed(out_dir):
    trial = recorded(out_dir, SPIKY)
    invoke("check", out_dir, "--store", code=1)
    trial._run.store_firings([tevent.rules.Firing("Diagnosis", 9, *[None] * 4, "no_progress: So.")])
    for command in ("check", "explain"):
        output = invoke(command, out_dir, code=1).stdout
        assert output.count("loss_spike: ") == output.count("fired at step 9: no_progress") == 1


def test_a_nan_in_the_open_step_is_told(out_dir):
    record(every_step(out_dir), losses([1, 1, NAN])).flush()
    for command in ("check", "explain"):
        assert "scalar/loss held 1 NaN" in invoke(command, out_dir, code=1).stdout


def test_a_detector_that_raises_hides_no_nan_and_gives_no_health(tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "findings", lambda *_: 1 / 0)
    for name, last, code in ("fine", 1, 2), ("spoilt", NAN, 1):
        recorded(tmp_path / name, losses([1] * 20 + [last]))
        for command in ("check", "explain"):
            output = invoke(command, tmp_path / name, code=code).stdout
            assert "ZeroDivisionError" in output and ("held 1 NaN" in output) == (code == 1)


@pytest.mark.parametrize(
    ("encoding", "values", "plot"),
    [
        ("utf-8", [0, 7, 1, 7], "▁█|▂█  size: 0 to 7, steps 0 to 3"),
        ("ascii", [0, 7, 1, 7], "_#|.#  size: 0 to 7, steps 0 to 3"),
        ("cp437", [1, 10, 1e7], "_.|#  size: 1 to 1e+07, log scale, steps 0 to 2"),
    ],
)
def test_a_finding_in_lines(encoding, values, plot):
    found = finding("detached", 2, (finding("no_progress"),), values)
    with contextlib.closing(io.TextIOWrapper(io.BytesIO(), encoding)) as stream:
        assert list(finding_lines([found], stream)) == [
            *("detached: It is so.", f"  {plot}", "  Try: Mend it."),
            "    Led to no_progress: It is so.",
        ]


def test_a_job_says_if_the_rule_was_too_busy_for_its_last_steps(out_dir, monkeypatch):
    began, released = threading.Event(), threading.Event()
    monkeypatch.setattr("tevent.hook._rule_runner.HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(
        "tevent.hook._rule_runner.RuleRunner._check_stored",
        lambda _: began.set() or released.wait(30),
    )
    hook = tevent.Hook(out_dir, rules="Diagnosis")
    hook.begin_step()
    hook.save_scalar("loss", 1.0)
    assert began.wait(30)
    with pytest.warns(tevent.exceptions.TeventWarning, match="are unchecked by Diagnosis"):
        hook.close()
    released.set()
