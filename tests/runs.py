"""Small runs for tests to record and read."""

import functools
import multiprocessing
import sys
import time

import numpy as np

import tevent

EVERY_STEP = {"save_interval": 1}


def every_step(out_dir, hook_class=tevent.Hook, **arguments):
    return hook_class(out_dir, save_config=tevent.SaveConfig(**EVERY_STEP), **arguments)


def record_steps(hook, steps, size=3, name="x", offset=0):
    """Saves a tensor filled with the step's number, plus `offset`, at each step."""
    for _ in range(steps):
        hook.begin_step()
        hook.save_tensor(name, np.full(size, hook.step + offset, np.float32))
    return hook


def with_nan_at(hook, steps, bad):
    """Saves `x` at each step, with a NaN at the steps in `bad`."""
    for _ in range(steps):
        hook.begin_step()
        hook.save_tensor("x", np.array([1.0, np.nan if hook.step in bad else 2.0]))


def stored(out_dir, value, **arguments):
    """The tensor of a finished run that holds `value` at step 0."""
    with every_step(out_dir, **arguments) as hook:
        hook.begin_step()
        hook.save_tensor("x", value)
    return tevent.create_trial(out_dir).tensor("x")


def allow_fsdp_on_the_cpu(torch):
    """PyTorch 2.6 shards only on GPUs: the CPU's streams have no events, and gloo no average."""
    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda *_: None
    dist = torch.distributed

    def averaging(collective, tensor, *args, op=dist.ReduceOp.SUM, group=None, **kwargs):
        if op != dist.ReduceOp.AVG:
            return collective(tensor, *args, op=op, group=group, **kwargs)
        collective(tensor, *args, group=group, **kwargs)
        tensor /= dist.get_world_size(group)
        return None

    scatter = functools.partial(averaging, dist.reduce_scatter_tensor)
    dist.reduce_scatter_tensor = lambda output, input, **kwargs: scatter(output, input, **kwargs)
    dist.all_reduce = functools.partial(averaging, dist.all_reduce)


def on_two_ranks(main):
    """Calls `main(rank)` in two forked processes."""
    if (torch := sys.modules.get("torch")) and not hasattr(torch.cpu.Stream, "record_event"):
        allow_fsdp_on_the_cpu(torch)
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=main, args=[rank], daemon=True) for rank in (0, 1)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + 110
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 0))
    assert [process.exitcode for process in ranks] == [0, 0]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result
