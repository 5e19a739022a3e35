import functools
import json
import os
import pickle
import subprocess
import sys

import pytest

import tevent
from tests.conftest import ROOT
from tests.durability.jobs import head_file
from tests.runs import eventually, every_step, record_steps, with_nan_at
from tevent.exceptions import StopTraining
from tevent.rules import ExplodingTensor

STOPPING = "ExplodingTensor:action_str=stoptraining"

ASK_FROM_OUTSIDE = """
    import sys, tevent
    from tevent.rules import ExplodingTensor, invoke_rule
    rule = ExplodingTensor(tevent.create_trial(sys.argv[1]), action_str='{"name": "stoptraining"}')
    invoke_rule(rule, end_step=3)
"""


def test_a_stop_is_raised_once_at_the_next_boundary_with_all_stored(out_dir):
    hook = every_step(out_dir, rules=[STOPPING], flush_seconds=1000)
    with pytest.raises(StopTraining, match="after step 3.*ExplodingTensor") as stopped:
        with_nan_at(hook, 10, bad=[3])
    head = head_file(out_dir, hook)  # read as is, since a trial would flush
    assert json.loads(head.read_text())["last_ended_step"] == 3
    assert len([*out_dir.glob("meta/firings/*"), *out_dir.glob("meta/stops/*")]) == 2
    assert hook.should_stop and hook.step == pickle.loads(pickle.dumps(stopped.value)).step == 3

    record_steps(hook, 2)  # such as a last evaluation
    hook.close()
    assert hook.should_stop and tevent.create_trial(out_dir).steps() == list(range(6))


def stop_from_outside(location, run_python):
    hook = every_step(location, flush_seconds=0.05)
    with_nan_at(hook, 4, bad=[1])
    hook.flush()
    assert not hook.should_stop
    run_python(ASK_FROM_OUTSIDE, location)
    eventually(lambda: hook.should_stop)
    with pytest.raises(StopTraining, match="ExplodingTensor"), hook:
        hook.begin_step()
    trial = tevent.create_trial(location)
    assert (trial.status, [firing.step for firing in trial.firings()]) == ("failed", [1])

    with every_step(location, flush_seconds=0.05) as restarted:
        for _ in range(3):
            record_steps(restarted, 1).flush()
        assert not restarted.should_stop


@pytest.mark.slow
def test_another_process_stops_one_attempt(out_dir, run_python):
    stop_from_outside(out_dir, run_python)


def test_a_job_that_rolls_back_after_a_stop_can_be_stopped_again(out_dir):
    with every_step(out_dir, rules=[STOPPING]) as hook:
        with_nan_at(hook, 2, bad=[])
        state = hook.state_dict()
        for bad in (3, 5):
            with pytest.raises(StopTraining, match=f"after step {bad}"):
                with_nan_at(hook, 10, bad=[bad])
            hook.load_state_dict(state)
            assert not hook.should_stop


@pytest.mark.parametrize("sync_stop", [False, True])
@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=8",
        "RANK=0 WORLD_SIZE=2",
        "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4",
    ],
)
def test_a_rank_without_peers_stops_at_once(out_dir, monkeypatch, variables, sync_stop):
    monkeypatch.setattr("tevent._session.attempt.PATIENCE_SECONDS", 0.0)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    hook = every_step(out_dir, rules=[STOPPING], sync_stop=sync_stop)
    with pytest.raises(StopTraining, match="after step 3"), hook:
        with_nan_at(hook, 10, bad=[3])
    assert tevent.verify(out_dir).ok


def test_a_rule_on_a_finished_run_leaves_no_request(out_dir):
    with every_step(out_dir) as hook:
        with_nan_at(hook, 2, bad=[0])
    rule = ExplodingTensor(tevent.create_trial(out_dir), action_str="stoptraining")
    tevent.rules.invoke_rule(rule, end_step=2)
    assert rule.report["RuleTriggered"] and not [*out_dir.glob("meta/stops/*")]


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    """Gives what each rank reported of a case of stopping_ranks.py, and the run."""

    @functools.cache
    def run(library):
        folder = tmp_path_factory.mktemp(library)
        env = {"GLOO_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "tests.watching.stopping_ranks", library]
        result = subprocess.run(
            command, env=os.environ | env, cwd=folder, capture_output=True, text=True, timeout=300
        )
        return folder, result

    def of(library, case):
        folder, result = run(library)
        assert result.returncode == 0, result.stderr
        ranks = [json.loads((folder / f"{case}-{rank}.json").read_text()) for rank in (0, 1)]
        return *ranks, tevent.create_trial(folder / case)

    return of


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "case"),
    [
        *(("torch", case) for case in ("one", "all", "eval", "extra_steps", "accumulating")),
        *(("torch", case) for case in ("first_step", "shard", "outside", "slow_peer", "trainer")),
        *(("jax", case) for case in ("one", "all")),
        *(("launcher", case) for case in ("one", "all")),
    ],
)
def test_all_ranks_stop_at_one_step(endings, library, case):
    first, second, trial = endings(library, case)
    assert first["step"] == second["step"] and first["warnings"] == second["warnings"] == []
    for rank in first, second:
        assert rank["should_stop"] and "ExplodingTensor" in rank["reason"]
    writers = 2 if case in ("all", "shard") else 1
    assert (trial.status, trial.workers()) == ("finished", ["worker_0", "worker_1"][:writers])


@pytest.mark.slow
def test_a_trainer_stops_after_the_step_that_begins_with_the_verdict(endings):
    assert endings("torch", "trainer")[0]["step"] == 5


@pytest.mark.slow
def test_sync_stop_stops_before_the_next_step(endings):
    first, second, trial = endings("torch", "sync")
    assert first["step"] == second["step"] == 4 and trial.steps() == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "case", "cause"),
    [
        ("torch", "no_hook", "have no hook"),
        ("torch", "no_hook_sync", "have no hook"),
        ("torch", "closed", "hooks are closed"),
        ("torch", "uneven", "begin no more steps"),
        ("jax", "no_hook", "have no hook"),
    ],
)
def test_no_rank_leaves_one_that_could_not_follow(endings, library, case, cause):
    first, second, _ = endings(library, case)
    assert (first["reason"], second["reason"], first["should_stop"]) == (None, None, True)
    (warning,) = first["warnings"]
    assert cause in warning


@pytest.mark.slow
def test_a_rank_that_makes_no_collectives_stops_after_the_other_has_finished(endings):
    first, second, _ = endings("torch", "apart")
    assert "ExplodingTensor" in first["reason"] and not (first["warnings"] or second["reason"])


@pytest.mark.slow
def test_a_stop_that_came_too_late_does_not_hit_the_next_hook(endings):
    for case in "too_late", "next":
        first, second, _ = endings("torch", case)
        assert (first["reason"], second["reason"]) == (None, None)


@pytest.mark.slow
def test_rank_0_compares_the_replicas(endings):
    firing = endings("torch", "replicas")[2].firings()[0]
    assert (firing.rule, firing.step, firing.tensor) == ("ReplicaMismatch", 4, "Linear_bias")
