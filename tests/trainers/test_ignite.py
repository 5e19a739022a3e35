"""`watch` and the handler under Ignite's engines."""

import pytest
import torch

import tevent
from tests.trainers.scripts import examples, ignite, small_net
from tests.trainers.ways import WAYS, Way, gradient_norms, loss_names, record, steps, values

pytestmark = pytest.mark.slow
WHOLE = "T0 T1 T2 E3 E3 T3 T4 T5 E6 E6"


@pytest.mark.parametrize("is_stock", [True, False])
def test_every_way_gives_the_true_record_and_leaves_training_alone(tmp_path, is_stock):
    from ignite.engine import Engine

    def handlers(seen):
        return sum(map(len, seen.trainer._event_handlers.values())), Engine.run

    seen, state = ignite(None, is_stock)
    bare = handlers(seen)
    for name in WAYS:
        found = ignite(Way(name, tmp_path / name), is_stock)
        assert (handlers(found[0]), found[1]) == (bare, state)
        assert record(tmp_path / name) == record(tmp_path / WAYS[0]), name
    assert steps(run := tmp_path / WAYS[0]) == WHOLE
    assert loss_names(run) == {"MSELoss_output_0"}
    assert values(run, "MSELoss_output_0") == values(run, "scalar/train/output") == seen.losses
    assert len(values(run, "MSELoss_output_0", "EVAL")) == 4
    assert values(run, "scalar/eval/loss", "EVAL", column=3) == [3, 6]
    assert gradient_norms(run) == pytest.approx(seen.norms)


@pytest.mark.parametrize("is_stock", [True, False])
@pytest.mark.parametrize("first_epochs", [1, 2])
def test_resuming_continues_the_run(out_dir, is_stock, first_epochs):
    checkpoint = ignite(Way("before", out_dir), is_stock, epochs=first_epochs)[0].checkpoints[0]
    ignite(Way("first call", out_dir, resume=True), is_stock, checkpoint)
    trial = tevent.create_trial(out_dir)
    assert (steps(out_dir), trial.seams()) == (WHOLE, [])
    assert trial.events(regex="learning_rate")["attempt"].to_pylist() == [0, 0, 0, 1, 1, 1]


def test_a_rule_terminates_the_trainer(out_dir):
    def spoil(model):
        model[0].bias.data.fill_(float("nan"))
        return model

    way = Way("before", out_dir, rules=["ExplodingTensor:action_str=stoptraining"])
    assert ignite(way, epochs=50, wrap=spoil)[0].trainer.state.iteration < 6
    assert tevent.create_trial(out_dir).status == "finished"


def test_an_evaluator_before_any_training_has_its_first_loss(out_dir):
    from ignite.engine import Engine
    from ignite.metrics import Loss

    model = small_net()[0].eval()
    evaluator = Engine(torch.no_grad()(lambda _, batch: (model(batch[0]), batch[1])))
    Loss(torch.nn.MSELoss()).attach(evaluator, "loss")
    with tevent.watch(model, out_dir=out_dir):
        mean = evaluator.run(examples(4)).metrics["loss"]
    losses = values(out_dir, "MSELoss_output_0", "EVAL")
    assert len(losses) == 2 and sum(losses) / 2 == pytest.approx(mean)


def test_a_loop_after_an_interrupted_trainer_has_its_own_steps(out_dir):
    from ignite.engine import Engine

    def train(engine, batch):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
        calls.append(optimizer.step())
        if engine and engine.state.iteration == 2:
            raise KeyboardInterrupt

    (model, optimizer), calls = small_net(), []
    with tevent.watch(model, out_dir=out_dir):
        with pytest.raises(KeyboardInterrupt):
            (trainer := Engine(train)).run(examples(8), max_epochs=2)
        for batch in examples(4):
            train(None, batch)
        for _ in range(2):  # the first call may only find that the old run is over
            trainer.run(examples(8))
    assert values(out_dir, "mse_loss_output_0", column=0) == list(range(len(calls)))
    assert len(calls) > 4
