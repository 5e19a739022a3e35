"""A small script for each trainer. Each returns what it saw, and the model's final state."""

import types

import torch
from torch import nn
from torch.nn import functional as F

from tests.trainers.ways import Way, norm_of_gradients, state_of


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def tokens():
    found = torch.randint(16, (16, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in found]


def hugging_face(way, folder, resume=None, wrap=None, kind=None, evaluates=False, **options):
    from transformers import Trainer, TrainingArguments

    from tevent.huggingface import TeventCallback

    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "max_grad_norm": 0.01,
        "logging_steps": 1,
        "use_cpu": True,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "per_device_eval_batch_size": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    with way or Way() as way:
        way.before(model := gpt2())
        model = wrap(model) if wrap else model
        trainer = (kind or Trainer)(
            model,
            TrainingArguments(folder, **defaults | options),
            train_dataset=tokens(),
            eval_dataset=tokens()[:4],
            callbacks=way.callbacks(TeventCallback),
        )
        way.after(model)
        first = [trainer.evaluate()] if evaluates else []
        trainer.train(resume)
    history = [*first, *trainer.state.log_history]
    logged = {
        key: [e[key] for e in history if key in e] for key in ("loss", "eval_loss", "grad_norm")
    }
    return types.SimpleNamespace(trainer=trainer, **logged), state_of(model)


def small_net():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.1), nn.Tanh(), nn.Linear(6, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def examples(count):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return torch.utils.data.DataLoader(list(zip(x, x.sum(1, keepdim=True), strict=True)), 2)


def by_hand(prediction, y):
    return (prediction.float() - y).square().mean()


def accelerate(way, loss_of=F.mse_loss, folder=None, resume=None, scaler=None, size=10, **options):
    """An epoch's five batches make updates of two, two and one."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    from tevent.accelerate import TeventTracker

    seen = types.SimpleNamespace(losses=[], norms=[])
    AcceleratorState._reset_state()
    with way or Way() as way:
        model, optimizer = small_net()
        way.before(model)
        trackers = way.callbacks(TeventTracker)
        accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=2, log_with=trackers, **options
        )
        accelerator.scaler = scaler  # it makes none without a GPU
        if way.name == "both":
            way.after(model)
        model, optimizer, loader = accelerator.prepare(model, optimizer, examples(size))
        if way.name != "both":
            way.after(model)
        accelerator.init_trackers("project", {"width": 6})
        if resume:
            accelerator.load_state(resume)
        for epoch in range(bool(resume), 2):
            for x, y in loader:
                with accelerator.accumulate(model.train()):
                    accelerator.backward(loss := loss_of(model(x), y))
                    seen.losses.append(loss.item())
                    if accelerator.sync_gradients:
                        seen.norms.append(
                            accelerator.clip_grad_norm_(model.parameters(), 0.1).item()
                        )
                    optimizer.step()
                    optimizer.zero_grad()
            with torch.no_grad():
                for x, y in examples(4) if loss_of is F.mse_loss else ():
                    loss_of(model.eval()(x), y)
            accelerator.log({"epoch": epoch, "note": "text", "glue": {"f1": torch.ones(1)}})
            if folder:
                accelerator.save_state(folder / str(epoch))
        if folder:
            accelerator.load_state(folder / "0")  # the best
            with torch.no_grad():
                loss_of(model.eval()(x), y)
    AcceleratorState._reset_state()
    return seen, state_of(model)


def ignite(way, is_stock=True, resume=None, epochs=2, wrap=None):
    """An epoch's six batches make three updates."""
    from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.metrics import Loss

    from tevent.ignite import TeventHandler

    seen = types.SimpleNamespace(losses=[], norms=[], checkpoints=[])

    def train(engine, batch):
        (loss := criterion(model.train()(batch[0]), batch[1])).div(2).backward()
        if engine.state.iteration % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    with way or Way() as way:
        (model, optimizer), criterion = small_net(), nn.MSELoss()
        way.before(model)
        model = wrap(model) if wrap else model
        optimizer.register_step_pre_hook(lambda *_: seen.norms.append(norm_of_gradients(model)))
        stock = create_supervised_trainer(
            model, optimizer, criterion, gradient_accumulation_steps=2
        )
        seen.trainer = trainer = stock if is_stock else Engine(train)
        evaluator = create_supervised_evaluator(model, {"loss": Loss(criterion)})
        trainer.on(Events.ITERATION_COMPLETED)(lambda: seen.losses.append(trainer.state.output))
        trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run(examples(4)))
        trainer.on(Events.EPOCH_COMPLETED)(lambda: seen.checkpoints.append(trainer.state_dict()))
        way.after(model)
        for handler in way.callbacks(TeventHandler, model):
            handler.attach(trainer)
        Engine(lambda engine, batch: 1.0).run([0] * 3, max_epochs=2)  # it does not run the model
        if resume:
            trainer.load_state_dict(resume)
        trainer.run(examples(12), max_epochs=epochs)
    return seen, state_of(model)
