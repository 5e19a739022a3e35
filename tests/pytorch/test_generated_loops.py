"""Generated training loops: each stored row is what the loop itself computed."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import tevent
import tevent.pytorch

ITERATIONS, RESTART_AT = 5, 2


@dataclass
class Recipe:
    models: str
    optimizers: str
    steps: str
    micro_batches: int
    scale: float | None
    edit: str | None
    clipping: str | None
    validates: bool
    sets_modes: bool
    restarts: bool

    @classmethod
    def draw(cls, rng):
        steps = rng.choice(["calls", "updates", "named"])
        return cls(
            models=rng.choice(["one", "two", "parts"]),
            optimizers=rng.choice(["one", "two", "wrapped", "idle"]),
            steps=steps,
            micro_batches=rng.choice([1, 3]),
            scale=rng.choice([None, 1024.0]),
            edit=(edit := rng.choice([None, None, "assign", "add"])),
            # Nothing shows what a gradient was between an edit and clipping by hand.
            clipping=rng.choice([None, "norm", "value", *(() if edit else ("mul_", "clamp_"))]),
            validates=rng.random() < 0.6,
            sets_modes=rng.random() < 0.3,
            restarts=rng.random() < 0.3,
        )


@dataclass
class Step:
    mode: str
    train_step: int
    rows: dict = field(default_factory=dict)
    """The values of each name, in order."""

    def add(self, name, tensor):
        self.rows.setdefault(name, []).append(tensor.detach().clone())

    def put(self, name, tensor):
        self.rows[name] = [tensor.detach().clone()]


class HalfWay(torch.optim.Optimizer):
    def __init__(self, inner):
        self.optimizer, self.param_groups = inner, inner.param_groups

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        before = [weight.clone() for weight in weights]
        self.optimizer.step()
        for weight, earlier in zip(weights, before, strict=True):
            weight.lerp_(earlier, 0.5)


class Task(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second


class Loop:
    def __init__(self, recipe, out_dir):
        self.recipe, self.out_dir, self.steps = recipe, out_dir, []
        self.first, self.second = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), nn.Linear(4, 1)
        self.roots = {
            "one": [nn.Sequential(self.first, self.second)],
            "two": [self.first, self.second],
            "parts": [Task(self.first, self.second)],
        }[recipe.models]
        self.named = {
            f"{type(root).__name__}_{path}": parameter
            for root in self.roots
            for path, parameter in root.named_parameters()
        }
        self.output = {"one": "1", "two": "Linear", "parts": "second"}[recipe.models] + "_output_0"
        self.parameters = list(self.named.values())
        groups = [self.parameters[:2], self.parameters[2:]]
        groups = groups if recipe.optimizers == "two" else [self.parameters]
        self.optimizers = [torch.optim.SGD(group, 0.1) for group in groups]
        if recipe.optimizers == "wrapped":
            self.optimizers = [HalfWay(self.optimizers[0])]
        self.idle = [torch.optim.Adam(nn.Linear(1, 1).parameters())] * (recipe.optimizers == "idle")
        self.scaler = torch.amp.GradScaler("cpu", recipe.scale or 1.0, enabled=bool(recipe.scale))
        self.criterion = nn.MSELoss()

    def attach(self, **options):
        self.hook = hook = tevent.pytorch.Hook(
            self.out_dir,
            save_config=tevent.SaveConfig(save_interval=1),
            include_collections=["weights", "biases", "gradients", "updates"],
            include_regex=f"^{self.output}$",
            **options,
        )
        for root in self.roots:
            hook.register_module(root)
        hook.register_loss(self.criterion)
        for optimizer in (*self.optimizers, *self.idle) if self.recipe.steps == "updates" else ():
            hook.register_optimizer(optimizer)

    def begin(self, mode, done):
        if self.recipe.sets_modes:
            self.hook.set_mode(tevent.modes[mode])
        if self.recipe.steps == "named":
            self.hook.begin_step()
        self.steps.append(step := Step(mode, done))
        for name, parameter in self.named.items():
            step.put(name, parameter)

    def forward(self):
        step, inputs, labels = self.steps[-1], torch.randn(2, 3), torch.randn(2, 1)
        self.hook.save_tensor("labels", labels)
        is_whole = self.recipe.models == "one"
        output = self.roots[0](inputs) if is_whole else self.second(self.first(inputs))
        loss = self.criterion(output, labels)
        index = len(step.rows.get("labels", ())) if self.recipe.steps == "named" else 0
        step.add("labels", labels)
        step.add(self.output.replace("_0", f"_{index}"), output)
        step.add(f"MSELoss_output_{index}", loss)
        return loss

    def train(self, done):
        recipe, scaler = self.recipe, self.scaler
        for root in self.roots:
            root.train()
        for index in range(recipe.micro_batches):
            if not index or recipe.steps == "calls":
                self.begin("TRAIN", done)
            scaler.scale(self.forward()).backward()
            for name, parameter in self.named.items():
                self.steps[-1].put(f"gradient/{name}", parameter.grad / scaler.get_scale())
        if recipe.edit or recipe.clipping:
            for optimizer in self.optimizers:
                scaler.unscale_(optimizer)
        for name, parameter in self.named.items() if recipe.edit else ():
            if recipe.edit == "assign":
                parameter.grad = parameter.grad * 2
            else:
                parameter.grad += parameter.grad.sign()
            self.steps[-1].put(f"gradient/{name}", parameter.grad)
        self.clip()
        before = [parameter.detach().clone() for parameter in self.parameters]
        for optimizer in self.optimizers:
            scaler.step(optimizer)
        scaler.update()
        for (name, parameter), earlier in zip(self.named.items(), before, strict=True):
            self.steps[-1].put(f"update/{name}", parameter - earlier)
            parameter.grad = None

    def clip(self):
        if self.recipe.clipping == "norm":
            clip_grad_norm_(self.parameters, 1e-3)
        elif self.recipe.clipping == "value":
            clip_grad_value_(self.parameters, 1e-3)
        for parameter in self.parameters:
            if self.recipe.clipping == "mul_":
                parameter.grad.mul_(0.0123)
            elif self.recipe.clipping == "clamp_":
                parameter.grad.data.clamp_(-1e-3, 1e-3)

    def validate(self, done):
        for root in self.roots:
            root.eval()
        with torch.no_grad():
            for _ in range(2):
                self.begin("EVAL", done)
                self.forward()

    def run(self):
        self.attach()
        for done in range(ITERATIONS):
            if done == RESTART_AT and self.recipe.restarts:
                state, kept = self.hook.state_dict(), len(self.steps)
                self.train(done)
                self.hook.close()
                del self.steps[kept:]
                self.attach(resume=True)
                self.hook.load_state_dict(state)
            self.train(done)
            if self.recipe.validates and done % 2:
                self.validate(done + 1)
        self.hook.close()


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(4))
def test_each_row_is_what_the_loop_computed(tmp_path, seed, batch):
    rng = random.Random(seed + batch)
    for number in range(12):
        loop = Loop(recipe := Recipe.draw(rng), tmp_path / str(number))
        loop.run()
        stored = {}
        for row in tevent.create_trial(loop.out_dir).events().sort_by("seq").to_pylist():
            if not row["name"].startswith("scalar/"):
                place = row["step"], row["mode"], row["train_step"], row["name"]
                stored.setdefault(place, []).append(np.frombuffer(row["data"], np.float32))
        expected = {
            (number, step.mode, step.train_step, name): values
            for number, step in enumerate(loop.steps)
            for name, values in step.rows.items()
            if "output" not in name or name == loop.output or "Loss" in name
        }
        assert stored.keys() == expected.keys(), recipe
        for place, values in expected.items():
            wanted = [value.numpy().ravel() for value in values]
            assert np.array_equal(stored[place], wanted), (recipe, place)
