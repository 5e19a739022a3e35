"""The callback under the real Trainer: on DistilGPT2, and on a tiny model of its kind."""

import copy
import gc
import pickle
import runpy
import signal
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tevent
import tevent.pytorch
from tests.conftest import ROOT
from tests.in_process import run_page
from tests.pytorch.models import same
from tests.rules.verdicts import firings
from tests.runs import eventually, every_step
from tevent import modes
from tevent.exceptions import SMDebugTypeError, TeventWarning
from tevent.rules import ExplodingTensor

pytestmark = pytest.mark.slow

WEIGHT = "GPT2LMHeadModel_transformer.h.0.mlp.c_fc.weight"


def test_distilgpt2_is_recorded_truly_and_its_frozen_weights_once(out_dir, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", str(out_dir)])
    model = runpy.run_path(str(ROOT / "examples/huggingface_distilgpt2.py"))["model"]
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps(modes.TRAIN)) == ("finished", [0, 1, 2, 3])

    parameters = {f"GPT2LMHeadModel_{name}": p for name, p in model.named_parameters()}
    trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
    assert trial.tensor_names(collection="gradients") == sorted(f"gradient/{n}" for n in trained)
    assert trial.tensor_names(regex="^GPT2") == sorted(parameters)
    assert same(trial.tensor(WEIGHT).value(3), parameters[WEIGHT])
    stored = sum(file.stat().st_size for file in (out_dir / "tensors").iterdir())
    needed = sum(p.nbytes * (4 if name in trained else 1) for name, p in parameters.items())
    assert stored == pytest.approx(needed, rel=0.01)

    # The Trainer logs the norm before clipping, and the mean of its micro-batches' losses.
    norms = [trial.tensor(f"gradient/{name}").series("l2")[1] for name in trained]
    logged = trial.tensor("scalar/grad_norm").series()[1]
    assert np.linalg.norm(norms, axis=0) == pytest.approx(logged, rel=1e-3) and logged.min() > 1
    losses = trial.tensor("scalar/loss").series()[1]
    parts = trial.events(collection="losses")["mean"].to_numpy().reshape(4, 2)
    assert parts.mean(axis=1) == pytest.approx(losses, rel=1e-4) and losses[-1] < losses[0]
    assert trial.events(regex="^gradient").num_rows == 4 * len(trained)


def trainer_of(hook, folder, kind=None, parts=None, **arguments):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from tevent.huggingface import TeventCallback

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (10, 8))]
    defaults = {
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return (kind or Trainer)(
        args=TrainingArguments(folder, **defaults | arguments),
        callbacks=[TeventCallback(hook)] if hook else [],
        **{"model": model, "train_dataset": data, "eval_dataset": data[:9]} | (parts or {}),
    )


def train_steps(trial, mode):
    """The `train_step` of each step of a mode."""
    rows = trial.events(columns=["step", "mode", "train_step"]).to_pylist()
    pairs = {(row["step"], row["train_step"]) for row in rows if row["mode"] == mode}
    return [count for _, count in sorted(pairs)]


def state_hook(out_dir, **arguments):
    included = ["weights", "gradients"]
    return every_step(out_dir, tevent.pytorch.Hook, include_collections=included, **arguments)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")
def test_training_is_unchanged_and_evaluation_has_its_own_steps(tmp_path, out_dir):
    options = {"eval_strategy": "steps", "eval_steps": 3, "gradient_checkpointing": True}
    with every_step(out_dir, tevent.pytorch.Hook, save_all=True) as hook:
        trainers = []
        for each in (hook, None):
            trainers.append(trainer_of(each, tmp_path, **options))  # which seeds the dropout
            trainers[-1].train()
        loss = trainers[0].evaluate()["eval_loss"]
    hooked, plain = (trainer.model.state_dict() for trainer in trainers)
    assert all(torch.equal(hooked[name], plain[name]) for name in plain)
    for ours, theirs in zip(*(trainer.model.modules() for trainer in trainers), strict=True):
        assert len(ours._forward_hooks) == len(theirs._forward_hooks)
        assert not ours._forward_pre_hooks

    trial = tevent.create_trial(out_dir)
    assert "".join(trial.mode(step).name[0] for step in trial.steps()) == "TTTEETTTEEEE"
    assert trial.tensor(f"gradient/{WEIGHT}").steps(modes.TRAIN) == list(range(6))
    steps, losses = trial.tensor("scalar/eval_loss").series(mode=modes.EVAL)
    assert (steps.tolist(), losses[-1]) == ([1, 3, 5], loss)
    rates = trial.tensor("scalar/learning_rate").series()[1]
    assert rates == pytest.approx(0.01 * (1 - np.arange(6) / 6))


def test_a_layer_that_the_last_micro_batch_passes_by_has_its_gradient(tmp_path, out_dir):
    with state_hook(out_dir) as hook:
        trainer = trainer_of(hook, tmp_path, max_steps=1)
        block, used = trainer.model.transformer.h[0].mlp, iter([True, False])
        block.register_forward_hook(lambda _, __, output: output if next(used) else output.detach())
        trainer.train()
    assert tevent.create_trial(out_dir).tensor(f"gradient/{WEIGHT}").value(0).any()


def test_an_earlier_callbacks_samples_are_no_training_steps(tmp_path, out_dir):
    from transformers import TrainerCallback

    class Sampler(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model(torch.ones(1, 2, dtype=torch.long))

    with state_hook(out_dir) as hook:
        trainer = trainer_of(hook, tmp_path, max_steps=2)
        trainer.callback_handler.callbacks.insert(0, Sampler())
        trainer.train()
    trial = tevent.create_trial(out_dir)
    assert "".join(trial.mode(step).name[0] for step in trial.steps()) == "TETE"


def test_samples_do_not_take_a_log_from_its_training_step(tmp_path, out_dir):
    from transformers import TrainerCallback

    class Sampler(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model(torch.ones(1, 2, dtype=torch.long))

    with every_step(out_dir, tevent.pytorch.Hook, save_all=True) as hook:
        trainer = trainer_of(hook, tmp_path, max_steps=2, logging_steps=2)
        trainer.add_callback(Sampler)
        with pytest.warns(TeventWarning, match="a callback's call of the model after step 2"):
            trainer.train()
    trial = tevent.create_trial(out_dir)
    assert "".join(trial.mode(step).name[0] for step in trial.steps()) == "TET"
    assert trial.tensor("scalar/loss").steps(modes.TRAIN) == [1]
    assert trial.events(regex="^lm_head_output")["step"].to_pylist() == [0, 0, 1, 2, 2]


@pytest.mark.parametrize("event", ["on_epoch_end", "on_step_end", "none"])
@pytest.mark.parametrize("keeps_control", [True, False])
def test_an_evaluation_does_not_take_a_log_from_its_training_step(
    tmp_path, out_dir, event, keeps_control
):
    from transformers import TrainerCallback

    def evaluate(self, args, state, control, **objects):
        kept = copy.deepcopy(control)
        for prefix in "first", "second":
            trainer.evaluate(metric_key_prefix=prefix)
        return kept if keeps_control else None

    options = {"logging_strategy": "epoch", "eval_strategy": "steps", "eval_steps": 3}
    with state_hook(out_dir) as hook:
        trainer = trainer_of(hook, tmp_path, per_device_eval_batch_size=3, **options)
        trainer.add_callback(type("Evaluate", (TrainerCallback,), {event: evaluate}))
        trainer.train()
    trial, history = tevent.create_trial(out_dir), trainer.state.log_history
    rows = trial.events(regex="^scalar/((first_|second_|eval_)?loss|grad_norm)$").to_pylist()
    for name in "loss", "grad_norm", "first_loss", "second_loss", "eval_loss":
        trains = name in ("loss", "grad_norm")
        assert [
            (row["mode"], row["train_step"] + trains, row["mean"])
            for row in rows
            if row["name"] == f"scalar/{name}"
        ] == [("TRAIN" if trains else "EVAL", e["step"], e[name]) for e in history if name in e]
    batches = trial.tensor("loss_output_0").series(mode=modes.EVAL)[1].reshape(-1, 3)
    assert batches.mean(axis=1) == pytest.approx([r["mean"] for r in rows if r["mode"] == "EVAL"])


def test_a_postponed_evaluation_has_no_layers_and_says_so(tmp_path, out_dir):
    options = {"logging_strategy": "epoch", "eval_strategy": "steps", "eval_steps": 3}
    warns = pytest.warns(TeventWarning, match="outputs are not recorded at step 3")
    with every_step(out_dir, tevent.pytorch.Hook, save_all=True) as hook, warns:
        trainer_of(hook, tmp_path, max_steps=3, **options).train()
    steps = tevent.create_trial(out_dir).events(regex="^lm_head_output")["step"].to_pylist()
    assert steps == [0, 0, 1, 1, 2]


def test_the_results_of_predict_are_stored_at_its_end(tmp_path, out_dir):
    with every_step(out_dir, tevent.pytorch.Hook) as hook:
        trainer = trainer_of(hook, tmp_path)
        loss = trainer.predict(trainer.eval_dataset).metrics["test_loss"]
        trainer.evaluate()
    steps, losses = tevent.create_trial(out_dir).tensor("scalar/test_loss").series()
    assert (steps.tolist(), losses.tolist()) == ([1], [loss])


def test_a_resumed_job_goes_on_from_its_checkpoints_step(tmp_path, out_dir):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    with state_hook(out_dir) as hook:
        trainer_of(hook, tmp_path, **options).train()
    columns = ["step", "mode", "mode_step", "train_step", "name", "digest"]
    first = tevent.create_trial(out_dir).events(regex="weight", columns=columns)

    with state_hook(out_dir, resume=True) as hook:
        trainer_of(hook, tmp_path, **options).train(str(tmp_path / "checkpoint-2"))
    trial = tevent.create_trial(out_dir)
    assert trial.events(regex="weight", columns=columns) == first
    attempts = trial.events(regex=f"^{WEIGHT}")["attempt"].to_pylist()
    assert attempts == [0] * 4 + [1] * 8


@pytest.mark.parametrize("event", ["on_step_begin", "on_optimizer_step", "on_step_end"])
@pytest.mark.parametrize("evaluation", ["no", "epoch"])
def test_a_job_that_saved_itself_after_sigterm_goes_on(
    tmp_path, out_dir, handle, event, evaluation
):
    from transformers import TrainerCallback

    def preempt(self, args, state, control, **objects):
        if state.global_step == 2:
            signal.raise_signal(signal.SIGTERM)
            eventually(lambda: manager.is_checkpoint_requested)

    options = {"eval_strategy": evaluation, "save_strategy": evaluation}
    handle(signal.SIGTERM)  # only to put back what the Trainer replaces
    with state_hook(out_dir) as hook:
        trainer = trainer_of(hook, tmp_path, enable_jit_checkpoint=True, **options)
        callbacks = trainer.callback_handler.callbacks
        (manager,) = (each.jit_manager for each in callbacks if hasattr(each, "jit_manager"))
        manager.kill_wait = 0
        trainer.add_callback(type("Preempt", (TrainerCallback,), {event: preempt}))
        trainer.train()
    assert tevent.create_trial(out_dir).status == "failed"

    with state_hook(out_dir) as hook:
        trainer_of(hook, tmp_path).train(resume_from_checkpoint=True)
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.seams()) == ("finished", [])
    assert trial.steps(modes.TRAIN) == train_steps(trial, "TRAIN") == list(range(6))


def test_a_trainer_that_stops_early_by_itself_has_finished(tmp_path, out_dir):
    from transformers import TrainerCallback

    class Enough(TrainerCallback):
        def on_step_end(self, args, state, control, **objects):
            control.should_training_stop = True

    with state_hook(out_dir) as hook:
        trainer = trainer_of(hook, tmp_path)
        trainer.add_callback(Enough)
        trainer.train()
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("finished", [0])


def test_a_checkpoint_made_without_the_callback_sets_the_step_too(tmp_path, out_dir):
    trainer_of(None, tmp_path, save_strategy="steps", save_steps=4).train()
    with state_hook(out_dir) as hook:
        trainer_of(hook, tmp_path).train(str(tmp_path / "checkpoint-4"))
    trial = tevent.create_trial(out_dir)
    assert trial.steps(modes.TRAIN) == train_steps(trial, "TRAIN") == [4, 5]


def test_a_rule_ends_the_loop_in_the_trainers_own_way(tmp_path, out_dir):
    with state_hook(out_dir, rules=[ExplodingTensor(action_str="stoptraining")]) as hook:
        trainer = trainer_of(hook, tmp_path, max_steps=200, learning_rate=1e30)
        trainer.train()
    trial = tevent.create_trial(out_dir)
    assert trial.firings()[0].step == 1
    assert trial.steps() == list(range(trainer.state.global_step)) and len(trial.steps()) < 200


@pytest.mark.parametrize("save_interval", [1, 500])
def test_rules_tell_a_dict_of_data_sets_apart(tmp_path, out_dir, save_interval):
    def rows_of(token, count):
        return [dict.fromkeys(("input_ids", "labels"), torch.full([8], token))] * count

    with tevent.pytorch.Hook(
        out_dir, save_config=tevent.SaveConfig(save_interval=save_interval)
    ) as hook:
        options = {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 2}
        trainer = trainer_of(hook, tmp_path, gradient_accumulation_steps=1, **options)
        trainer.train_dataset = rows_of(1, 4)
        trainer.eval_dataset = {"seen": rows_of(1, 80), "unseen": rows_of(2, 16)}
        trainer.train()
    trial = tevent.create_trial(out_dir)
    found = firings("Overfit", trial)
    assert "scalar/eval_unseen_loss" in {firing.tensor for firing in found}
    assert {firing.step for firing in found} <= set(trial.tensor("scalar/eval_unseen_loss").steps())


def test_the_callback_needs_a_pytorch_hook(out_dir):
    from tevent.huggingface import TeventCallback

    with pytest.raises(SMDebugTypeError, match="expected a tevent.pytorch.Hook"):
        TeventCallback(str(out_dir))


def test_accelerates_wrapper_of_an_optimizer_and_its_scaler(out_dir):
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    Accelerator(cpu=True)  # which would make no scaler of its own without a GPU
    net, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    optimizer = AcceleratedOptimizer(torch.optim.SGD(net.parameters()), scaler=scaler)
    with state_hook(out_dir) as hook:
        hook.register_module(net)
        hook.register_optimizer(optimizer, optimizer.scaler)
        for value in (2.0, torch.inf, 3.0):
            scaler.scale(net(torch.tensor([value]))).backward()
            optimizer.step()
            optimizer.zero_grad()
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("gradient/Linear_weight").series()[1].tolist() == [2, np.inf, 3]
    assert trial.tensor("scalar/step_skipped").series()[1].tolist() == [0, 1, 0]


def test_the_models_first_nonfinite_loss_is_stored_unasked(tmp_path, out_dir):
    """The Trainer's own logs put an average in its place."""
    with tevent.pytorch.Hook(out_dir) as hook:
        trainer = trainer_of(hook, tmp_path)

        def spoil(layer, args, output):
            return output * torch.nan if trainer.state.global_step >= 3 else output

        trainer.model.lm_head.register_forward_hook(spoil)
        trainer.train()
    steps, losses = tevent.create_trial(out_dir).tensor("loss_output_0").series()
    assert (steps.tolist(), np.isnan(losses).tolist()) == ([0, 3], [False, True])


def test_the_callback_can_be_pickled(out_dir):
    from tevent.huggingface import TeventCallback

    with tevent.pytorch.Hook(out_dir) as hook:
        copied = pickle.loads(pickle.dumps(TeventCallback(hook)))
    assert copied.hook is not hook and copied.hook.out_dir == hook.out_dir


class Regression(torch.nn.Linear):
    """It takes no `num_items_in_batch`."""

    def __init__(self, pack):
        super().__init__(8, 8)
        self.pack = pack

    def forward(self, input_ids, labels):
        prediction = super().forward(input_ids.float())
        return self.pack((prediction - labels).square().mean(), prediction)


def ways_to_a_loss():
    from transformers import Trainer

    class Penalised(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            model(**inputs)
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return (loss + 1, outputs) if return_outputs else loss + 1

    class Stepped(Trainer):
        def training_step(self, *args, **kwargs):
            return 3 * super().training_step(*args, **kwargs)

    def squares(outputs, labels, num_items_in_batch):
        return outputs.logits.square().sum() / num_items_in_batch

    rows = torch.arange(80).reshape(10, 8) % 13
    masked = [torch.where(torch.arange(8) < 2 + n % 7, row, -100) for n, row in enumerate(rows)]
    unequal = [{"input_ids": x, "labels": y} for x, y in zip(rows, masked, strict=True)]
    return {
        "tokens": {"parts": {"train_dataset": unequal}},
        "smoothing": {"label_smoothing_factor": 0.5},
        "function": {"parts": {"compute_loss_func": squares}},
        "compute_loss": {"kind": Penalised},
        "training_step": {"kind": Stepped},
        "tuple": {"parts": {"model": Regression(lambda loss, y: (loss, y))}},
        "dict": {"parts": {"model": Regression(lambda loss, y: {"y": y, "loss": loss})}},
    }


@pytest.mark.parametrize(
    "way", ["tokens", "smoothing", "function", "compute_loss", "training_step", "tuple", "dict"]
)
def test_the_stored_loss_is_the_logged_one(tmp_path, out_dir, way):
    """An epoch's five batches make steps of three micro-batches and of two."""
    options = {"max_steps": 4, "gradient_accumulation_steps": 3, "logging_steps": 1}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 3}
    with every_step(out_dir, tevent.pytorch.Hook) as hook:
        trainer = trainer_of(hook, tmp_path, **options, **ways_to_a_loss()[way])
        trainer.train()
    trial, history = tevent.create_trial(out_dir), trainer.state.log_history
    assert trial.tensor_names(collection="losses") == ["loss_output_0"]
    losses = trial.events(collection="losses")["mean"].to_numpy()
    means = [part.mean() for part in np.split(losses, [3, 5, 8, 11, 13])]
    logged = [entry.get("loss", entry.get("eval_loss")) for entry in history[:-1]]
    assert means == pytest.approx(logged, rel=1e-5)
    assert train_steps(trial, "TRAIN") == [0, 1, 2, 3]
    assert train_steps(trial, "EVAL") == [2, 2, 2, 4, 4, 4]


@pytest.mark.parametrize("way", ["smoothing", "training_step"])
def test_a_nan_in_the_loss_precedes_those_that_it_causes(tmp_path, out_dir, way):
    with state_hook(out_dir) as hook:
        options = {"max_steps": 1, "gradient_accumulation_steps": 1}
        trainer = trainer_of(hook, tmp_path, **options, **ways_to_a_loss()[way])
        trainer.model.lm_head.register_forward_hook(lambda _, __, output: output * torch.nan)
        trainer.train()
    rows = tevent.create_trial(out_dir).events().sort_by("seq").to_pylist()
    assert next(row["name"] for row in rows if row["nan_count"]) == "loss_output_0"


@pytest.mark.parametrize("trains", [False, True])
def test_an_evaluation_before_training_is_recorded(tmp_path, out_dir, trains):
    with every_step(out_dir, tevent.pytorch.Hook, include_collections=["weights"]) as hook:
        trainer = trainer_of(hook, tmp_path, max_steps=2)
        loss = trainer.evaluate()["eval_loss"]
        if trains:
            trainer.train()
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("scalar/eval_loss").series(mode=modes.EVAL)[1].tolist() == [loss]
    assert trial.tensor("loss_output_0").steps(modes.EVAL) == [0, 1]
    assert trial.tensor(WEIGHT).steps() == list(range(4 if trains else 2))
    assert train_steps(trial, "EVAL") + train_steps(trial, "TRAIN") == [0, 0] + [0, 1] * trains


@pytest.mark.parametrize("is_kept", [False, True])
def test_the_models_of_model_init_share_their_names(tmp_path, out_dir, is_kept):
    build = lambda: trainer_of(None, tmp_path).model  # noqa: E731
    with every_step(out_dir, tevent.pytorch.Hook, save_all=True) as hook:
        parts = {"model": None, "model_init": build}
        trainer = trainer_of(hook, tmp_path, parts=parts, max_steps=2)
        trainer.evaluate()
        kept = trainer.model if is_kept else None
        for _ in range(2):
            trainer.train()
        if kept:
            kept(torch.ones(1, 2, dtype=torch.long))
    trial = tevent.create_trial(out_dir)
    assert not trial.tensor_names(regex="GPT2LMHeadModel[23]")
    assert trial.events(regex=f"^{WEIGHT}")["step"].to_pylist() == list(range(6))
    assert trial.tensor(f"gradient/{WEIGHT}").steps() == [2, 3, 4, 5]
    assert trial.events(regex="^lm_head_output")["step"].to_pylist() == sorted(
        [0, 1] + [2, 3, 4, 5] * 2
    )


def test_an_evaluation_before_resuming_is_kept_or_reported(tmp_path, out_dir):
    def resume(hook):
        trainer = trainer_of(hook, tmp_path, max_steps=3)
        trainer.evaluate()
        trainer.train(str(tmp_path / "checkpoint-1"))

    with state_hook(out_dir) as hook:
        trainer_of(hook, tmp_path, max_steps=2, save_strategy="steps", save_steps=1).train()
    with state_hook(out_dir, resume=True) as hook, pytest.warns(TeventWarning, match="is hidden"):
        resume(hook)
    with state_hook(tmp_path / "new") as hook:
        resume(hook)
    trial = tevent.create_trial(tmp_path / "new")
    assert (trial.steps(modes.EVAL), trial.steps(modes.TRAIN)) == ([0, 1], [1, 2])
    assert train_steps(trial, "TRAIN") == [1, 2]


def test_a_callback_that_was_added_late_says_what_it_missed(tmp_path, out_dir):
    from tevent.huggingface import TeventCallback

    with every_step(out_dir, tevent.pytorch.Hook) as hook:
        trainer = trainer_of(None, tmp_path)
        trainer.add_callback(TeventCallback(hook))
        with pytest.warns(TeventWarning, match="first batch of this evaluation is not recorded"):
            trainer.evaluate()
        trainer.remove_callback(TeventCallback)
        assert hook.step == 0
    assert tevent.create_trial(out_dir).tensor("scalar/eval_loss").steps(modes.EVAL) == [0]


@pytest.mark.parametrize("steps", [1, 3])
def test_steps_are_counted_where_the_optimizer_is_never_seen_to_update(tmp_path, out_dir, steps):
    """As with LOMO, which updates during the backward pass."""
    from transformers import TrainerCallback

    class Silence(TrainerCallback):
        def on_train_begin(self, *_, optimizer, lr_scheduler, **__):
            optimizer.step = lr_scheduler.step = lambda: None

    with every_step(out_dir, tevent.pytorch.Hook) as hook:
        trainer = trainer_of(hook, tmp_path, max_steps=steps, gradient_accumulation_steps=5)
        trainer.add_callback(Silence)
        trainer.train()
    trial = tevent.create_trial(out_dir)
    assert trial.steps(modes.TRAIN) == train_steps(trial, "TRAIN") == list(range(steps))


def test_under_deepspeed_the_steps_and_losses_are_right_and_gradients_a_gap(tmp_path, out_dir):
    """Its wrapper's `step` does nothing, and the optimizer within is none of PyTorch's."""
    from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper
    from transformers import TrainerCallback

    class Wrap(TrainerCallback):
        def on_train_begin(self, *_, optimizer, lr_scheduler, **__):
            zero = SimpleNamespace(param_groups=optimizer.param_groups)
            trainer.optimizer = DeepSpeedOptimizerWrapper(zero)
            trainer.callback_handler.optimizer, lr_scheduler.step = trainer.optimizer, lambda: None

    with state_hook(out_dir) as hook:
        trainer = trainer_of(hook, tmp_path, max_steps=3, logging_steps=1)
        trainer.callback_handler.callbacks.insert(0, Wrap())
        with pytest.warns(TeventWarning, match="no gradients are recorded, since DeepSpeed"):
            trainer.train()
    trial = tevent.create_trial(out_dir)
    assert trial.steps(modes.TRAIN) == train_steps(trial, "TRAIN") == [0, 1, 2]
    stored, logged = (trial.tensor(name).series()[1] for name in ("loss_output_0", "scalar/loss"))
    assert stored == pytest.approx(logged) and not trial.tensor_names(collection="gradients")


def test_the_config_gains_no_text_and_keeps_the_scripts_keys(tmp_path, out_dir):
    with tevent.pytorch.Hook(out_dir, config={"max_steps": "few"}) as hook:
        trainer = trainer_of(hook, tmp_path, max_steps=1, hub_token="secret", run_name="secret")
        trainer.args.learning_rate = 0.25
        trainer.train()
    config = tevent.create_trial(out_dir).config
    assert (config["max_steps"], config["learning_rate"], config["use_cpu"]) == ("few", 0.25, True)
    assert config["lr_scheduler_type"] == "linear" and type(config["lr_scheduler_type"]) is str
    assert "secret" not in repr(config) and "output_dir" not in config


def test_a_fault_of_the_callback_stays_out_of_training(tmp_path, out_dir, monkeypatch):
    with every_step(out_dir, tevent.pytorch.Hook) as hook:
        trainer = trainer_of(hook, tmp_path, max_steps=2, logging_steps=1)
        monkeypatch.setattr(hook, "save_scalar", lambda *_: 1 / 0)
        monkeypatch.setattr(hook.session, "record_result", lambda *_: 1 / 0)
        with pytest.warns(TeventWarning, match="ZeroDivisionError"):
            assert trainer.train().global_step == 2


def test_an_open_hook_keeps_no_trainer_alive(tmp_path, out_dir):
    with state_hook(out_dir) as hook:
        trainer = trainer_of(hook, tmp_path, max_steps=1)
        trainer.train()
        held = [weakref.ref(each) for each in (trainer, trainer.model.lm_head.weight)]
        del trainer
        gc.collect()
        assert [each() for each in held] == [None] * len(held)


def test_closing_leaves_the_trainer_as_it_was(tmp_path, out_dir):
    with state_hook(out_dir) as hook:
        trainer = trainer_of(hook, tmp_path, max_steps=1)
        trainer.train()
    assert not {"training_step", "prediction_step"} & vars(trainer).keys()
    assert "backward" not in vars(trainer.accelerator)
    trainer.evaluate()


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("huggingface.md")
