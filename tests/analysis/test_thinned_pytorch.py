"""Runs of `tevent.watch` under a budget so small that only the first steps are full."""

import pytest
import torch

import tevent
from tests.cli.running import invoke, json_of
from tevent.analysis import compare_runs, first_nonfinite

pytestmark = pytest.mark.usefixtures("long_strides")
TINY = 1e-7


class Fault(torch.nn.Module):
    fault = None

    def forward(self, x):
        if self.fault == "backward":
            return x + (0 * x).sqrt()
        return x * (torch.nan if self.fault == "forward" else 1)


def train(out_dir, budget=TINY, fault=None, scales=False, clips=False, **arguments):
    """The fault comes at step 21; and stays, if a scaler skips the updates. The one batch keeps
    the loss smooth, so that nothing else sets off a stretch of full steps."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 4) for _ in range(3)]
    model = torch.nn.Sequential(*layers[:2], Fault(), layers[2])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler, batch = torch.amp.GradScaler("cpu", enabled=scales), torch.randn(8, 4)
    with tevent.watch(model, out_dir=out_dir, budget=budget, **arguments):
        for step in range(30):
            model[2].fault = fault if step == 21 or (step > 21 and scales) else None
            optimizer.zero_grad()
            scaler.scale(torch.nn.functional.mse_loss(model(batch), batch)).backward()
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
    return tevent.create_trial(out_dir)


def test_a_thinned_run_is_healthy_and_equals_a_full_one(tmp_path):
    thinned = train(tmp_path / "thinned", rules=["ExplodingTensor", "WeightUpdateRatio"])
    full = train(tmp_path / "full", budget=None)
    assert thinned.tensor_names() == full.tensor_names()
    assert thinned.firings() == []
    assert thinned.states(20)["stride/output"] > 20
    assert thinned.states(20)["trainable/Sequential_0.weight"] == 1
    assert json_of("ls", full.path)["strides"] == {}
    assert (
        "healthy (finished, 30 saved steps of 30, 8 in full" in invoke("check", thinned.path).stdout
    )
    found = compare_runs(thinned, full)
    assert (found.divergence, found.only_in_a) == (None, 0)
    assert found.thinned == found.only_in_b > 0
    board = json_of("export", full.path, tmp_path / "board", "--tensorboard", "--statistic", "max")
    assert set(board["without_values"]) <= set(full.tensor_names())


@pytest.mark.parametrize(
    ("options", "step", "name", "words"),
    [
        ({"fault": "forward"}, 21, "mse_loss_output_0", "no output there is to blame"),
        ({"fault": "forward", "scales": True}, 21, "mse_loss_output_0", "first in 2_output_0"),
        ({"fault": "backward"}, 22, "Sequential_1.", "after Sequential_3."),
        ({"fault": "backward", "clips": True}, 22, "mse_loss_output_0", "No layer is to blame"),
    ],
)
def test_a_nan_is_traced_as_far_as_the_record_allows(out_dir, options, step, name, words):
    found = first_nonfinite(train(out_dir, **options))
    assert found.step == step
    assert found.name.startswith(name)
    assert words in str(found)
    assert "The budget left out this step's inputs and outputs" in str(found)
