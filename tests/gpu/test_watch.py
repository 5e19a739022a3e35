import time

import pytest
import torch

import tevent
from tests.gpu.jobs import Job, assert_recorded, needs_hardware, rows_of
from tests.gpu.waiting import no_synchronisation
from tevent.exceptions import TeventWarning

pytestmark = pytest.mark.gpu
PRECISIONS = {
    "float32": {},
    "float64": {"dtype": torch.float64},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "autocast": {"autocast": torch.bfloat16, "fused": True},
    "scaler": {"autocast": torch.float16},
    "fused scaler": {"autocast": torch.float16, "fused": True},
}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_row_is_right_and_training_is_the_same(out_dir, device, path, precision):
    job, twin = (Job(device, **PRECISIONS[precision]) for _ in range(2))
    with tevent.watch(job.model, out_dir=out_dir, budget=None, on_error="raise"):
        job.run()
    rows = assert_recorded(out_dir, twin.truth())
    assert job.results() == twin.results()
    assert rows[4, "first_output_0"]["shape"] == [64, 300]


@pytest.mark.parametrize("budget", [None, 0.02])
def test_training_never_waits(out_dir, device, path, budget):
    job = Job(device, steps=40, fused=True)
    hook = tevent.watch(job.model, out_dir=out_dir, budget=budget, on_error="raise")
    with hook, no_synchronisation():
        job.run()
    losses = rows_of(out_dir, regex="loss_output")
    assert [(row["step"], row["mean"]) for row in losses] == list(enumerate(map(float, job.losses)))


@needs_hardware
def test_a_nan_at_a_thinned_step_brings_full_steps(out_dir, device):
    job = Job(device, steps=1500, fused=True)
    job.batches[1401, 0, 9] = torch.nan
    with tevent.watch(job.model, out_dir=out_dir, budget=0.001, on_error="raise"):
        job.run()
    losses = rows_of(out_dir, regex="loss_output")
    assert [row["nan_count"] for row in losses] == [0] * 1401 + [1] * 99
    steps = {row["step"] for row in rows_of(out_dir, regex="^first_output")}
    assert len(steps) < 100 and len({step for step in steps if step > 1401}) >= 8


@needs_hardware
def test_the_states_that_the_device_computes(out_dir, device):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with tevent.watch(layer, out_dir=out_dir, budget=None, on_error="raise"):
        for step in range(6):
            if step < 3:
                optimizer.zero_grad(set_to_none=False)
            layer(torch.randn(2, 5, 8, device=device))[..., 0].square().mean().backward()
            optimizer.step()
    states = list(map(tevent.create_trial(out_dir).states, range(6)))
    flags = [value for each in states for name, value in each.items() if "uncleared/" in name]
    assert flags == [0, 0, 0, 1, 1, 1]
    assert len({each["attention_logit/self_attn"] for each in states}) == 6


@needs_hardware
def test_the_budget_counts_the_time_of_the_device(out_dir, device, path):
    """The step takes the device 2 ms, and reading its output takes it about half of that."""

    class Wide(torch.nn.Linear):
        def forward(self, x):
            torch.cuda._sleep(4_000_000)
            return super().forward(x), wide

    wide, model = torch.ones(3 << 28, device=device), Wide(4, 1).to(device)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), wide[:4]
    with tevent.watch(model, out_dir=out_dir, budget=0.25, on_error="raise"):
        for _ in range(400):
            loss = torch.nn.functional.mse_loss(model(batch)[0], batch[:1])
            loss.backward()
            optimizer.step()
    assert 8 <= len(rows_of(out_dir, regex="^Wide_output_1")) <= 250


@needs_hardware
def test_the_copies_behind_updates_leave_the_optimizer_its_memory(out_dir, device):
    """There is room for the parameters, their gradients, Adam's state and its temporaries."""
    torch.cuda.empty_cache()
    size, total = 512 << 20, torch.cuda.get_device_properties(device).total_memory
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device=device) for _ in range(8)))
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.ones(2, 4096, device=device)
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 4.6 * size) / total)
    try:
        with (
            pytest.warns(TeventWarning, match="updates of .* memory"),
            tevent.watch(model, out_dir=out_dir, budget=None),
        ):
            for _ in range(3):
                torch.nn.functional.mse_loss(model(batch), batch).backward()
                optimizer.step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(rows_of(out_dir, regex="^gradient/")) == 3 * 16


@needs_hardware
def test_a_device_side_assert_leaves_the_steps_before_it(out_dir, device, run_python):
    script = """
        import sys, time, torch, tevent
        from tests.gpu.jobs import Job

        job = Job(torch.device("cuda"))
        hook = tevent.watch(job.model, out_dir=sys.argv[1], budget=None)
        job.run()
        hook.flush()
        print(time.time(), flush=True)
        torch.cuda._sleep(400_000_000)
        job.batches[torch.full((1,), 99, device="cuda")]
        job.run()
        torch.cuda.synchronize()
    """
    result = run_python(script, out_dir, check=False)
    assert result.returncode == 1 and "device-side assert" in result.stderr, result.stderr
    assert "CUDA_ERROR_ASSERT" in result.stderr, result.stderr
    assert time.time() - float(result.stdout) < 60
    with pytest.warns(TeventWarning, match="rows"):
        assert [row["step"] for row in rows_of(out_dir, regex="loss_output")] == [0, 1, 2, 3, 4]
