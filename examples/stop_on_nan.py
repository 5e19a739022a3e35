"""Plants a NaN in a middle layer at a late step. tevent stops the job, names the layer, and
replays the step.

python examples/stop_on_nan.py [RUN]
"""

import sys
import tempfile
from collections import OrderedDict

import torch
from torch import nn

import tevent
import tevent.pytorch
from tevent.exceptions import StopTraining
from tevent.rules import ExplodingTensor


class ShiftedRoot(nn.Module):
    """Its author took for granted that no input is below `floor`."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("floor", torch.tensor(-50.0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x - self.floor).sqrt() - (-self.floor).sqrt()


def build() -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(
            first=nn.Linear(16, 64),
            dropout=nn.Dropout(0.2),
            middle=ShiftedRoot(),
            last=nn.Linear(64, 1),
        )
    )


run = sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="tevent-") + "/run"
torch.manual_seed(0)
model, loss_function = build(), nn.MSELoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
hook = tevent.pytorch.Hook(
    run,
    save_all=True,
    save_config=tevent.SaveConfig(save_interval=1),
    reduction_config=tevent.ReductionConfig(),
    rules=[ExplodingTensor(action_str="stoptraining")],
    capture_on_nonfinite=True,
)
hook.register_module(model)
hook.register_loss(loss_function)

try:
    with hook:
        for step in range(1000):
            inputs = torch.randn(32, 16)
            if step == 150:
                inputs[7] *= 100  # one sample that nobody normalised
            optimizer.zero_grad()
            loss_function(model(inputs), inputs.mean(1, keepdim=True)).backward()
            optimizer.step()
except StopTraining as stop:
    print(stop)

trial = tevent.create_trial(run)
found = tevent.analysis.first_nonfinite(trial)
assert found is not None
print(f"\nNaN appeared first in {found.name}, at step {found.step}. More: tevent explain {run}")

fresh, seen = build(), []
fresh.middle.register_forward_hook(lambda layer, args, output: seen.append(output))
tevent.pytorch.replay(trial, fresh)
recorded = torch.from_numpy(trial.tensor("capture/offender").value(found.step))
same = torch.equal(seen[0].isnan(), recorded.isnan())
print(f"A new model replays it: {int(recorded.isnan().sum())} NaN, in the same elements: {same}")
