"""Which tensors are saved at which steps, and in what form."""

import json

import numpy as np
import pytest

import tevent
from tests.runs import every_step, record_steps
from tevent import ReductionConfig, SaveConfig, SaveConfigMode, modes
from tevent.exceptions import (
    InvalidCollectionConfiguration,
    SMDebugError,
    TensorUnavailableForStep,
    TeventWarning,
)


def kept_steps(out_dir, name="x"):
    rows = tevent.create_trial(out_dir).events(regex=f"^{name}$").to_pylist()
    return [row["step"] for row in rows if row["data"] is not None]


def test_several_collections_give_the_union_of_those_that_are_due(out_dir):
    hook = tevent.Hook(out_dir, include_collections=["often", "rarely"])
    hook.add_collection(
        tevent.Collection(
            "often", "^x", None, ReductionConfig(["min"]), SaveConfig(save_interval=2)
        )
    )
    hook.add_collection(tevent.Collection("rarely", "x$", save_config=SaveConfig(save_interval=3)))
    record_steps(hook, 7).close()
    tensor = tevent.create_trial(out_dir).tensor("x")
    assert tensor.steps() == [0, 2, 3, 4, 6]
    assert kept_steps(out_dir) == [0, 3, 6]
    assert [step for step in tensor.steps() if tensor.reduction_values(step)] == [0, 2, 4, 6]


def test_default_only_takes_in_what_no_other_collection_holds(out_dir):
    hook = every_step(out_dir, include_collections="weights")
    hook.get_collection("weights").reduction_config = ReductionConfig()
    with hook:
        hook.save_tensors({"weight": np.ones(3), "other": np.ones(3)})
    assert (kept_steps(out_dir, "weight"), kept_steps(out_dir, "other")) == ([], [0])


def test_losses_keep_their_values_and_gain_reductions_through_save_all(out_dir):
    hook = every_step(out_dir, save_all=True, reduction_config=ReductionConfig(norms=["l1"]))
    with hook:
        hook.save_tensor("loss_output_0", [-1.0, 2.0])
        hook.save_tensor("other", [-1.0, 2.0])
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("loss_output_0").value(0).tolist() == [-1, 2]
    assert trial.tensor("loss_output_0").reduction_values(0) == {("l1", False): 3}
    with pytest.raises(TensorUnavailableForStep, match="only statistics of 'other'"):
        trial.tensor("other").value(0)


def test_schedules_follow_the_mode_step_and_gradients_skip_evaluation(out_dir):
    schedule = {
        modes.TRAIN: SaveConfigMode(save_interval=2),
        modes.EVAL: SaveConfigMode(save_interval=3, start_step=1),
    }
    with tevent.Hook(out_dir, save_config=schedule) as hook:
        for mode in [modes.TRAIN] * 3 + [modes.EVAL] * 4 + [modes.TRAIN] * 2:
            hook.set_mode(mode)
            hook.begin_step()
            hook.save_tensor("x", hook.step)
            hook.save_tensor("g", hook.step, "gradients")
    assert hook.mode_steps == {modes.TRAIN: 4, modes.EVAL: 3, modes.PREDICT: -1, modes.GLOBAL: 8}
    trial = tevent.create_trial(out_dir)
    assert (trial.steps(modes.TRAIN), trial.steps(modes.EVAL)) == ([0, 2, 4], [3])
    assert trial.tensor("x").value(4, modes.TRAIN) == 8
    assert (trial.tensor("x").steps(), trial.tensor("g").steps()) == ([0, 2, 6, 8], [0, 2, 8])


def test_d3_a_step_keeps_the_mode_that_it_began_in(out_dir):
    with every_step(out_dir) as hook:
        hook.set_mode(modes.TRAIN)
        hook.begin_step()
        hook.set_mode(modes.EVAL)
        hook.save_tensor("g", 1, "gradients")
    assert tevent.create_trial(out_dir).mode_modestep(0) == (modes.TRAIN, 0)


def test_d14_a_misspelt_collection_raises_at_the_first_step(out_dir):
    hook = tevent.Hook(out_dir, include_collections=["wieghts"])
    with pytest.raises(InvalidCollectionConfiguration, match="'wieghts'.*did you mean 'weights'"):
        hook.begin_step()
    hook.get_collection("wieghts").include("x")
    record_steps(hook, 1)
    assert kept_steps(out_dir) == [0]


def test_d14_a_bare_string_is_one_name_and_lists_may_nest(tmp_path):
    assert tevent.Hook(tmp_path / "a", include_collections="weights").include_collections == [
        "weights",
        "losses",
    ]
    nested = tevent.Hook(tmp_path / "b", include_collections=[["weights"], "biases"])
    assert nested.include_collections == ["weights", "biases", "losses"]


def test_d14_late_edits_apply_and_reach_the_reader(out_dir):
    with pytest.warns(TeventWarning, match="'weights' was due"):
        hook = record_steps(every_step(out_dir, include_collections="weights"), 2)
    trial = tevent.create_trial(out_dir)
    assert trial.tensor_names(collection="weights") == []
    hook.get_collection("weights").include_regex.append("^x$")
    hook.get_collection("weights").save_config = SaveConfig(save_interval=3)
    record_steps(hook, 3)
    hook.get_collection("weights").save_config.save_interval = 1
    record_steps(hook, 2).close()
    assert trial.steps() == [0, 1, 3, 5, 6]
    assert trial.tensor_names(collection="weights") == ["x"]


def test_d14_a_misspelt_collection_later_on_warns(out_dir):
    hook = record_steps(every_step(out_dir), 1)
    hook.get_collection("gradeints").save_config = SaveConfig(save_interval=5)
    with pytest.warns(TeventWarning, match="'gradeints'.*did you mean 'gradients'"):
        hook.begin_step()


def test_a_regex_that_matches_nothing_warns_once(out_dir):
    with pytest.warns(TeventWarning, match=r"no tensor has matched \['relu'\]") as caught:
        record_steps(every_step(out_dir, include_collections=tevent.Collection("act", "relu")), 4)
    assert len(caught) == 1


def test_d15_a_mode_that_the_schedule_lacks_takes_the_default(out_dir):
    hook = tevent.Hook(out_dir, save_config={modes.TRAIN: SaveConfigMode(save_interval=1)})
    hook.set_mode(modes.EVAL)
    record_steps(hook, 502).close()
    assert tevent.create_trial(out_dir).steps(modes.EVAL) == [0, 500]


def test_histogram_and_digest_need_no_kept_values(out_dir):
    with every_step(out_dir, reduction_config=ReductionConfig(histogram=True, digest=True)) as hook:
        hook.save_tensors({"a": [np.array([0, 1, 1.5, -4, np.nan])] * 2, "b": np.ones(5)})
    first, second, other = tevent.create_trial(out_dir).events().to_pylist()
    assert dict(first["histogram"]) == {0: 1, 1075: 2, -1077: 1}
    assert first["digest"] == second["digest"] != other["digest"]
    assert first["data"] is None


def test_get_collection_can_refuse_to_create(out_dir):
    with pytest.raises(SMDebugError, match="did you mean 'biases'"):
        tevent.Hook(out_dir).get_collection("bias", create=False)


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["SMDEBUG_CONFIG_FILE_PATH", "TEVENT_CONFIG_FILE_PATH"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_d16_a_hook_from_sagemaker_json(tmp_path, out_dir, monkeypatch, variable, encoding):
    parameters = {"include_regex": "x{1,2}", "save_steps": [1], "reductions": "abs_max"}
    document = {
        "LocalPath": str(out_dir),
        "HookParameters": {"save_interval": " 3 ", "save_raw_tensor": "True"},
        "CollectionConfigurations": [{"CollectionName": "own", "CollectionParameters": parameters}],
    }
    path = tmp_path / "hook.json"
    path.write_bytes(json.dumps(document, indent=1).replace("\n", "\r\n").encode(encoding))
    monkeypatch.setenv(variable, str(path))
    record_steps(tevent.Hook.create_from_json_file(), 5).close()
    tensor = tevent.create_trial(out_dir).tensor("x")
    assert (tensor.steps(), kept_steps(out_dir)) == ([0, 1, 3], [])
    assert tensor.reduction_values(3) == {("max", True): 3}


def test_dry_run_stores_the_collections_and_no_rows(out_dir):
    with record_steps(every_step(out_dir, dry_run=True), 2) as hook:
        hook.save_scalar("loss", 1.0)
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.tensor_names()) == ("finished", [])
    assert "weights" in trial.collections()


def test_an_unrelated_include_regex_leaves_other_collections_their_settings(out_dir):
    hook = every_step(out_dir, include_collections="weights", include_regex="^other$")
    hook.get_collection("weights").reduction_config = ReductionConfig()
    for _ in range(2):
        hook.begin_step()
        hook.save_tensors({"weight": np.ones(3), "other": np.ones(3)})
    assert (kept_steps(out_dir, "weight"), kept_steps(out_dir, "other")) == ([], [0, 1])


def test_a_built_in_collection_that_was_asked_for_and_holds_nothing_warns(out_dir):
    with pytest.warns(TeventWarning, match="'biases' was due"):
        record_steps(every_step(out_dir, include_collections="biases"), 2)


def test_a_run_that_ends_empty_warns(tmp_path):
    hook = tevent.Hook(tmp_path / "a", save_config=SaveConfig(start_step=100))
    with pytest.warns(TeventWarning, match="is empty: in 3 steps"):
        record_steps(hook, 3).close()
    with pytest.warns(TeventWarning, match="did you mean 'weights'"):
        tevent.Hook(tmp_path / "b", include_collections="wieghts").close()


def test_hooks_that_share_objects_each_follow_their_edits(tmp_path):
    config = SaveConfig(save_interval=1)
    hooks = [record_steps(tevent.Hook(tmp_path / n, save_config=config), 2) for n in "ab"]
    for interval in (2, 1):
        config.save_interval = interval
        for hook in hooks:
            record_steps(hook, 2)
    for hook in hooks:
        hook.close()
    assert kept_steps(tmp_path / "a") == kept_steps(tmp_path / "b") == [0, 1, 2, 4, 5]


def test_an_edit_applies_at_once_to_what_is_saved_by_name(out_dir):
    with tevent.Hook(out_dir, save_config=SaveConfig(end_step=0)) as hook:
        hook.begin_step()
        hook.save_tensor("before", 1)
        hook.save_config.get_save_config(modes.GLOBAL).save_steps.append(0)
        hook.save_tensor("after", 1)
    assert tevent.create_trial(out_dir).tensor_names() == ["after"]


def test_a_bad_edit_in_place_raises_at_the_next_step_and_costs_no_rows(out_dir):
    hook = record_steps(every_step(out_dir), 2)
    hook.get_collection("weights").include_regex.append("(")
    with pytest.raises(SMDebugError, match="not a valid regex"):
        hook.begin_step()
    with pytest.warns(TeventWarning, match="not a valid regex"):
        hook.close()
    assert kept_steps(out_dir) == [0, 1]
