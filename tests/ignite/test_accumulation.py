"""Steps are iterations, so under gradient accumulation most of them hold no update."""

import pytest
import torch
from ignite.engine import Engine

import tevent
import tevent.ignite
from tests.ignite.jobs import Job
from tests.runs import every_step

pytestmark = pytest.mark.slow

PERIOD, ITERATIONS = 4, 12


class Loop(Job):
    """Notes, by step, each gradient that its optimizer was about to get, and each update."""

    def __init__(self, style):
        super().__init__(learning_rate=0.01, accumulation=PERIOD)
        self.style, self.gradients, self.updates = style, {}, {}
        self.scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=style == "scaled")
        if style == "stock":
            self.optimizer.register_step_pre_hook(lambda *_: self.note_gradient())
        else:
            self.trainer = Engine(self.update)
        self.optimizer.register_step_post_hook(lambda *_: self.note_update())

    def note_gradient(self):
        self.before = self.model.weight.detach().clone()
        self.gradients[self.trainer.state.iteration - 1] = self.model.weight.grad.clone()

    def note_update(self):
        self.updates[self.trainer.state.iteration - 1] = self.model.weight.detach() - self.before

    def update(self, engine, batch):
        loss = self.loss(self.model(batch[0]), batch[1])
        self.scaler.scale(loss / PERIOD).backward()
        if engine.state.iteration % PERIOD == 0:
            self.scaler.unscale_(self.optimizer)
            self.note_gradient()
            if self.style == "clamped":
                self.model.weight.grad.clamp_(-0.01, 0.01)
            else:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss.item()


@pytest.mark.parametrize("style", ["stock", "clipped", "clamped", "scaled"])
@pytest.mark.parametrize("is_registered", [True, False])
@pytest.mark.parametrize(("interval", "steps"), [(1, [3, 7, 11]), (7, [3, 7]), (8, [3, 11])])
def test_the_next_update_is_stored(out_dir, style, is_registered, interval, steps):
    loop = Loop(style).evaluate_on()
    schedule = tevent.SaveConfig(save_interval=interval)
    included = ["weights", "gradients", "updates"]
    hook = tevent.ignite.Hook(out_dir, save_config=schedule, include_collections=included)
    hook.register_module(loop.model)
    if is_registered:
        hook.register_optimizer(loop.optimizer, loop.scaler if style == "scaled" else None)
    hook.attach(loop.evaluator)
    hook.attach(loop.trainer)
    loop.trainer.run(loop.data * 2, max_epochs=2, epoch_length=ITERATIONS // 2)

    trial, train = tevent.create_trial(out_dir), tevent.modes.TRAIN
    for kind, expected in ("gradient", loop.gradients), ("update", loop.updates):
        tensor = trial.tensor(f"{kind}/Linear_weight")
        assert tensor.steps(train) == steps and len(tensor.steps()) == len(steps)
        for step in steps:
            torch.testing.assert_close(torch.tensor(tensor.value(step, train)), expected[step])
    assert trial.tensor("Linear_weight").steps(train) == list(range(0, ITERATIONS, interval))
    counts = trial.events(regex="train/output$")["train_step"].to_pylist()
    assert counts == [step // PERIOD for step in range(ITERATIONS)]


@pytest.mark.parametrize("collection", ["gradients", "updates"])
@pytest.mark.parametrize("is_registered", [True, False])
def test_other_schedules_and_an_unfinished_sum_change_nothing(out_dir, collection, is_registered):
    loop = Loop("stock")
    hook = every_step(out_dir, tevent.ignite.Hook, include_collections=["weights", collection])
    hook.get_collection(collection).save_config = tevent.SaveConfig(save_steps=[1, 13, 16, 17])
    hook.register_module(loop.model)
    if is_registered:
        hook.register_optimizer(loop.optimizer)
    hook.attach(loop.trainer)
    loop.trainer.run(loop.data, epoch_length=18)
    trial = tevent.create_trial(out_dir)
    assert trial.tensor(f"{collection[:-1]}/Linear_weight").steps() == [3, 15]


def test_a_stock_trainers_updates_are_counted_with_nothing_registered(out_dir):
    job = Job(accumulation=2)
    tevent.ignite.Hook(out_dir).attach(job.trainer)
    job.run(1)
    rows = tevent.create_trial(out_dir).events(regex="train/output$")
    assert rows["train_step"].to_pylist() == [0, 0, 1, 1]


def test_a_loop_without_an_optimizer_keeps_its_gradients(out_dir):
    job = Job()
    del job.optimizer, job.trainer

    def update(engine, batch):
        job.loss(job.model(batch[0]), batch[1]).backward()
        for parameter in job.model.parameters():
            parameter.data -= 0.1 * parameter.grad
        job.model.zero_grad()

    schedule = tevent.SaveConfig(save_interval=2)
    hook = tevent.ignite.Hook(out_dir, save_config=schedule, include_collections=["gradients"])
    hook.register_module(job.model)
    hook.attach(trainer := Engine(update))
    trainer.run(job.data)
    rows = tevent.create_trial(out_dir).events(regex="weight").to_pydict()
    assert rows["step"] == rows["train_step"] == [0, 2]
