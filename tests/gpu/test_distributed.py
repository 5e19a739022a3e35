"""DDP and FSDP2 over NCCL. One GPU takes one rank, so tests/pytorch covers what several add."""

import functools

import pytest
import torch
from torch import distributed
from torch.distributed import _functional_collectives as collectives
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

import tevent
from tests.gpu.jobs import Job, assert_recorded, needs_hardware, rows_of
from tests.gpu.waiting import no_synchronisation

pytestmark = [pytest.mark.gpu, needs_hardware]


@pytest.fixture(autouse=True)
def group(device, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = distributed.HashStore()
    distributed.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=device)
    yield distributed.group.WORLD
    distributed.destroy_process_group()


def sharded(model, **options):
    fsdp.fully_shard(model.first, **options)
    return fsdp.fully_shard(model, **options)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "bucket views": functools.partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "fsdp": sharded,
    "mixed": functools.partial(sharded, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16)),
    "offload": functools.partial(sharded, offload_policy=fsdp.CPUOffloadPolicy()),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_every_row_is_right_and_training_is_the_same(out_dir, device, wrapper):
    autocast = torch.bfloat16 if wrapper == "mixed" else None
    job, twin = (Job(device, autocast=autocast, wrap=WRAPPERS[wrapper]) for _ in range(2))
    with tevent.watch(job.called, out_dir=out_dir, budget=None, on_error="raise"):
        job.run()
    assert_recorded(out_dir, twin.truth())
    assert job.results() == twin.results()


def test_the_result_of_a_collective_is_read_without_a_wait(out_dir, device, path, group):
    tensor = torch.full((1000,), 3.0, device=device)
    with tevent.Hook(out_dir, save_all=True, on_error="raise") as hook, no_synchronisation():
        hook.save_tensor("sum", collectives.all_reduce(tensor, "sum", group))
        hook.save_scalar("loss", collectives.all_reduce(tensor[0], "sum", group))
    assert [(row["numel"], row["mean"]) for row in rows_of(out_dir)] == [(1000, 3), (1, 3)]
