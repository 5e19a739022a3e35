"""Two gloo processes make the runs of test_ranks.py, in the working directory."""

import contextlib
import os
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import tevent
import tevent.pytorch
from tests.runs import on_two_ranks
from tests.watch.loops import SPARSE, sgd
from tevent.exceptions import TeventWarning

STEPS = 20


def train(wrapper, place, out_dir, budget):
    """Returns this rank's losses, and the whole of the last gradient."""
    torch.manual_seed(0)
    model = net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    torch.manual_seed(dist.get_rank())
    with contextlib.ExitStack() as stack:
        if place == "before":
            stack.enter_context(tevent.watch(model, out_dir=out_dir, budget=budget))
        if wrapper == "ddp":
            model = DistributedDataParallel(net)
        else:
            mesh = init_device_mesh("cpu", (2,))
            fully_shard(net[0], mesh=mesh), fully_shard(net, mesh=mesh)
        if place == "after":
            stack.enter_context(tevent.watch(model, out_dir=out_dir, budget=budget))
        optimizer, losses, gradients = sgd(model), [], []
        for _ in range(STEPS):
            optimizer.zero_grad()
            for _ in range(2):
                (loss := F.mse_loss(model(torch.randn(4, 3)), torch.ones(4, 2))).backward()
                losses.append(loss.item())
            gradient = net[0].weight.grad
            gradients.append(
                (gradient if wrapper == "ddp" else gradient.full_tensor()).norm().item()
            )
            optimizer.step()
    dist.barrier()
    return losses, gradients


def main(rank):
    warnings.simplefilter("error", TeventWarning)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=2)
    for wrapper in "ddp", "fsdp":
        expected = train(wrapper, None, None, None)
        for place in "before", "after":
            assert train(wrapper, place, f"{wrapper}-{place}", None) == expected
        assert train(wrapper, "after", f"{wrapper}-thinned", SPARSE if rank else 0.9) == expected
        if not rank:
            torch.save(expected, f"{wrapper}.pt")


if __name__ == "__main__":
    on_two_ranks(main)
