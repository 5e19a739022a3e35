"""Two processes run the cases of test_stops.py, in the working directory.

The argument says what joins them: `torch`, `jax`, or only a `launcher`'s variables. In most cases
a NaN comes at step 3, and the loop has no end but the stop.
"""

import contextlib
import itertools
import json
import math
import multiprocessing
import os
import socket
import sys
import time
import warnings
from pathlib import Path

import tevent
from tests.runs import every_step, on_two_ranks
from tevent.adapter import TrainerLink
from tevent.exceptions import StopTraining, TeventWarning
from tevent.hook import _meetings

STOPPING = "ExplodingTensor:action_str=stoptraining"
UNSTOPPED = ("no_hook", "no_hook_sync", "closed", "uneven", "apart", "next", "replicas")


def build(rank, case, kind=tevent.Hook):
    if rank and case.startswith("no_hook"):
        return None
    arguments = {"rules": [STOPPING], "sync_stop": case.endswith("sync"), "flush_seconds": 0.1}
    if case in ("all", "sync", "replicas"):
        arguments["include_workers"] = "all"
    if case == "outside":
        arguments["rules"] = []
    if case == "shard":
        arguments["include_collections"] = ["gradients"]
    if case == "replicas":
        arguments |= {"rules": ["ReplicaMismatch"], "save_all": True}
        arguments["reduction_config"] = tevent.ReductionConfig(digest=True)
    return every_step(case, kind, **arguments)


def run(rank, case, hook, train_step, barrier, context=contextlib.nullcontext):
    """Stores how the loop ended."""
    # Where no meeting can succeed, a long wait proves nothing more.
    _meetings.FIRST_WAIT_SECONDS = 0.01 if case in UNSTOPPED else 1.0
    _meetings.PACE_SECONDS = 0.01 if case in UNSTOPPED else 60.0
    bad = int(case in ("all", "sync")), 0 if case == "first_step" else 3
    count = {"too_late": 5, "uneven": 2 if rank else 12, "apart": 2 if rank else None}.get(
        case, 12 if case in UNSTOPPED else None
    )
    reason = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TeventWarning)
        try:
            with context():
                for step in itertools.islice(itertools.count(), count):
                    train_step(step)
                    is_bad = (rank, step) == bad and case not in ("shard", "next")
                    if hook and not (case == "closed" and rank):
                        hook.save_scalar("probe", math.nan if is_bad else 1.0)
                    if case == "trainer" and TrainerLink(hook).all_ranks_stop():
                        reason = "the trainer was told of ExplodingTensor"
                        break
        except StopTraining as stop:
            reason = stop.reason
        for closing in 1, 0:  # rank 0 judges at its close what the other has stored by then
            if hook and rank == closing:
                hook.close()
            barrier()
    said = [str(each.message) for each in caught if each.category is TeventWarning]
    ending = {
        "step": hook and hook.state_dict()["train_step"],
        "should_stop": hook and hook.should_stop,
        "reason": reason,
    }
    Path(f"{case}-{rank}.json").write_text(json.dumps(ending | {"warnings": said}))


def run_plain(rank, case, barrier):
    """The barrier stands for each step's collective."""
    hook = build(rank, case)

    def train_step(step):
        if hook:
            hook.begin_step()
        barrier()

    run(rank, case, hook, train_step, barrier)


def run_torch(rank, case):
    model = net = torch.nn.Linear(2, 2)
    if case == "shard":
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    elif case != "apart":
        model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if hook := build(rank, case, tevent.pytorch.Hook):
        hook.register_module(model)
        TrainerLink(hook).raises_stop = case != "trainer"

    def train_step(step):
        if case == "accumulating":
            with model.no_sync():
                model(torch.randn(2)).sum().backward()
        # Only rank 1's shard of the gradients gets this NaN.
        weights = torch.tensor([1, math.nan if (case, step) == ("shard", 3) else 1])
        (model(torch.randn(4, 2)) * weights).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        match case, rank, step:
            case "eval" | "extra_steps", 0, _:
                with torch.no_grad():
                    net.train(case != "eval")(torch.randn(2))
                net.train()
            case "slow_peer", 1, _:
                time.sleep(0.05)
            case "closed", 1, 1:
                hook.close()
            case "replicas", 1, 3:
                net.bias.data += 1
            case "outside", 0, 5:
                trial = tevent.create_trial(case)
                rule = tevent.rules.ExplodingTensor(trial, action_str="stoptraining")
                tevent.rules.invoke_rule(rule, end_step=4)
        if case == "extra_steps":
            torch.distributed.barrier()  # as when a script averages the loss that it logs

    context = model.join if case == "uneven" else contextlib.nullcontext
    run(rank, case, hook, train_step, torch.distributed.barrier, context)


def torch_rank(rank):
    rendezvous = Path("rendezvous").absolute().as_uri()
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    stopped = (
        "one all sync eval extra_steps accumulating first_step shard outside slow_peer trainer"
    )
    for case in ("no_hook", "no_hook_sync", *stopped.split(), "too_late", "next"):
        run_torch(rank, case)
    for case in "closed", "uneven", "apart", "replicas":
        run_torch(rank, case)
    torch.distributed.destroy_process_group()


def jax_rank(rank):
    import jax

    tevent.Hook(f"early-{rank}").close()  # which must leave JAX's backend unstarted
    jax.config.update("jax_cpu_collectives_implementation", None)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    jax.numpy.ones(1)
    for case in "no_hook", "one", "all":
        run_plain(rank, case, shared_barrier.wait)
    jax.distributed.shutdown()


def launcher_rank(rank):
    os.environ.update(HOROVOD_RANK=str(rank), HOROVOD_SIZE="2")
    for case in "one", "all":
        run_plain(rank, case, shared_barrier.wait)


if __name__ == "__main__":
    tevent.Hook, tevent.rules.ExplodingTensor  # noqa: B018  (imported once, not in each rank)
    sys.modules["tevent._session.attempt"].PATIENCE_SECONDS = 60.0
    sys.modules["tevent._session.attempt"].JOINED_PATIENCE_SECONDS = 60.0
    shared_barrier = multiprocessing.get_context("fork").Barrier(2)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if sys.argv[1] == "torch":
        import torch
        import torch._dynamo
        from torch.distributed.fsdp import fully_shard

        import tevent.pytorch
    on_two_ranks(globals()[f"{sys.argv[1]}_rank"])
