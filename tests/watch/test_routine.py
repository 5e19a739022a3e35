"""Whatever interrupts the simplest loop, its steps and its numbers are those of the usual way."""

import copy
import random
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tevent
from tests.watch.loops import SPARSE, FocalLoss, Net, batch, rows, sgd

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("long_strides")]


class Script:
    """Each method but `iteration` is something that may happen at any point of one."""

    def __init__(self, out_dir, budget):
        torch.manual_seed(0)
        self.model, self.other, self.criterion = Net(), Net(), nn.CrossEntropyLoss()
        self.optimizer, self.seen = sgd(self.model), []
        self.hook = tevent.watch(self.model, out_dir=out_dir, budget=budget, on_error="raise")

    def iteration(self, event=None, place=None):
        x, y = batch()
        self.optimizer.zero_grad()
        out = self.model.train()(x)
        place == 0 and event()
        loss = self.criterion(out, y)
        place == 1 and event()
        loss.backward()
        place == 2 and event()
        self.optimizer.step()
        place == 3 and event()

    def read_counters(self):
        self.seen.append((self.hook.step, self.hook.train_step, self.hook.state_dict()))

    def save_scalar(self):
        self.hook.save_scalar("number", len(self.seen))

    def save_tensor(self):
        self.hook.save_tensor("labels", [1, 2])

    def flush(self):
        self.hook.flush()

    def change_rate(self):
        self.optimizer.param_groups[0]["lr"] *= 0.9

    def validate(self):
        with torch.no_grad():
            self.criterion(self.model.eval()(batch()[0]), batch()[1])

    def validate_by_name(self):
        self.hook.set_mode(tevent.modes.EVAL)
        self.criterion(self.model.eval()(batch()[0]), batch()[1])
        self.hook.set_mode(tevent.modes.TRAIN)

    def sample(self):
        with torch.no_grad():
            self.model(batch()[0])

    def micro_batch(self):
        self.criterion(self.model(batch()[0]), batch()[1]).backward()

    def abandoned_batch(self):
        self.criterion(self.model(batch()[0]), batch()[1])

    def other_loss(self):
        FocalLoss()(self.model(batch()[0]), batch()[1]).backward()

    def metric(self):
        F.cross_entropy(torch.randn(8, 3), batch()[1])

    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)

    def copy_model(self):
        copy.deepcopy(self.model)(batch()[0])

    def other_update(self):
        sgd(self.other).step()

    def edit_collections(self):
        self.hook.get_collection("weights").include(f"nothing{self.hook.step}")


EVENTS = [name for name in vars(Script) if not name.startswith(("_", "iteration"))]


def play(out_dir, budget, plan):
    script = Script(out_dir, budget)
    for name, place in plan:
        script.iteration(name and getattr(script, name), place)
    script.hook.close()
    return script.seen, rows(out_dir)


def check(folder, plan):
    plan = [(None, None)] * 12 + plan
    (counters, full), (seen, thin) = (
        play(folder / "a", None, plan),
        play(folder / "b", SPARSE, plan),
    )
    assert seen == counters
    always = "loss", "scalar", "custom"
    assert [row for row in thin if row[5] in always] == [row for row in full if row[5] in always]
    assert set(thin) < set(full)


@pytest.mark.parametrize("name", EVENTS)
def test_one_interruption_at_each_point(name, tmp_path):
    check(tmp_path, [step for k in range(4) for step in [(name, k), *[(None, None)] * 4]])


def test_interruptions_at_random(seed, tmp_path):
    some = [(random.choice(EVENTS), random.randrange(4)) for _ in range(40)]
    check(tmp_path, random.sample(some + [(None, None)] * 110, 150))


def test_the_last_losses_are_stored_while_the_script_does_nothing(out_dir, run_python):
    model = Net()
    with tevent.watch(
        model, optimizer := sgd(model), out_dir=out_dir, budget=SPARSE, flush_seconds=0.05
    ):
        for _ in range(30):
            F.cross_entropy(model(batch()[0]), batch()[1]).backward()
            optimizer.step()
        code = f"""
            import time, tevent
            loss = tevent.create_trial({str(out_dir)!r}).tensor("cross_entropy_loss_output_0")
            while loss.steps(show_incomplete_steps=True) != list(range(30)):
                time.sleep(0.05)
        """
        assert run_python(code, timeout=60).returncode == 0


def test_rows_keep_the_times_of_their_steps(out_dir):
    model, spans = Net(), []
    with tevent.watch(model, optimizer := sgd(model), out_dir=out_dir, budget=SPARSE):
        for _ in range(30):
            began = time.time()
            F.cross_entropy(model(batch()[0]), batch()[1]).backward()
            optimizer.step()
            spans.append((began - 1e-4, time.time() + 1e-4))
    for row in tevent.create_trial(out_dir).events(regex="loss|learning_rate").to_pylist():
        began, ended = spans[row["step"]]
        assert began <= row["time"].timestamp() <= ended


def test_a_model_can_be_compiled_and_exported_in_the_midst_of_a_routine(out_dir):
    model = Net()
    with tevent.watch(model, optimizer := sgd(model), out_dir=out_dir, budget=SPARSE) as hook:

        def train(called):
            for _ in range(15):
                F.cross_entropy(called(batch()[0]), batch()[1]).backward()
                optimizer.step()

        train(model)
        torch.export.export(model, batch()[:1])
        train(model)
        train(torch.compile(model, backend="eager", fullgraph=True))
        assert hook.step == 44
    assert [row[0] for row in rows(out_dir) if row[5] == "loss"] == list(range(45))
