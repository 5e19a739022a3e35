"""`watch` and the callback under Lightning's real Trainer."""

import pickle
import sys

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import (
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision

import tevent
from tests.in_process import run_page
from tests.lightning.modules import QUIET, Gan, Net, Parts, batches, fit
from tests.trainers.ways import WAYS, Way, gradient_norms, loss_names, record, steps, values
from tests.watch.loops import SPARSE
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning
from tevent.lightning import TeventCallback

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


def go_on(trainer, model):
    trainer.test(model, batches(2), verbose=False)
    trainer.predict(model, batches(2))


def test_every_way_gives_the_true_record_and_leaves_training_alone(tmp_path):
    _, model, state = fit(then=go_on)
    for name in WAYS:
        assert fit(Way(name, tmp_path / name), then=go_on)[2] == state
        assert record(tmp_path / name) == record(tmp_path / WAYS[0]), name
    run = tmp_path / WAYS[0]
    assert steps(run) == "E0 E0 T0 T1 T2 E3 E3 E3 T3 T4 T5 E6 E6 E6 E6 E6 P6 P6"
    assert loss_names(run) == {"loss_output_0"}
    for mode in "TRAIN", "EVAL":
        assert values(run, "loss_output_0", mode) == model.seen[mode]
    assert (
        gradient_norms(run) == pytest.approx(model.seen["norms"]) and min(model.seen["norms"]) > 0.5
    )
    assert len(values(run, "update/Net_head.bias")) == len(values(run, "scalar/learning_rate")) == 6
    assert values(run, "scalar/train_loss") == model.seen["TRAIN"]
    assert values(run, "scalar/seldom", column=3) == [0, 3]
    means = [sum(model.seen["EVAL"][first : first + 3]) / 3 for first in (2, 5)]
    assert values(run, "scalar/val_loss", "EVAL") == pytest.approx(means)
    assert len(values(run, "batch_input_0")) == len(values(run, "head_output_0")) == 10
    trial = tevent.create_trial(run)
    assert (trial.status, trial.config["accumulate_grad_batches"]) == ("finished", 2)


@pytest.mark.parametrize("name", ["before", "first call"])
def test_a_scaled_loss_and_its_gradients_are_unscaled(out_dir, name):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    model = fit(Way(name, out_dir), plugins=plugin, num_sanity_val_steps=0)[1]
    assert values(out_dir, "loss_output_0") == model.seen["TRAIN"]
    assert gradient_norms(out_dir) == pytest.approx(model.seen["norms"])
    assert values(out_dir, "scalar/loss_scale") == [64] * 6


def test_the_last_epoch_of_weight_averaging_adds_no_step(out_dir):
    class Normed(Net):
        def __init__(self):
            super().__init__()
            self.body.append(torch.nn.BatchNorm1d(6))

    def train(way):
        callbacks = [StochasticWeightAveraging(0.01, swa_epoch_start=1)]
        return fit(
            way, Normed, callbacks=callbacks, enable_checkpointing=False, limit_val_batches=0
        )

    assert train(Way("before", out_dir))[2] == train(None)[2]
    assert steps(out_dir) == "T0 T1 T2 T3 T4 T5"
    assert len(values(out_dir, "scalar/learning_rate")) == 6


def test_a_first_call_within_the_first_update_loses_nothing(tmp_path):
    for name in "before", "first call":
        fit(Way(name, tmp_path / name), num_sanity_val_steps=0, accumulate_grad_batches=1)
    assert sorted(record(tmp_path / "before")) == sorted(record(tmp_path / "first call"))


@pytest.mark.parametrize("name", ["before", "first call"])
def test_two_optimizers_under_manual_optimization_share_a_step(out_dir, name):
    _, model, state = fit(Way(name, out_dir), Gan, max_epochs=1)
    assert state == fit(None, Gan, max_epochs=1)[2]
    assert steps(out_dir) == "T0 T1 T2 T3 T4"
    assert loss_names(out_dir) == {"loss_output_0", "loss_output_1"}
    assert values(out_dir, "loss_output_0") == model.seen["critic"]
    assert values(out_dir, "loss_output_1") == model.seen["generator"]
    norms = values(out_dir, "gradient/Gan_critic.weight", column=8)
    assert norms == pytest.approx(model.seen["norms"])


def test_a_thinned_run_keeps_every_loss_and_true_gradients(out_dir):
    model = fit(Way("before", out_dir, budget=SPARSE), max_epochs=8)[1]
    assert values(out_dir, "loss_output_0") == model.seen["TRAIN"]
    kept = values(out_dir, "gradient/Net_head.bias", column=3)
    assert 8 <= len(kept) < 24
    assert gradient_norms(out_dir) == pytest.approx([model.seen["norms"][step] for step in kept])


@pytest.mark.parametrize("kind", [Net, Gan])
@pytest.mark.parametrize("name", ["before", "first call", "callback"])
def test_resuming_continues_the_run(tmp_path, out_dir, name, kind):
    def options():
        saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, enable_version_counter=False)
        return {"kind": kind, "callbacks": [saving], "max_epochs": 3}

    fit(Way(name, out_dir), **options())
    whole = steps(out_dir).replace("E3 T3", "E3 E3 E3 T3")  # the sanity check is repeated
    fit(Way(name, out_dir, resume=True), ckpt_path=tmp_path / "epoch=0.ckpt", **options())
    trial = tevent.create_trial(out_dir)
    assert (steps(out_dir), trial.seams()) == (whole, [])
    attempts = trial.events(regex="^scalar/learning_rate$")["attempt"].to_pylist()
    assert attempts == [0] * (len(attempts) // 3) + [1] * (2 * len(attempts) // 3)


def test_a_checkpoint_from_without_tevent_sets_the_step_and_a_test_of_one_hides_nothing(
    tmp_path, out_dir
):
    fit(callbacks=[ModelCheckpoint(tmp_path, "first")], max_epochs=1)
    path = tmp_path / "first.ckpt"
    test = lambda trainer, model: trainer.test(model, batches(1), path, False)  # noqa: E731
    fit(Way("before", out_dir), ckpt_path=path, then=test, limit_val_batches=0)
    assert steps(out_dir) == "T3 T4 T5 E6"


def test_a_rule_ends_the_loop_in_the_trainers_own_way(out_dir):
    class Exploding(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e30)

    way = Way("before", out_dir, rules=["ExplodingTensor:action_str=stoptraining"])
    trainer = fit(way, Exploding, max_epochs=50)[0]
    trial = tevent.create_trial(out_dir)
    assert trial.firings() and trial.status == "finished" and trainer.global_step < 5


def test_nothing_of_tevent_is_saved_or_left(tmp_path, out_dir):
    def traces():
        results = lightning.pytorch.trainer.connectors.logger_connector.result._ResultCollection
        return list(sys.meta_path), dict(vars(lightning.Trainer)), results.log

    def save(trainer, model):
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
        assert b"tevent" not in pickle.dumps((model, trainer.callbacks))
        assert traces() != before

    before = traces()
    trainer = fit(Way("before", out_dir), then=save)[0]
    assert (traces(), trainer.callbacks) == (before, [])
    assert torch.load(tmp_path / "saved.ckpt", weights_only=True)["callbacks"] == {}


def test_other_models_and_calls_between_batches_are_left_out(out_dir):
    class Sampler(lightning.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            model.head(torch.ones(6))

    def others(trainer, model):
        trainer.validate(Net(), batches(2), verbose=False)
        optimizer = model.train().configure_optimizers()
        for batch in batches(2):  # a loop of the script's own
            model.loss_of(batch, "TRAIN").backward()
            optimizer.step()

    options = {"max_epochs": 1, "limit_val_batches": 0, "enable_checkpointing": False}
    fit(Way("before", out_dir), callbacks=[Sampler()], then=others, **options)
    assert steps(out_dir) == "T0 T1 T2 T3 T4"
    assert len(values(out_dir, "head_output_0")) == 7


@pytest.mark.parametrize("name", ["before", "first call", "callback"])
def test_the_tuners_trials_are_left_out(tmp_path, out_dir, name):
    class Finder(LearningRateFinder):
        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch:
                self.lr_find(trainer, model)

    options = {"enable_checkpointing": False, "default_root_dir": tmp_path, "limit_val_batches": 0}
    finder = Finder(max_lr=0.1, num_training_steps=4, update_attr=False)
    trainer = fit(Way(name, out_dir), callbacks=[finder], **options)[0]
    assert values(out_dir, "scalar/learning_rate", column=3) == list(range(trainer.global_step))


@pytest.mark.usefixtures("long_strides")
def test_a_thinned_step_whose_loss_is_not_finite_gets_its_gradients_and_updates(out_dir):
    class Spoilt(Net):
        def training_step(self, *batch):
            return super().training_step(*batch) * (torch.nan if self.global_step == 13 else 1)

    fit(Way("before", out_dir, budget=SPARSE), Spoilt, max_epochs=5, limit_val_batches=0)
    for kind in "gradient", "update":
        assert values(out_dir, f"{kind}/Spoilt_head.bias", column=0)[-3:] == [7, 13, 14]


def test_an_argument_that_cannot_be_spawned_is_reported(out_dir):
    class Local(str):
        pass

    trainer = lightning.Trainer(strategy="ddp_spawn", devices=2, accelerator="cpu", **QUIET)
    trainer.strategy.launcher.launch = lambda *_, **__: None
    warns = pytest.warns(TeventWarning, match="cannot be pickled")
    with tevent.watch(model := Net(), out_dir=out_dir, on_error=Local("warn")), warns:
        trainer.fit(model, batches(2))


@pytest.mark.parametrize("name", ["val/loss", "Loss/val"])
def test_a_validation_loss_that_is_logged_as_a_metric_is_found(out_dir, name):
    class Averaging(Net):
        def __init__(self):
            super().__init__()
            self.val_loss = torchmetrics.MeanMetric()

        def validation_step(self, batch, index):
            self.val_loss(self.loss_of(batch, "EVAL"))
            self.log(name, self.val_loss)
            return torch.tensor(0.5)  # an accuracy

    model = fit(Way("before", out_dir), Averaging, max_epochs=1)[1]
    assert values(out_dir, "loss_output_0", "EVAL") == model.seen["EVAL"]


def test_a_loss_that_no_batch_shows_is_reported(out_dir):
    class Silent(Gan):
        manual_backward = staticmethod(torch.Tensor.backward)

        def validation_step(self, batch, index):
            self.log("val_mse", self.critic(batch[0]).square().mean())

    options = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "max_epochs": 1}
    with pytest.warns(TeventWarning, match="batch is not known") as caught:
        fit(Way("before", out_dir), Silent, **options)
    kinds = [str(each.message).split()[4] for each in caught if each.category is TeventWarning]
    assert kinds == ["validation", "training"]


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("lightning.md")


def test_a_part_of_the_module_may_be_watched(out_dir):
    model = Net()
    with tevent.watch(model.body, out_dir=out_dir, budget=None, on_error="raise"):
        trainer = lightning.Trainer(max_steps=2, enable_checkpointing=False, **QUIET)
        trainer.fit(model, batches(5))
    assert values(out_dir, "loss_output_0") == model.seen["TRAIN"]
    assert not tevent.create_trial(out_dir).tensor_names(regex="Net|head")


def test_the_other_package_is_found_though_it_is_imported_later(out_dir):
    assert "pytorch_lightning" not in sys.modules
    with tevent.watch(body := Net().body, out_dir=out_dir, budget=None, on_error="raise"):
        import pytorch_lightning

        model = type("Net", (Parts, pytorch_lightning.LightningModule), {})()
        model.body = body
        fit(kind=lambda: model, library=pytorch_lightning, max_epochs=1)
    assert steps(out_dir) == "E0 E0 T0 T1 T2 E3 E3 E3"
    assert values(out_dir, "loss_output_0") == model.seen["TRAIN"]


def test_wrong_arguments_raise_at_once_and_unused_ones_warn(tmp_path, out_dir):
    with pytest.raises(SMDebugTypeError, match="a folder goes in out_dir="):
        TeventCallback("runs")
    with pytest.raises(SMDebugTypeError, match="no argument 'rule'"):
        TeventCallback(rule=[])
    with pytest.raises(SMDebugValueError, match="budget must be a share"):
        TeventCallback(out_dir=out_dir, budget=2)
    callbacks = [TeventCallback(out_dir=tmp_path / "unused")]
    with pytest.warns(TeventWarning, match="give way to watch's"):
        fit(Way("after", out_dir), callbacks=callbacks, enable_checkpointing=False)
    assert not (tmp_path / "unused").exists()
    with pytest.raises(SMDebugValueError, match="not both"):
        TeventCallback(callbacks[0].hook, budget=None)
