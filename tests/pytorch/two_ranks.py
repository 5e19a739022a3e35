"""Two gloo processes make the runs of test_distributed.py, in the working directory."""

import contextlib
import importlib
import runpy
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import tevent.pytorch
from tests.runs import every_step, on_two_ranks
from tevent import modes
from tevent.exceptions import SMDebugTypeError, TeventWarning


class Net(nn.Module):
    """Over two ranks, `a` has uneven shards and `b` an empty one."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 1)
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant:
            return checkpoint(self.b, self.a(x), use_reentrant=True)
        return self.b(self.a(x))


def build(case, workers="all", collections="gradients", **arguments):
    arguments |= {"include_collections": collections, "include_workers": workers}
    return every_step(case, tevent.pytorch.Hook, **arguments)


def backward(model):
    model(torch.randn(4, 3)).square().sum().backward()


def expect(case, steps):
    if dist.get_rank() == 0:
        torch.save(steps, f"{case}.pt")


def train_ddp(case, hook):
    net = Net(case == "reentrant")
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters())
    if case == "compiled":
        model = torch.compile(model, backend="eager")
    if hook:
        hook.register_module(model)
    if case == "no_sync":
        hook.register_optimizer(optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        if case == "no_sync":
            with model.no_sync():
                backward(model)
        backward(model)
        optimizer.step()
    expect(case, {1: {f"gradient/Net_{name}": p.grad for name, p in net.named_parameters()}})
    if hook:
        hook.close()


def train_with_unused_layers():
    """Only rank 1 calls `b`, only a pass without synchronisation `a`, and nothing `c`."""
    net = nn.ModuleDict({name: nn.Linear(3, 1) for name in ("a", "b", "c", "always")})
    net.forward = lambda *names: sum(net[name](torch.randn(3)) for name in ("always", *names))
    optimizer = torch.optim.SGD(net.parameters())
    with build("unused") as hook:
        hook.register_module(net)  # before it is wrapped
        hook.register_optimizer(optimizer)
        model, steps = DistributedDataParallel(net, find_unused_parameters=True), {}
        for step in range(2):
            optimizer.zero_grad()
            with model.no_sync():
                model("a").backward()
            model(*["b"] * dist.get_rank()).backward()
            optimizer.step()
            used = (entry for entry in net.named_parameters() if entry[1].grad is not None)
            steps[step] = {f"gradient/ModuleDict_{name}": p.grad for name, p in used}
    expect("unused", steps)


def train_split_graph():
    """DDP cuts a compiled graph into pieces, one for each bucket of gradients."""
    net = nn.Sequential(*(nn.Linear(600, 600) for _ in range(2)))
    model = DistributedDataParallel(net, bucket_cap_mb=1)
    with build("split", include_regex="^[01]_output") as hook:
        hook.register_module(model)
        output = torch.compile(model, backend="aot_eager")(torch.randn(1, 600))
        output.sum().backward()
    torch.save(output.detach(), f"split-{dist.get_rank()}.pt")


def train_fsdp(case, mesh):
    collections = ["weights", "biases", "gradients", "updates", "optimizer_state"]
    workers = "all" if case in ("fsdp", "hybrid") else "one"
    hook, net = build(case, workers, collections, include_regex="^a_output"), Net()
    names = [f"Net_{name}" for name, _ in net.named_parameters()]
    if case == "fsdp_registered_first":
        hook.register_module(net)
    if case == "fsdp":
        net.a = checkpoint_wrapper(net.a)
    policy = MixedPrecisionPolicy(torch.bfloat16 if case == "fsdp_bfloat16" else None)
    for module in (net.a, net):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if case != "fsdp_registered_first":
        hook.register_module(net)
    parameters = dict(zip(names, net.parameters(), strict=True))
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    hook.register_optimizer(optimizer)

    steps = {}
    for step, mode in enumerate((modes.TRAIN, modes.EVAL, modes.TRAIN)):
        hook.set_mode(mode)
        seen = steps[step] = {name: p.detach().clone() for name, p in parameters.items()}
        if mode is modes.EVAL:
            with torch.no_grad():
                net(torch.randn(4, 3))  # which leaves the root's parameters gathered
            continue
        for last in (False, True):
            net.set_requires_gradient_sync(last or case == "fsdp")
            backward(net)
        seen |= {f"gradient/{name}": p.grad.clone() for name, p in parameters.items()}
        nn.utils.clip_grad_norm_(parameters.values(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        for name, parameter in parameters.items():
            seen[f"update/{name}"] = parameter.detach() - seen[name]
            momentum = optimizer.state[parameter]["momentum_buffer"]
            seen[f"optimizer_state/{name}/momentum_buffer"] = momentum.clone()
    hook.close()
    expect(case, {k: {n: t.full_tensor() for n, t in seen.items()} for k, seen in steps.items()})


def train_fsdp_with_one_hook(mesh):
    """Any collective that the hook made would hang."""
    net, is_first = fully_shard(Net(), mesh=mesh), dist.get_rank() == 0
    with contextlib.ExitStack() as stack:
        if is_first:
            hook = stack.enter_context(build("fsdp_alone", "one", ["weights", "gradients"]))
            hook.register_module(net)
            stack.enter_context(pytest.warns(TeventWarning, match="lacks the shards of rank 1"))
        backward(net)
        if is_first:
            hook.close()


def train_with_replicas_beside_shards(case, mesh):
    """Only `a` is sharded: under "late" after step 0, and under "parallel" without FSDP."""
    torch.manual_seed(0)
    net, rules = Net(), ["LossNotDecreasing:num_steps=1"] * (case == "mixed")
    with build(case, "one", ["weights"], rules=rules) as hook:
        hook.register_module(net)
        for step in range(3):
            if case == "parallel" and step == 0:
                parallelize_module(net.a, mesh, ColwiseParallel(output_layouts=Replicate()))
            elif step == (case == "late") and case != "parallel":
                fully_shard(net.a, mesh=mesh)
            backward(net)
            hook.save_scalar("loss", 1 / (step + 1))
    expect(case, {2: {"Net_a.weight": net.a.weight.full_tensor(), "Net_b.weight": net.b.weight}})


def restart_fsdp(mesh):
    """The first hook fails after step 2; the next goes back to step 1, twice."""
    net = fully_shard(Net(), mesh=mesh)
    with contextlib.suppress(KeyError), build("restarted", "one", ["weights"]) as hook:
        hook.register_module(net)
        backward(net)
        state = hook.state_dict()
        backward(net), backward(net)
        raise KeyError
    dist.barrier()
    with build("restarted", "one", ["weights"]) as hook:
        hook.register_module(net)
        for _ in range(2):
            hook.load_state_dict(state)
            net.a.weight.data += 1
            backward(net)
    expect(
        "restarted", {1: {f"Net_{n}.weight": getattr(net, n).weight.full_tensor() for n in "ab"}}
    )


def train_ddp_apart(rank):
    """Rank 0 builds its hook late, and then each rank has a folder of its own."""
    time.sleep(1.5 * (rank == 0))
    with mock.patch("tevent._session.attempt.JOINED_PATIENCE_SECONDS", 60):
        train_ddp("rank_0_late", build("rank_0_late", "one"))
    with mock.patch("tevent._session.attempt.JOINED_PATIENCE_SECONDS", 0):
        train_ddp("node_0", build(f"node_{rank}", "one"))


def save_dtensors(mesh):
    whole = torch.arange(15.0).reshape(3, 5)
    with build("dtensors", "one", []) as hook:
        hook.save_scalar("one", distribute_tensor(torch.tensor(1.0), mesh, [Replicate()]))
        hook.save_tensor("columns", distribute_tensor(whole, mesh, [Shard(1)]))
        hook.save_tensor("replicated", distribute_tensor(whole, mesh, [Replicate()]))
        with pytest.warns(TeventWarning, match="'partial' is not recorded: it is a partial sum"):
            hook.save_tensor("partial", DTensor.from_local(whole, mesh, [Partial()]))
        with pytest.raises(SMDebugTypeError, match="fully_shard"):
            hook.register_module(FullyShardedDataParallel(Net(), device_id=torch.device("cpu")))


def main(rank):
    warnings.simplefilter("error", TeventWarning)
    torch.manual_seed(rank)
    early = build("early"), build("early_one", "one")
    dist.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), rank=rank, world_size=2)
    train_ddp("early", early[0])
    train_ddp("early_one", early[1])
    for case in ("plain", "reentrant", "no_sync", "compiled"):
        train_ddp(case, build(case))
    train_ddp("alone", None if rank else build("alone", "one"))
    train_ddp_apart(rank)
    train_with_unused_layers()
    train_split_graph()

    mesh = init_device_mesh("cpu", (2,))
    for case in ("fsdp", "fsdp_registered_first", "fsdp_bfloat16"):
        train_fsdp(case, mesh)
    torch.manual_seed(0)  # replicas must start alike
    train_fsdp("hybrid", init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard")))
    train_fsdp_with_one_hook(mesh)
    for case in ("mixed", "late", "parallel"):
        train_with_replicas_beside_shards(case, mesh)
    restart_fsdp(mesh)
    save_dtensors(mesh)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/pytorch_fsdp.py"))["train"]("example")
    dist.destroy_process_group()


if __name__ == "__main__":
    importlib.import_module("torch._dynamo")  # once, rather than in each rank
    on_two_ranks(main)
