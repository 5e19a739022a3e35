"""Trains a small CNN on scikit-learn's digits, records it, prints what the run says of it, and
writes its report.

python examples/digits_cnn.py [OUT_DIR]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import tevent
from tevent.report import write_report

EPOCHS, BATCH_SIZE, HELD_OUT = 8, 50, 297


class DigitsNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.relu1 = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()
        self.conv2, self.relu2 = nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()
        self.fc1, self.relu3 = nn.Linear(512, 64), nn.ReLU()
        self.fc2 = nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.relu2(self.conv2(self.relu1(self.conv1(images))))
        return self.fc2(self.relu3(self.fc1(features.flatten(1))))


def train(out_dir: str | None) -> str:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    model, loss_function = DigitsNet(), nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    # The one line. Training takes only seconds, so every step is recorded, whatever that costs.
    hook = tevent.watch(model, out_dir=out_dir, budget=None)

    for _ in range(EPOCHS):
        model.train()
        for batch in (HELD_OUT + torch.randperm(len(images) - HELD_OUT)).split(BATCH_SIZE):
            optimizer.zero_grad()
            loss_function(model(images[batch]), labels[batch]).backward()
            optimizer.step()

        model.eval()
        with torch.no_grad():
            correct = model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
        hook.save_scalar("accuracy", correct.float().mean())
    hook.close()
    return hook.out_dir


def summarise(out_dir: str) -> None:
    trial, train_mode = tevent.create_trial(out_dir), tevent.modes.TRAIN
    steps, losses = trial.tensor("CrossEntropyLoss_output_0").series("mean", train_mode)
    _, accuracies = trial.tensor("scalar/accuracy").series()
    print(f"{len(steps)} training steps: loss {losses[0]:.3f} -> {losses[-1]:.3f}, ", end="")
    print(f"held-out accuracy {accuracies[-1]:.1%}\n")

    def first_and_last(name: str, reduction: str) -> str:
        _, values = trial.tensor(name).series(reduction, train_mode)
        return f"{values[0]:.2e} -> {values[-1]:.2e}"

    print(f"{'layer':8}{'weight std':24}{'gradient l2':24}output abs_max")
    for layer in ("conv1", "conv2", "fc1", "fc2"):
        weight = f"DigitsNet_{layer}.weight"
        print(
            f"{layer:8}{first_and_last(weight, 'std'):24}"
            f"{first_and_last(f'gradient/{weight}', 'l2'):24}"
            f"{first_and_last(f'{layer}_output_0', 'abs_max')}"
        )

    print(f"\n{trial.events(columns=['seq']).num_rows} rows, ", end="")
    print(f"reduced by the {tevent.instruction_set()} vector kernel")
    print(f"Parquet: {out_dir}/events")


if __name__ == "__main__":
    run = train(sys.argv[1] if len(sys.argv) > 1 else None)
    summarise(run)
    print(f"Report: {write_report(tevent.create_trial(run), run.rstrip('/') + '.html')}")
