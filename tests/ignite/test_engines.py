import copy
import gc
import pickle
import shutil
import signal
import weakref

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import (
    Checkpoint,
    DiskSaver,
    EarlyStopping,
    HandlersTimeProfiler,
    TerminateOnNan,
    TimeLimit,
)
from ignite.metrics import ConfusionMatrix, Loss, RunningAverage

import tevent
import tevent.ignite
from tests.ignite.jobs import EPOCH, Job, series
from tests.rules.verdicts import firings
from tests.runs import every_step
from tevent import create_trial, modes
from tevent.analysis import first_divergence
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning

pytestmark = pytest.mark.slow

STOP_ON_NAN = [{"name": "ExplodingTensor", "actions": "stoptraining"}]


class Crash(Exception):
    pass


def crash():
    raise Crash


def witness(engine, event, read):
    """What a last handler sees, by iteration of `engine`."""
    seen = {}
    engine.add_event_handler(event, lambda: seen.update({engine.state.iteration - 1: read()}))
    return seen


class TestResults:
    def test_metrics_are_fresh_though_attached_after_the_hook(self, out_dir):
        job = Job()
        job.hook(out_dir)
        RunningAverage(output_transform=lambda loss: loss).attach(job.trainer, "smooth")
        state = job.trainer.state
        smooth = witness(job.trainer, Events.ITERATION_COMPLETED, lambda: state.metrics["smooth"])
        outputs = witness(job.trainer, Events.ITERATION_COMPLETED, lambda: state.output)
        job.evaluate_on(Events.ITERATION_COMPLETED(every=3)).run(2)
        trial = create_trial(out_dir)
        assert series(trial, "scalar/train/smooth", modes.TRAIN) == smooth
        assert series(trial, "scalar/train/output", modes.TRAIN) == outputs
        assert series(trial, "MSELoss_output_0", modes.TRAIN) == outputs
        assert trial.events(regex="^scalar/train/(smooth|output)").num_rows == 4 * EPOCH

    def test_a_metric_is_recorded_once_for_each_time_that_it_is_computed(self, out_dir):
        job = Job().evaluate_on()
        job.hook(out_dir)
        job.evaluator.add_event_handler(
            Events.EPOCH_COMPLETED, lambda engine: engine.state.metrics.update(errors=0, note="ok")
        )
        state = job.evaluator.state
        losses = witness(job.trainer, Events.EPOCH_COMPLETED, lambda: state.metrics["loss"])
        job.run(2)
        trial = create_trial(out_dir)
        assert series(trial, "scalar/eval/loss") == {5: losses[3], 11: losses[7]}
        assert series(trial, "scalar/eval/errors") == {5: 0, 11: 0}
        assert trial.events(regex="^scalar/eval/").num_rows == 4
        assert trial.tensor("eval/output.1").value(5).tolist() == job.data[1][1].tolist()

    def test_tensors_follow_the_schedule_and_metrics_do_not(self, out_dir):
        scores, labels = torch.eye(2)[[0, 1, 1]], torch.tensor([0, 1, 0])
        output = {"y_pred": scores, "y": labels, "more": {"count": 3, "ids": [4, 5], "file": "a"}}
        engine = Engine(lambda engine, batch: output)
        ConfusionMatrix(2).attach(engine, "confusion")
        with tevent.ignite.Hook(out_dir, include_regex="output") as hook:
            hook.attach(engine, modes.PREDICT, tag="test")
            engine.run(range(2))
        trial = create_trial(out_dir)
        assert {name: trial.tensor(name).steps(modes.PREDICT) for name in trial.tensor_names()} == {
            **{f"test/output.{key}": [0] for key in ("y_pred", "y", "more.ids")},
            "scalar/test/output.more.count": [0, 1],
            "metrics/test/confusion": [1],
        }
        assert trial.tensor("metrics/test/confusion").value(1).tolist() == [[2, 2], [0, 2]]

    @pytest.mark.parametrize("is_shared", [True, False])
    def test_rules_tell_two_data_sets_apart(self, out_dir, is_shared):
        job = Job(learning_rate=0)
        hook, other = job.hook(out_dir), job.evaluator
        if not is_shared:
            other = create_supervised_evaluator(job.model, {"loss": Loss(job.loss)})
            hook.attach(other, tag="shifted")
        shifted = [(x, y + 10) for x, y in job.data[:2]]
        job.trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: job.evaluator.run(job.data))
        job.trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: other.run(shifted))
        job.run(2)
        trial = create_trial(out_dir)
        (firing,) = firings("Overfit", trial)
        training = trial.tensor("MSELoss_output_0").series(mode=modes.TRAIN)[1].mean()
        assert firing.value == pytest.approx(other.state.metrics["loss"] / training - 1)

    @pytest.mark.parametrize("style", ["stock", "plain", "reward", "registered"])
    def test_an_output_that_is_the_loss_is_judged_as_one(self, out_dir, style):
        job, hook = Job(learning_rate=0.005), tevent.ignite.Hook(out_dir)
        job.optimizer.param_groups[0]["maximize"] = True
        trainer = own_engines(job, "plain" if style == "plain" else "stock")[0]
        if style == "reward":
            trainer = create_supervised_trainer(
                job.model, job.optimizer, job.loss, output_transform=lambda x, y, _, loss: -loss
            )
        elif style == "registered":
            hook.register_loss(job.loss)
        hook.attach(trainer)
        trainer.run(job.data, max_epochs=75)
        trial, name = create_trial(out_dir), "scalar/train/output.loss"
        if style in ("reward", "registered"):
            assert name not in trial.tensor_names()
        else:
            assert series(trial, name) == series(trial, "scalar/train/output")
            assert {firing.tensor for firing in firings("DivergingLoss", trial)} == {name}

    def test_an_unreadable_result_is_skipped(self, out_dir):
        engine = Engine(lambda engine, batch: (torch.empty((), device="meta"), 1.5))
        tevent.ignite.Hook(out_dir).attach(engine)
        with pytest.warns(TeventWarning, match="'scalar/train/output.0' is not recorded"):
            engine.run(range(2))
        assert series(create_trial(out_dir), "scalar/train/output.1") == {0: 1.5, 1: 1.5}

    @pytest.mark.parametrize("event", [Events.EPOCH_COMPLETED, Events.ITERATION_COMPLETED])
    def test_an_engine_that_is_not_attached_leaves_no_rows(self, tmp_path, event):
        for name, job in {"alone": Job(), "evaluated": Job().evaluate_on(event)}.items():
            job.hook(tmp_path / name, engines=[])
            job.run(2)
        columns = ["step", "name", "digest"]
        alone, evaluated = (create_trial(tmp_path / name) for name in ("alone", "evaluated"))
        assert evaluated.events(columns=columns) == alone.events(columns=columns)

    def test_a_handlers_backward_pass_replaces_no_gradient(self, out_dir):
        job, hook = Job(), every_step(out_dir, tevent.ignite.Hook, save_all=True)
        hook.register_module(job.model)
        hook.attach(job.trainer)
        own = witness(job.trainer, Events.ITERATION_COMPLETED, lambda: job.model.bias.grad.item())
        saliency = lambda: job.model(torch.ones(3)).backward()  # noqa: E731
        job.trainer.add_event_handler(Events.ITERATION_COMPLETED, saliency)
        job.run(1)
        assert series(create_trial(out_dir), "gradient/Linear_bias") == own

    @pytest.mark.parametrize("event", [Events.ITERATION_STARTED, Events.ITERATION_COMPLETED])
    def test_what_a_handler_saves_lies_in_its_iteration(self, out_dir, event):
        job = Job()

        @job.trainer.on(event)
        def save(engine):
            hook.save_scalar("step", engine.state.iteration - 1)
            hook.record_tensor_value("step", torch.tensor(engine.state.iteration - 1))

        hook = job.evaluate_on().hook(out_dir)
        job.run(2)
        for name in "scalar/step", "step_output_0":
            found = series(create_trial(out_dir), name, modes.TRAIN)
            assert found == {step: step for step in range(2 * EPOCH)}

    def test_the_scripts_own_steps_are_recorded_too(self, out_dir):
        job = Job()
        with job.hook(out_dir, close=False) as hook:
            job.run(1)
            hook.begin_step()
            job.model(torch.ones(3))
        assert create_trial(out_dir).tensor("Linear_output_0").steps()[-1] == EPOCH


class TestAttaching:
    def test_a_handle_takes_the_hook_off_its_engine(self, out_dir):
        job = Job()
        hook = job.hook(out_dir, engines=[], close=False)
        job.run(1)
        with hook.attach(job.evaluator) as handle:
            job.evaluator.run(job.data)
        handle.remove()
        job.evaluator.run(job.data)
        hook.close()
        trial = create_trial(out_dir)
        assert trial.steps(modes.EVAL) == list(range(EPOCH))
        assert trial.events(regex="^Linear_output").num_rows == 2 * EPOCH

    def test_attaching_during_a_run_follows_the_iteration(self, out_dir):
        job = Job()
        job.trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: job.hook(out_dir))
        job.run(2)
        assert create_trial(out_dir).steps(modes.TRAIN) == [4, 5, 6, 7]

    def test_ignites_profiler_neither_doubles_the_steps_nor_keeps_the_hook(self, out_dir):
        job = Job()
        hook = job.hook(out_dir, close=False)
        HandlersTimeProfiler().attach(job.trainer)
        job.run(1)
        hook.remove()
        job.run(1)  # a handler that stayed would warn
        assert create_trial(out_dir).steps() == list(range(EPOCH))

    def test_an_engine_that_runs_after_the_close_is_reported(self, out_dir):
        job = Job()
        job.hook(out_dir)
        job.run(1)
        with pytest.warns(TeventWarning, match="closed when its trainer completed.*close=False"):
            job.evaluator.run(job.data)

    def test_bad_arguments_are_named(self, out_dir):
        job = Job()
        hook, other = job.hook(out_dir), Engine(lambda engine, batch: None)
        with pytest.raises(SMDebugTypeError, match="expected an ignite.engine.Engine"):
            hook.attach(job.model)
        with pytest.raises(SMDebugValueError, match="already attached"):
            hook.attach(job.trainer)
        with pytest.raises(SMDebugValueError, match="already named 'eval'"):
            hook.attach(other)
        with pytest.raises(SMDebugValueError, match="did you mean 'EVAL'"):
            hook.attach(other, "eval")


def own_engines(job, style):
    """A trainer and an evaluator whose code shows more or less of what they do."""

    def update(engine, batch):
        job.model.train()
        loss = job.loss(job.model(batch[0]), batch[1])
        loss.backward()
        if style != "accumulating" or engine.state.iteration % 2 == 0:
            job.optimizer.step()
            job.optimizer.zero_grad()
        return loss.item()

    def infer(engine, batch):
        job.model.eval()
        with torch.no_grad():
            return job.loss(job.model(batch[0]), batch[1]).item()

    if style == "stock":
        return job.trainer, job.evaluator
    return Engine(update if style == "plain" else lambda *args: update(*args)), Engine(infer)


class TestModes:
    @pytest.mark.parametrize("style", ["stock", "plain", "indirect", "accumulating"])
    @pytest.mark.parametrize("order", [1, -1])
    @pytest.mark.parametrize("baseline", ["", "before", "at the start"])
    @pytest.mark.parametrize("epochs", [1, 2])
    def test_the_order_of_attaching_is_no_matter(self, out_dir, style, order, baseline, epochs):
        job, hook = Job(), every_step(out_dir, tevent.ignite.Hook, include_collections=["weights"])
        trainer, evaluator = own_engines(job, style)
        events = Events.EPOCH_COMPLETED
        if baseline == "at the start":
            events |= Events.STARTED
        trainer.add_event_handler(events, lambda: evaluator.run(job.data[:2]))
        hook.register_module(job.model)
        hook.register_loss(job.loss)
        for engine in (trainer, evaluator)[::order]:
            hook.attach(engine)
        if baseline == "before":
            evaluator.run(job.data[:2])
        trainer.run(job.data, max_epochs=epochs)

        trial = create_trial(out_dir)
        expected = "EE" * bool(baseline) + "TTTTEE" * epochs
        for name in "Linear_weight", "MSELoss_output_0":
            assert (
                "".join(mode[0] for mode in trial.events(regex=name)["mode"].to_pylist())
                == expected
            )
        assert trial.tensor("scalar/train/output").steps(modes.TRAIN) == list(range(EPOCH * epochs))
        assert trial.status == "finished"

    def test_a_trainer_shows_itself_without_a_registered_model(self, out_dir):
        job, hook = Job(), tevent.ignite.Hook(out_dir)
        trainer, evaluator = own_engines(job, "indirect")
        hook.attach(evaluator)
        hook.attach(trainer)
        trainer.run(job.data)
        assert create_trial(out_dir).tensor("scalar/train/output").steps(modes.TRAIN) == [
            0,
            1,
            2,
            3,
        ]

    def test_a_second_trainer_counts_on(self, out_dir):
        job = Job()
        with job.hook(out_dir, close=False) as hook:
            hook.attach(second := own_engines(job, "plain")[0], tag="tuning", close=False)
            job.run(1)
            second.run(job.data)
        assert create_trial(out_dir).steps(modes.TRAIN) == list(range(2 * EPOCH))

    def test_a_trainer_within_a_trainer_is_reported(self, out_dir):
        job = Job()
        inner = own_engines(job, "plain")[0]
        job.hook(out_dir, engines=[inner])
        job.trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: inner.run(job.data))
        with pytest.warns(TeventWarning, match="'eval' was taken for an evaluator"):
            job.run(1)


class TestResuming:
    def crashed(self, job, out_dir, with_hook):
        """Dies in the third epoch. Returns the checkpoint of the first."""
        with pytest.raises(Crash), job.hook(out_dir) as hook:
            saver = DiskSaver(out_dir.with_name("checkpoints"))
            checkpoint = Checkpoint(self.objects(job, with_hook and hook), saver)
            job.trainer.add_event_handler(Events.EPOCH_COMPLETED(once=1), checkpoint)
            job.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2 * EPOCH + 2), crash)
            job.run(3)
        assert create_trial(out_dir).status == "failed"
        return checkpoint.last_checkpoint

    def objects(self, job, hook):
        objects = {"trainer": job.trainer, "model": job.model, "optimizer": job.optimizer}
        return {**objects, "hook": hook} if hook else objects

    @pytest.mark.parametrize("with_hook", [True, False])
    @pytest.mark.parametrize("accumulation", [1, 2])
    def test_a_resumed_run_equals_one_that_never_crashed(
        self, tmp_path, out_dir, with_hook, accumulation
    ):
        def new_job():
            return Job(accumulation=accumulation).evaluate_on()

        checkpoint = self.crashed(new_job(), out_dir, with_hook)
        job = new_job()
        hook = job.hook(out_dir)
        Checkpoint.load_objects(self.objects(job, with_hook and hook), checkpoint)
        job.run(3)
        whole = new_job()
        whole.hook(tmp_path / "whole")
        whole.run(3)

        resumed, expected = create_trial(out_dir), create_trial(tmp_path / "whole")
        columns = ["step", "mode", "mode_step", "train_step", "name", "digest"]
        assert resumed.events(columns=columns) == expected.events(columns=columns)
        assert set(resumed.events(columns=["attempt"])["attempt"].to_pylist()) == {0, 1}
        assert first_divergence(resumed, expected) is None and resumed.seams() == []

    @pytest.mark.parametrize(
        "event", [Events.EPOCH_STARTED(once=2), Events.ITERATION_COMPLETED(once=2 * EPOCH - 1)]
    )
    def test_a_validation_after_the_checkpoint_is_kept(self, out_dir, event):
        def start():
            job = Job()
            objects = self.objects(job, hook := job.hook(out_dir))
            saver = Checkpoint(objects, DiskSaver(out_dir.with_name("saved"), require_empty=False))
            job.trainer.add_event_handler(Events.EPOCH_COMPLETED, saver)
            return job.evaluate_on(), hook, saver

        job, hook, saver = start()
        job.trainer.add_event_handler(event, crash)
        with pytest.raises(Crash), hook:
            job.run(3)
        job, hook, _ = start()
        Checkpoint.load_objects(self.objects(job, hook), saver.last_checkpoint)
        job.run(3)
        trial = create_trial(out_dir)
        assert "".join(trial.mode(step).name[0] for step in trial.steps()) == "TTTTEE" * 3
        assert trial.events(regex="eval/loss")["train_step"].to_pylist() == [4, 8, 12]

    def test_going_back_past_its_own_steps_needs_the_hooks_state(self, out_dir):
        job = Job()
        with job.hook(out_dir, close=False):
            job.run(2)
            job.trainer.load_state_dict(
                {"iteration": EPOCH, "epoch_length": EPOCH, "max_epochs": 2}
            )
            with pytest.warns(
                TeventWarning, match="iteration 5, which is recorded as TRAIN step 8"
            ):
                job.run(2)
        assert create_trial(out_dir).steps(modes.TRAIN) == list(range(3 * EPOCH))

    def test_a_new_folder_gets_the_stock_trainers_count_of_updates(self, out_dir):
        job = Job(accumulation=2)
        job.hook(out_dir)
        job.trainer.load_state_dict({"epoch": 2, "epoch_length": EPOCH, "max_epochs": 3})
        job.run(3)
        rows = create_trial(out_dir).events(regex="train/output").to_pydict()
        assert (rows["mode_step"], rows["train_step"]) == ([8, 9, 10, 11], [4, 4, 5, 5])

    def test_an_unknown_count_of_updates_is_reported(self, out_dir):
        job, hook = Job(), every_step(out_dir, tevent.ignite.Hook)
        hook.register_loss(job.loss)
        hook.register_optimizer(job.optimizer)
        hook.attach(trainer := own_engines(job, "accumulating")[0])
        trainer.load_state_dict({"epoch": 2, "epoch_length": EPOCH, "max_epochs": 3})
        with pytest.warns(TeventWarning, match="updates in the first 8 iterations is not known"):
            trainer.run(job.data, max_epochs=3)

    def test_a_new_trainer_hides_nothing_and_leaves_a_seam(self, out_dir):
        self.crashed(Job(), out_dir, with_hook=False)
        job = Job()
        job.hook(out_dir)
        job.run(1)
        trial = create_trial(out_dir)
        assert trial.steps(modes.TRAIN) == list(range(3 * EPOCH + 2))
        assert trial.seams() == [2 * EPOCH + 2]

    def test_a_trainer_that_a_signal_terminated_goes_on_without_a_seam(self, out_dir, handle):
        received, first, second = handle(signal.SIGUSR1), Job().evaluate_on(), Job()
        first.hook(out_dir)
        on = first.trainer.add_event_handler
        on(Events.ITERATION_COMPLETED(once=1), signal.raise_signal, signal.SIGUSR1)
        on(Events.EPOCH_COMPLETED, lambda: received and first.trainer.terminate())
        first.run(3)
        assert create_trial(out_dir).status == "failed"

        second.hook(out_dir)
        second.trainer.load_state_dict(first.trainer.state_dict())
        second.trainer.add_event_handler(
            Events.EPOCH_COMPLETED, signal.raise_signal, signal.SIGUSR1
        )
        second.run(3)  # to its end, whatever signals come
        trial = create_trial(out_dir)
        assert (trial.status, trial.seams()) == ("finished", [])
        assert trial.steps(modes.TRAIN) == list(range(3 * EPOCH))

    def test_a_kill_after_a_checkpoint_finds_its_step_stored(self, out_dir):
        job = Job()
        hook = job.hook(out_dir, flush_seconds=3600)
        job.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), hook.state_dict)

        def left_by_a_kill():
            copy = out_dir.with_name(f"copy{job.trainer.state.iteration}")
            return create_trial(shutil.copytree(out_dir, copy))

        left = witness(job.trainer, Events.ITERATION_COMPLETED(lambda _, i: i > 1), left_by_a_kill)
        job.run(1)
        assert left[1].events(regex="^scalar/train/output").num_rows == 2
        assert left[2].steps() == left[3].steps() == [0, 1]


class TestEnding:
    def assert_finished(self, job, out_dir):
        trial, last = create_trial(out_dir), job.trainer.state.iteration - 1
        assert trial.status == "finished"
        assert trial.steps(modes.TRAIN) == list(range(last + 1))
        assert trial.tensor("scalar/train/output").steps(modes.TRAIN)[-1] == last
        assert tevent.verify(out_dir).ok
        return trial

    def test_a_rule_terminates_the_trainer(self, out_dir):
        job = Job(learning_rate=1e30)
        job.hook(out_dir, rules=STOP_ON_NAN)
        terminations = witness(job.trainer, Events.TERMINATE, lambda: True)
        job.run(100)
        firing = self.assert_finished(job, out_dir).firings()[0]
        assert firing.rule == "ExplodingTensor"
        assert list(terminations) == [firing.step + 1]

    def test_without_a_trainer_a_rule_terminates_the_evaluator(self, out_dir):
        job = Job()
        hook = every_step(out_dir, tevent.ignite.Hook, save_all=True, rules=STOP_ON_NAN)
        hook.register_module(job.model)
        hook.attach(job.evaluator, modes.EVAL)
        x, y = job.data[0]
        assert job.evaluator.run([(x / 0, y)] * 100).iteration == 2

    def test_a_size_without_peers_keeps_no_job_from_stopping(self, out_dir, monkeypatch):
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "2")
        job = Job(learning_rate=1e30)
        job.hook(out_dir, rules=STOP_ON_NAN)
        assert job.run(100).iteration < 2 * EPOCH

    @pytest.mark.parametrize("rules", [(), STOP_ON_NAN])
    def test_terminate_on_nan(self, out_dir, rules):
        job = Job(learning_rate=1e30)
        job.hook(out_dir, rules=rules)
        job.trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
        assert job.run(100).iteration == 2
        losses = self.assert_finished(job, out_dir).tensor("MSELoss_output_0")
        assert not torch.tensor(losses.value(1)).isfinite()

    def test_early_stopping(self, out_dir):
        job = Job(learning_rate=0).evaluate_on()
        job.hook(out_dir)
        stopper = EarlyStopping(2, lambda engine: -engine.state.metrics["loss"], job.trainer)
        job.evaluator.add_event_handler(Events.COMPLETED, stopper)
        assert job.run(100).epoch == 3
        assert len(series(self.assert_finished(job, out_dir), "scalar/eval/loss")) == 3

    def test_time_limit(self, out_dir):
        job, limit = Job(), TimeLimit(1)
        limit.start_time -= 2
        job.hook(out_dir)
        job.trainer.add_event_handler(Events.ITERATION_COMPLETED(every=3), limit)
        assert job.run(100).iteration == 3
        self.assert_finished(job, out_dir)

    def test_a_termination_that_skips_the_completed_event(self, out_dir):
        job = Job()
        job.hook(out_dir)
        job.trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda e: e.terminate(True))
        job.run(100)
        self.assert_finished(job, out_dir)


def test_the_config_gains_the_trainers_length(out_dir):
    job = Job().evaluate_on(Events.STARTED)
    hook = job.hook(out_dir, config={"max_epochs": "few"})
    job.run(2)
    assert hook.config == {"max_epochs": "few", "epoch_length": EPOCH}


def test_a_fault_of_a_handler_stays_out_of_training(out_dir, monkeypatch):
    job = Job()
    monkeypatch.setattr(job.hook(out_dir), "save_scalar", lambda *_: 1 / 0)
    with pytest.warns(TeventWarning, match="ZeroDivisionError"):
        assert job.run(1).iteration == EPOCH


@pytest.mark.parametrize("close", [False, True])
def test_a_hook_keeps_no_engine_alive(out_dir, close):
    job = Job().evaluate_on()
    with job.hook(out_dir, close=close):
        job.run(1)
        held = [weakref.ref(each) for each in (job.trainer, job.evaluator, job.model.weight)]
        del job
        gc.collect()
        assert [each() for each in held] == [None] * len(held)


def half(engine, batch):
    return 0.5


def test_an_attached_engine_can_be_copied_and_its_copy_records_nothing(out_dir):
    with tevent.ignite.Hook(out_dir) as hook:
        hook.attach(trainer := Engine(half))
        pickle.loads(pickle.dumps(trainer)).run([1, 2, 3])
        copy.deepcopy(trainer).run([1, 2, 3])
        trainer.run([1, 2])
    assert tevent.create_trial(out_dir).tensor("scalar/train/output").steps() == [0, 1]


def test_a_call_before_training_does_not_disturb_the_numbering(out_dir):
    models, loss = [torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)], torch.nn.MSELoss()
    optimizer, x = torch.optim.SGD(torch.nn.ModuleList(models).parameters(), lr=0.1), torch.ones(2)

    def update(engine, batch):
        sum(loss(model(x), x) for model in models).backward()
        optimizer.step()

    hook = tevent.ignite.Hook(out_dir)
    for module in *models, loss:
        hook.register_module(module)
    hook.register_optimizer(optimizer)
    hook.attach(trainer := Engine(update))
    models[1](x)
    trainer.run([0])
    names = tevent.create_trial(out_dir).events(regex="^MSE")["name"].to_pylist()
    assert names == ["MSELoss_output_0", "MSELoss_output_1"]
