import json
import pickle

import pytest

import tevent
from tests.durability.jobs import head_file
from tests.runs import eventually, every_step, record_steps, with_nan_at
from tevent.exceptions import SMDebugRuntimeError, StopTraining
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


@pytest.mark.slow
@pytest.mark.parametrize("include_workers", ["one", "all"])
def test_with_several_ranks_all_learn_of_it_and_none_raises(out_dir, monkeypatch, include_workers):
    monkeypatch.setenv("WORLD_SIZE", "2")
    hooks = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        arguments = {"include_workers": include_workers, "flush_seconds": 0.05}
        hooks.append(every_step(out_dir, rules=[STOPPING], **arguments))
        with_nan_at(hooks[-1], 2, bad=[])
    assert not (hooks[0].should_stop or hooks[1].should_stop)
    with_nan_at(hooks[0], 3, bad=[2])
    assert hooks[0].should_stop
    eventually(lambda: hooks[1].should_stop)
    with_nan_at(hooks[1], 3, bad=[])
    assert [hook.step for hook in hooks] == [4, 4]


def test_sync_stop_needs_a_process_group(out_dir, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SMDebugRuntimeError, match="init_process_group"):
        tevent.Hook(out_dir, sync_stop=True).begin_step()


def test_a_rule_on_a_finished_run_leaves_no_request(out_dir):
    with every_step(out_dir) as hook:
        with_nan_at(hook, 2, bad=[0])
    rule = ExplodingTensor(tevent.create_trial(out_dir), action_str="stoptraining")
    tevent.rules.invoke_rule(rule, end_step=2)
    assert rule.report["RuleTriggered"] and not [*out_dir.glob("meta/stops/*")]


TWO_RANKS = """
    import json, sys
    import torch, torch.distributed as dist
    import tevent.pytorch
    from tests.runs import every_step, on_two_ranks

    def train(rank, case, bad_rank, **arguments):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        hook = every_step(case, tevent.pytorch.Hook, **arguments)
        hook.register_module(model)
        reason = None
        try:
            for step in range(8):
                hook.set_mode(tevent.modes.TRAIN)
                model(torch.randn(4, 2)).sum().backward()
                hook.save_scalar("probe", float("nan" if (rank, step) == (bad_rank, 3) else 1))
                if case == "replicas" and (rank, step) == (1, 3):
                    model.module.bias.data += 1
                if case == "eval" and rank == 0:
                    hook.set_mode(tevent.modes.EVAL)
                    model.module(torch.randn(4, 2))
        except tevent.exceptions.StopTraining as stop:
            reason = stop.reason
        if case == "replicas":  # rank 0 judges at its close what the other has stored by then
            hook.close() if rank else None
            dist.barrier()
        hook.close()
        return [step, hook.should_stop, reason]

    def main(rank):
        dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
        rules = ["ExplodingTensor:action_str=stoptraining"]
        digests = {"reduction_config": tevent.ReductionConfig(digest=True), "save_all": True}
        results = {
            "sync": train(rank, "sync", 1, rules=rules, sync_stop=True, include_workers="all"),
            "one": train(rank, "one", 0, rules=rules, sync_stop=True),
            "eval": train(rank, "eval", 0, rules=rules, sync_stop=True),
            "unsynced": train(rank, "unsynced", 1, rules=rules, include_workers="all"),
            "replicas": train(
                rank, "replicas", None, rules=["ReplicaMismatch"], include_workers="all", **digests
            ),
        }
        json.dump(results, open(f"{rank}.json", "w"))
        dist.destroy_process_group()

    on_two_ranks(main)
"""


@pytest.mark.slow
def test_two_gloo_ranks(run_python, tmp_path):
    run_python(TWO_RANKS, tmp_path / "store", env={"GLOO_SOCKET_IFNAME": "lo"})
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    for case in ("sync", "one", "eval"):
        assert first[case][:2] == second[case][:2] == [4, True]
    assert "ExplodingTensor" in second["sync"][2] and first["sync"][2]
    assert tevent.create_trial(tmp_path / "sync").steps() == [0, 1, 2, 3]
    assert second["unsynced"] == [7, True, None] and first["unsynced"][::2] == [7, None]
    firing = tevent.create_trial(tmp_path / "replicas").firings()[0]
    assert (firing.rule, firing.step, firing.tensor) == ("ReplicaMismatch", 4, "Linear_bias")
