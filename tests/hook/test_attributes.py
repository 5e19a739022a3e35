"""No call, override or edit of a hook is dropped in silence."""

import argparse
import gc
import json
import pickle
import weakref

import numpy as np
import pytest

import tevent
from tests.runs import every_step, record_steps
from tevent.config._collection import CUSTOMARY_NAMES
from tevent.exceptions import SMDebugTypeError, TeventWarning


def test_a_config_is_stored_as_it_is_at_the_first_step(out_dir):
    hook = every_step(out_dir, config=argparse.Namespace(lr=np.float32(0.5), out=out_dir))
    hook.config["seed"] = 1
    record_steps(hook, 1).config["late"] = 2
    assert pickle.loads(pickle.dumps(hook)).config == hook.config
    with pytest.warns(TeventWarning, match=r"without the later edits to \['late'\]"):
        hook.close()
    assert tevent.create_trial(out_dir).config == {"lr": 0.5, "out": str(out_dir), "seed": 1}


def test_a_bad_config_leaves_no_run(out_dir):
    with pytest.raises(SMDebugTypeError, match="from_config"):
        tevent.Hook(out_dir, config="hook.yaml")
    assert not out_dir.exists()


def test_both_kinds_of_file_hold_a_config(tmp_path):
    (own := tmp_path / "hook.yaml").write_text("config: {lr: 1e-3, model: {depth: 2}}")
    hook = tevent.Hook.from_config(own, out_dir=tmp_path / "a", **{"config.model.depth": 3})
    assert hook.config == {"lr": 1e-3, "model": {"depth": 3}}
    document = {"LocalPath": str(tmp_path / "b"), "HookParameters": {"config": '{"lr": 0.1}'}}
    (sagemakers := tmp_path / "hook.json").write_text(json.dumps(document))
    assert tevent.Hook.create_from_json_file(sagemakers).config == {"lr": 0.1}


def test_assignments_that_can_apply_do(out_dir):
    with every_step(out_dir) as hook:
        assert hook.include_regex is None
        hook.mode, hook.include_regex = tevent.modes.EVAL, "a"
        hook.include_regex += "relu"
        hook.include_collections += "weights"
        hook.out_dir = out_dir
        record_steps(hook, 1)
    assert hook.get_collection("default").include_regex == ["a", "relu"]
    assert hook.include_collections == ["losses", "default", "weights"]
    assert tevent.create_trial(out_dir).steps(tevent.modes.EVAL) == [0]


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("hook.step = 5", "begin_step"),
        ("hook.mode_steps[hook.mode] = 5", "load_state_dict"),
        ("hook.out_dir = 'elsewhere'", "constructor"),
        ("hook.tensorboard_dir = 'elsewhere'", "constructor"),
        ("hook.include_workers = 'all'", "constructor"),
        ("hook.dry_run = True", "constructor"),
        ("hook.backward_hook('image')", "no backward_hook.*save_tensor"),
        ("hook.export_collections()", "flush"),
    ],
)
def test_what_cannot_work_raises_with_advice(out_dir, statement, advice):
    with tevent.Hook(out_dir) as hook, pytest.raises(AttributeError, match=advice):
        exec(statement, {"hook": hook})


@pytest.mark.parametrize("name", ["save_all_workers", "forward_hook", "save_interval", "rules"])
def test_assigning_what_is_never_read_warns(out_dir, name):
    with tevent.Hook(out_dir) as hook, pytest.warns(TeventWarning, match=f"{name} has no effect"):
        setattr(hook, name, 1)


@pytest.mark.parametrize("name", ["forward_hook", "forward_pre_hook", "backward_hook", "_cleanup"])
def test_an_override_that_is_never_called_is_a_gap(out_dir, name):
    mixin = type("Mixin", (), {name: lambda self: None})
    with pytest.warns(TeventWarning, match=f"Own.{name} is never called") as caught:
        hook = every_step(out_dir, type("Own", (mixin, tevent.Hook), {}))
    hook.logger = hook.rules = "a subclass's own"
    assert hook.session.sink.gaps == [str(each.message) for each in caught]


@pytest.mark.parametrize("where", ["hook", "collection", "mode"])
def test_an_override_of_should_save_step_decides(out_dir, where):
    class Odd(tevent.SaveConfig):
        def should_save_step(self, mode, step_num):
            return step_num % 2 == 1

    class OddMode(tevent.SaveConfigMode):
        def should_save_step(self, step_num):
            return step_num % 2 == 1

    with tevent.Hook(out_dir) as hook:
        holder = hook if where == "hook" else hook.get_collection("default")
        holder.save_config = OddMode() if where == "mode" else Odd()
        record_steps(hook, 5)
    assert tevent.create_trial(out_dir).steps() == [1, 3]


@pytest.mark.parametrize(
    "statement",
    [
        "hook.set_mode(hook.mode)",
        "hook.add_collection('late')",
        "hook.save_all = True",
        "hook.save_tensors({'x': 1})",
        "hook.load_state_dict(hook.state_dict())",
    ],
)
def test_a_closed_hook_says_so_once(out_dir, statement):
    (hook := tevent.Hook(out_dir)).close()
    with pytest.warns(TeventWarning, match="closed") as caught:
        exec(f"{statement}; {statement}", {"hook": hook})
    assert len(caught) == 1


def test_a_renamed_collection_is_refused(out_dir):
    with tevent.Hook(out_dir) as hook:
        hook.get_collection("weights").name = "kernels"
        with pytest.raises(ValueError, match="knows the collection 'kernels' as 'weights'"):
            hook.begin_step()
        hook.get_collection("weights").name = "weights"


def test_a_metric_for_sagemaker_is_said_to_stay_in_the_run(out_dir, monkeypatch):
    with tevent.Hook(out_dir) as hook:
        hook.save_scalar("accuracy", 0.5, sm_metric=True)
        monkeypatch.setenv("TRAINING_JOB_NAME", "job")
        with pytest.warns(TeventWarning, match="not in SageMaker Metrics"):
            hook.save_scalar("accuracy", 0.5, sm_metric=True)


def test_a_collection_keeps_no_layer_alive():
    collection, layer = tevent.Collection("own"), argparse.Namespace()
    collection.add_module_tensors(layer)
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert (reference(), collection.layers) == (None, ())


@pytest.mark.slow
def test_a_config_that_an_edit_has_spoilt_loses_only_that_entry(out_dir):
    with every_step(out_dir, config={"lr": 0.1}) as hook:
        hook.config.update(data=range(10**9), folder=out_dir, limit=np.float32("inf"))
        with pytest.warns(TeventWarning, match="config.data.* cannot be stored"):
            hook.begin_step()
        record_steps(hook, 1)
    expected = {"lr": 0.1, "folder": str(out_dir), "limit": "Infinity"}
    assert tevent.create_trial(out_dir).config == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CUSTOMARY_NAMES))
def test_every_customary_collection_may_be_included(out_dir, name, recwarn):
    with every_step(out_dir, include_collections=name) as hook:
        hook.begin_step()
        hook.save_scalar("accuracy", 0.5)
        hook.begin_step()
        hook.save_tensor("x", 1, name)
    assert "x" in tevent.create_trial(out_dir).tensor_names(collection=name)
    said = [str(each.message) for each in recwarn]
    is_quiet = name in ("all", "default", "losses", "scalars", "metrics", "sm_metrics")
    assert len(said) == (not is_quiet)
    assert all(f"{name!r} was due" in message and "optimizer " not in message for message in said)


def test_collections_hold_the_scalars_that_they_match(out_dir):
    with every_step(out_dir, include_collections=["scalars", "own"]) as hook:
        hook.get_collection("own").include("accuracy")
        hook.begin_step()
        hook.save_scalar("accuracy", 0.5)
    for name in ("scalars", "own"):
        assert tevent.create_trial(out_dir).tensor_names(collection=name) == ["scalar/accuracy"]
