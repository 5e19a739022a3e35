"""Small LightningModules, and a script that trains them."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F

from tests.trainers.ways import Way, norm_of_gradients, state_of
from tevent.lightning import TeventCallback

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)


class Parts:
    """It is never called itself, and has a module named `loss` that gives a part of the loss."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.1), nn.Tanh())
        self.head, self.loss = nn.Linear(6, 1), nn.MSELoss()
        self.seen = {"TRAIN": [], "EVAL": [], "norms": []}

    def loss_of(self, batch, mode):
        loss = self.loss(self.head(self.body(batch[0])), batch[1]) + self.head.bias.sum().square()
        self.seen[mode].append(loss.item())
        return loss

    def training_step(self, batch, index):
        self.log("train_loss", loss := self.loss_of(batch, "TRAIN"))
        if index == 0:
            self.log("seldom", 1.0)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.seen["norms"].append(norm_of_gradients(self))

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss_of(batch, "EVAL"), sync_dist=True)

    def test_step(self, batch, index):
        return {"loss": self.loss_of(batch, "EVAL")}

    def predict_step(self, batch, index):
        return self.head(self.body(batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)


class Net(Parts, lightning.LightningModule):
    pass


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)
        self.automatic_optimization, self.seen = False, {"critic": [], "generator": [], "norms": []}

    def training_step(self, batch, index):
        fake = self.generator(torch.randn(2, 4))
        for optimizer, name in zip(self.optimizers(), ("critic", "generator"), strict=True):
            if name == "critic":
                loss = F.softplus(self.critic(fake.detach()) - self.critic(batch[0])).mean()
            else:
                loss = F.mse_loss(self.critic(fake), torch.ones(2, 1))
            optimizer.zero_grad()
            self.manual_backward(loss)
            self.seen[name].append(loss.item())
            if name == "critic":
                self.seen["norms"].append(self.critic.weight.grad.norm().item())
            optimizer.step()

    def configure_optimizers(self):
        return [
            torch.optim.SGD(each.parameters(), lr=0.1) for each in (self.critic, self.generator)
        ]


def batches(count):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(2 * count, 4, generator=generator)
    return torch.utils.data.DataLoader(list(zip(x, x.sum(1, keepdim=True), strict=True)), 2)


def fit(way=None, kind=Net, ckpt_path=None, then=None, library=lightning, callbacks=(), **options):
    """An epoch's five batches make updates of two, two and one."""
    torch.manual_seed(0)
    defaults = {"max_epochs": 2, "accelerator": "cpu", "enable_checkpointing": bool(callbacks)}
    if kind is not Gan:
        defaults |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    with way or Way() as way:
        way.before(model := kind())
        callbacks = [*callbacks, *way.callbacks(TeventCallback)]
        trainer = library.Trainer(callbacks=callbacks, **QUIET | defaults | options)
        way.after(model)
        trainer.fit(model, batches(5), None if kind is Gan else batches(3), ckpt_path=ckpt_path)
        if then:
            then(trainer, model)
    return trainer, model, state_of(model)
