"""Plain training scripts. Each calls `attach` once, with what a careful script would register."""

import contextlib
import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import mse_loss

import tevent
import tevent.pytorch

STEPS = 40
SPARSE = 1e-9  # a budget that leaves out every step that it may


class Net(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        self.fc1, self.norm, self.act = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU()
        self.drop, self.fc2 = nn.Dropout(0.1), nn.Linear(6, outputs)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.fc2(self.drop(self.act(self.norm(self.fc1(x))))) * self.gain


class Scoring(Net):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x, y):
        logits = super().forward(x)
        return self.wrap(logits, y)


class FocalLoss(nn.Module):
    def forward(self, logits, y):
        each = F.cross_entropy(logits, y, reduction="none")
        return (each * (1 - (-each).exp())).mean() + F.cross_entropy(logits, y) / 10


def batch():
    return torch.randn(8, 4), torch.randint(3, (8,))


def train(model, optimizer, loss_of, *, parts=1, clips=False, validates=True, scaler=None):
    for step in range(STEPS):
        model.train()
        optimizer.zero_grad()
        for _ in range(parts):
            with torch.autocast("cpu", torch.bfloat16, enabled=bool(scaler)):
                loss = loss_of(*batch()) / parts
            (scaler.scale(loss) if scaler else loss).backward()
        if clips:
            if scaler:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        if validates and step % 16 == 15:
            model.eval()
            with torch.no_grad():
                for _ in range(6):
                    loss_of(*batch())
    return [model]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)


def loss_module(attach, criterion=nn.CrossEntropyLoss, **options):
    model, criterion = Net(), criterion()
    attach([model], [optimizer := sgd(model)], [criterion])
    return train(model, optimizer, lambda x, y: criterion(model(x), y), **options)


def own_loss_module(attach):
    return loss_module(attach, FocalLoss)


def accumulation(attach):
    return loss_module(attach, parts=3, clips=True)


def mixed_precision(attach):
    return loss_module(attach, parts=2, clips=True, scaler=torch.amp.GradScaler("cpu"))


def by_name(attach, name, compute, **options):
    model = Net()
    note = attach([model], [optimizer := sgd(model)])
    return train(model, optimizer, lambda x, y: note(name, compute(model(x), y)), **options)


def loss_function(attach):
    return by_name(attach, "cross_entropy_loss", F.cross_entropy)


def imported_function(attach):
    return by_name(attach, "mse_loss", lambda out, y: mse_loss(out[:, 0], y.float()))


def by_hand(attach, **options):
    square = lambda out, y: out.float().square().mean()  # noqa: E731
    return by_name(attach, "backward_loss", square, validates=False, **options)


def by_hand_and_scaled(attach):
    return by_hand(attach, scaler=torch.amp.GradScaler("cpu"))


def own_loss(attach, wrap, take, kind=Scoring, name="loss", **options):
    model = kind(wrap)
    note = attach([model], [optimizer := sgd(model)])
    return train(model, optimizer, lambda x, y: note(name, take(model(x, y))), **options)


def loss_in_a_dict(attach):
    wrap = lambda out, y: {"logits": out, "loss": F.cross_entropy(out, y) * 2}  # noqa: E731
    return own_loss(attach, wrap, lambda result: result["loss"], type("WithLoss", (Scoring,), {}))


def loss_in_a_tuple(attach):
    wrap = lambda out, y: (out, F.cross_entropy(out, y))  # noqa: E731
    return own_loss(attach, wrap, lambda result: result[1], name="cross_entropy_loss")


def own_loss_by_hand(attach):
    wrap = lambda out, y: (out.mean(), out.square().mean())  # noqa: E731
    return own_loss(attach, wrap, lambda result: result[1], parts=2)


def with_a_metric(attach):
    model = Net(1)
    note = attach([model], [optimizer := sgd(model)])
    for _ in range(STEPS):
        x, y = batch()
        optimizer.zero_grad()
        note("mse_loss", F.mse_loss(out := model(x)[:, 0], y.float())).backward()
        optimizer.step()
        with torch.no_grad():
            F.l1_loss(out.detach(), y.float())
    return [model]


def averaged_weights(attach):
    model, criterion = Net(), nn.CrossEntropyLoss()
    average = copy.deepcopy(model).eval()
    attach([model], [optimizer := sgd(model)], [criterion])
    for step in range(STEPS):
        x, y = batch()
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()
        with torch.no_grad():
            for _ in range(2 * (step % 16 == 15)):
                criterion(average(x), y)
    return [model]


def ragged_epochs(attach):
    """Each epoch ends amid the micro-batches of an update, and validates there."""
    model, criterion = Net(), nn.CrossEntropyLoss()
    attach([model], [optimizer := sgd(model)], [criterion])
    for count in range(1, 2 * STEPS):
        x, y = batch()
        criterion(model.train()(x), y).backward()
        if count % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        if count % 25 == 0:
            with torch.no_grad():
                criterion(model.eval()(x), y)
    return [model]


def gan(attach):
    generator, critic, criterion = Net(4), Net(1), nn.BCEWithLogitsLoss()
    attach([generator, critic], optimizers := [sgd(generator), sgd(critic)], [criterion])
    for _ in range(STEPS):
        real, ones = batch()[0], torch.ones(8, 1)
        fake = generator(torch.randn(8, 4))
        optimizers[1].zero_grad()
        (criterion(critic(real), ones) + criterion(critic(fake.detach()), 0 * ones)).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        criterion(critic(fake), ones).backward()
        optimizers[0].step()
    return [generator, critic]


def closure(attach):
    model, criterion = Net(), nn.CrossEntropyLoss()
    attach([model], [optimizer := sgd(model)], [criterion])

    def run():
        x, y = batch()
        optimizer.zero_grad()
        criterion(model(x), y).backward()

    for _ in range(STEPS):
        optimizer.step(run)
    return [model]


LOOPS = [
    *(loss_module, own_loss_module, accumulation, mixed_precision, loss_function),
    *(imported_function, by_hand, by_hand_and_scaled, loss_in_a_dict, loss_in_a_tuple),
    *(own_loss_by_hand, with_a_metric, averaged_weights, ragged_epochs, gan, closure),
]


def unrecorded(name, loss):
    return loss


def run(loop, how, out_dir=None, **arguments):
    """Runs a loop `"bare"`, `"careful"` or under `"watch"`, and returns its models' final state."""
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:

        def attach(models, optimizers, losses=()):
            if how == "watch":
                hook = tevent.watch(models, out_dir=out_dir, on_error="raise", **arguments)
                stack.enter_context(hook)
            if how != "careful":
                return unrecorded
            hook = tevent.pytorch.Hook(
                out_dir,
                save_all=True,
                include_collections=["updates", "buffers"],
                save_config=tevent.SaveConfig(save_interval=1),
                reduction_config=tevent.ReductionConfig(),
            )
            stack.enter_context(hook)
            for each in (*models, *losses):
                (hook.register_loss if each in losses else hook.register_module)(each)
            for optimizer in optimizers:
                hook.register_optimizer(optimizer)
            return lambda name, loss: (hook.record_tensor_value(name, loss), loss)[1]

        models = loop(attach)
    tensors = [tensor for model in models for tensor in model.state_dict().values()]
    return [tensor.tolist() for tensor in (*tensors, torch.get_rng_state())]


COLUMNS = (
    "step",
    "mode",
    "mode_step",
    "train_step",
    "name",
    "kind",
    "layer",
    "mean",
    "l2",
    "digest",
    "dtype",
)


def rows(out_dir):
    """The tensors' rows, as tuples of `COLUMNS`, in the order in which they were made."""
    found = tevent.create_trial(out_dir).events(columns=[*COLUMNS, "seq"]).sort_by("seq")
    return [
        tuple(row[key] for key in COLUMNS) for row in found.to_pylist() if row["kind"] != "state"
    ]


def states(out_dir, name, mode="TRAIN"):
    """The steps at which a state changed, with its values."""
    found = tevent.create_trial(out_dir).events(columns=["name", "mode", "step", "max"]).to_pylist()
    return {row["step"]: row["max"] for row in found if (row["name"], row["mode"]) == (name, mode)}
