"""`watch`, and the callback without a hook, under the real Trainer and with PEFT."""

import pickle

import numpy as np
import pytest
import torch

import tevent
from tests.trainers.scripts import gpt2, hugging_face, tokens
from tests.trainers.ways import (
    WAYS,
    Way,
    gradient_norms,
    loss_names,
    norm_of_gradients,
    record,
    steps,
    values,
)
from tests.watch.loops import SPARSE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]


def check(run, logged):
    """The Trainer's own logs are the measure."""
    assert loss_names(run) == {"loss_output_0"}
    for mode, expected in ("TRAIN", logged.loss), ("EVAL", logged.eval_loss):
        pairs = np.reshape(values(run, "loss_output_0", mode), (-1, 2))
        assert pairs.mean(axis=1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("evaluates", [False, True])
def test_every_way_gives_the_true_record_and_leaves_training_alone(tmp_path, evaluates):
    options = {"evaluates": evaluates, "label_smoothing_factor": 0.3}
    logged, state = hugging_face(None, tmp_path, **options)
    for name in WAYS:
        assert hugging_face(Way(name, tmp_path / name), tmp_path, **options)[1] == state
        assert record(tmp_path / name) == record(tmp_path / WAYS[0]), name
    check(run := tmp_path / WAYS[0], logged)
    assert steps(run) == "E0 E0 " * evaluates + "T0 T1 E2 E2 T2 T3 E4 E4"
    assert gradient_norms(run) == pytest.approx(logged.grad_norm, rel=1e-5)
    assert min(logged.grad_norm) > 0.01


def test_a_first_call_within_a_subclasss_training_step(tmp_path, out_dir):
    from transformers import Trainer

    class Stepped(Trainer):
        def training_step(self, *args, **kwargs):
            return 3 * super().training_step(*args, **kwargs)

    check(out_dir, hugging_face(Way("first call", out_dir), tmp_path, kind=Stepped)[0])


@pytest.mark.parametrize("name", ["before", "first call"])
def test_resuming_continues_the_run(tmp_path, out_dir, name):
    options = {"save_strategy": "steps", "save_steps": 2}
    hugging_face(Way(name, out_dir), tmp_path, **options)
    whole = [row for row in record(out_dir) if not row[4].startswith("scalar/")]
    way = Way(name, out_dir, resume=True)
    hugging_face(way, tmp_path, str(tmp_path / "checkpoint-2"), **options)
    assert [row for row in record(out_dir) if not row[4].startswith("scalar/")] == whole
    found = tevent.create_trial(out_dir).events(regex="^scalar/learning_rate$")
    assert found["attempt"].to_pylist() == [0, 0, 1, 1]


def test_a_rule_stops_it_and_nothing_is_saved_or_left(tmp_path, out_dir):
    from transformers import Trainer

    class Saving(Trainer):
        def train(self, *args):
            super().train(*args)
            assert len(self.callback_handler.callbacks) == 3
            assert b"tevent" not in pickle.dumps(self.callback_handler.callbacks)

    before = dict(vars(Trainer))
    way = Way("before", out_dir, rules=["ExplodingTensor:action_str=stoptraining"])
    trainer = hugging_face(way, tmp_path, kind=Saving, max_steps=99, learning_rate=1e30)[0].trainer
    assert trainer.state.global_step < 5 and tevent.create_trial(out_dir).status == "finished"
    assert dict(vars(Trainer)) == before and len(trainer.callback_handler.callbacks) == 2
    assert "training_step" not in vars(trainer)


def lora(model):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"])
    return peft.get_peft_model(model, config)


def prompt(model):
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("name", ["before", "after"])
@pytest.mark.parametrize("kind", ["lora", "older lora", "prompt"])
def test_peft(tmp_path, out_dir, monkeypatch, kind, name):
    from peft.tuners.tuners_utils import BaseTuner

    if kind == "older lora":
        monkeypatch.setattr(BaseTuner, "forward", lambda self, **given: self.model.forward(**given))
    options = {"wrap": prompt if kind == "prompt" else lora, "max_steps": 12, "eval_steps": 12}
    logged, state = hugging_face(Way(name, out_dir, budget=SPARSE), tmp_path, **options)
    assert state == hugging_face(None, tmp_path, **options)[1]
    check(out_dir, logged)
    assert gradient_norms(out_dir)[:8] == pytest.approx(logged.grad_norm[:8], rel=1e-5)
    trial = tevent.create_trial(out_dir)
    gradients = trial.tensor_names(collection="gradients")
    assert len(gradients) == (1 if kind == "prompt" else 2)
    trained = gradients[0].removeprefix("gradient/")
    (frozen,) = trial.tensor_names(regex=r"^(GPT2|Peft).*ln_f.weight$")
    assert values(out_dir, trained, column=3)[:8] == list(range(8))
    assert values(out_dir, frozen, column=3) == [0]


@pytest.mark.parametrize("name", ["before", "after"])
@pytest.mark.parametrize("wrap", [lora, prompt])
def test_peft_in_a_plain_loop(out_dir, wrap, name):
    losses, norms = [], []
    with Way(name, out_dir) as way:
        way.before(model := gpt2())
        way.after(model := wrap(model))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for row in tokens()[:3]:
            optimizer.zero_grad()
            (loss := model(**{key: value[None] for key, value in row.items()}).loss).backward()
            losses.append(loss.item()), norms.append(norm_of_gradients(model))
            optimizer.step()
    assert (steps(out_dir), loss_names(out_dir)) == ("T0 T1 T2", {"loss_output_0"})
    assert values(out_dir, "loss_output_0") == losses
    assert gradient_norms(out_dir) == pytest.approx(norms, rel=1e-5)


@pytest.mark.parametrize("event", ["on_substep_end", "on_step_end"])
def test_what_follows_an_interrupted_training_is_recorded(tmp_path, out_dir, event):
    from transformers import Trainer, TrainerCallback

    def interrupt(self, args, state, *_, **__):
        if state.global_step == 1:
            raise KeyboardInterrupt

    class Interrupted(Trainer):
        def train(self, resume):
            self.add_callback(type("Interrupting", (TrainerCallback,), {event: interrupt}))
            with pytest.raises(KeyboardInterrupt):
                super().train()
            self.evaluate()
            for row in tokens()[:2]:
                self.model.train()(row["labels"][None], labels=row["labels"][None]).loss.backward()
                self.optimizer.optimizer.step()

    logged = hugging_face(Way("before", out_dir), tmp_path, kind=Interrupted)[0]
    assert steps(out_dir) == "T0 " + "T1 " * (event == "on_substep_end") + "E1 E1 T1 T2"
    assert [np.mean(values(out_dir, "loss_output_0", "EVAL"))] == pytest.approx(logged.eval_loss)
    assert len(values(out_dir, "loss_output_0")) == 4 + (event == "on_substep_end")
