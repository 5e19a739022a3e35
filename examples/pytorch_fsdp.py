"""Each rank records its own shards of an FSDP2 model, and the trial puts them together.

torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/pytorch_fsdp.py OUT_DIR
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tevent
import tevent.pytorch


def train(out_dir):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())

    with tevent.pytorch.Hook(
        out_dir,
        save_config=tevent.SaveConfig(save_interval=5),
        include_collections=["weights", "gradients"],
    ) as hook:
        hook.register_module(model)
        hook.register_optimizer(optimizer)
        for inputs in torch.randn(11, 16, 4):
            nn.functional.mse_loss(model(inputs), inputs[:, :1]).backward()
            optimizer.step()
            optimizer.zero_grad()

    dist.barrier()
    if dist.get_rank() == 0:
        gradient = tevent.create_trial(out_dir).tensor("gradient/Sequential_0.weight")
        parts = [gradient.shape(0, worker=worker) for worker in gradient.workers(0)]
        print(f"shape {gradient.shape(0)} from {parts}, l2 {gradient.series('l2')[1].round(3)}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1])
    dist.destroy_process_group()
