import re

import pytest

from tevent.config._collection import CollectionManager
from tevent.config._modes import ModeKeys
from tevent.config._reductions import ReductionConfig
from tevent.config._sagemaker import parse_hook_settings
from tevent.config._schedule import SaveConfig, SaveConfigMode
from tevent.exceptions import SMDebugValueError, TeventWarning


def document(hook=None, *entries):
    """Each entry is a further listing of the collection "c"."""
    listed = [{"CollectionName": "c", "CollectionParameters": entry} for entry in entries]
    return {"HookParameters": hook, "CollectionConfigurations": listed}


def arguments(hook, default_values=None):
    return parse_hook_settings(document(hook), "hook.json", default_values).arguments


def collection(hook, *entries):
    manager = CollectionManager()
    parse_hook_settings(document(hook, *entries), "hook.json").apply_to(manager)
    return manager.get("c", create=False)


@pytest.mark.parametrize(
    "empty",
    [
        {},
        {"LocalPath": None, "HookParameters": None, "CollectionConfigurations": None},
        {"HookParameters": {"save_interval": None, "reductions": None, "fsync": None}},
        {"S3Path": "s3://bucket/a", "S3OutputPath": "s3://bucket/b"},
    ],
)
def test_defaults(empty):
    assert parse_hook_settings(empty, "hook.json").arguments == {
        "out_dir": "/opt/ml/output/tensors",
        "save_config": SaveConfig(),
        "reduction_config": None,
        "include_regex": None,
        "include_collections": [],
        "save_all": False,
        "include_workers": "one",
        "dry_run": False,
        "export_tensorboard": False,
        "tensorboard_dir": None,
    }


@pytest.mark.parametrize("key", ["save_all", "dry_run", "export_tensorboard", "resume", "fsync"])
@pytest.mark.parametrize(
    ("expected", "spellings"),
    [(True, [True, "true", "True", " TRUE ", 1, "1"]), (False, [False, " false ", "False", 0])],
)
def test_d16_flags_in_any_spelling(key, expected, spellings):
    for spelling in spellings:
        assert arguments({key: spelling})[key] is expected


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("include_regex", "a{1,2}, b", ["a{1,2}", "b"]),
        ("include_regex", ["a,b", " c ", ""], ["a,b", "c"]),
        ("include_workers", " All ", "all"),
        ("tensorboard_dir", "boards", "boards"),
        ("tensorboard_dir", "", None),
        ("on_error", "raise", "raise"),
        ("flush_seconds", " 0.5 ", 0.5),
        ("max_buffer_bytes", "1e6", 1_000_000),
        ("compression", "ZSTD", "zstd"),
        ("compression", "none", None),
    ],
)
def test_d16_values_as_strings_or_lists(key, value, expected):
    assert arguments({key: value})[key] == expected


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        *[({"save_interval": five}, SaveConfig(save_interval=5)) for five in (5, " 5 ", "5.0")],
        *[
            ({"save_steps": s}, SaveConfig(save_steps=[1, 2]))
            for s in ("1, 2", [1, 2], ["1", " 2"])
        ],
        ({"save_steps": 3}, SaveConfig(save_steps=[3])),
        ({"save_steps": "", "end_step": "0"}, SaveConfig(end_step=0)),
    ],
)
def test_d16_schedules(parameters, expected):
    assert arguments(parameters)["save_config"] == expected
    assert collection({}, parameters).save_config == expected


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"reductions": "min,abs_max"}, ReductionConfig("min", "max")),
        ({"reductions": ["l1", " abs_l2_norm"]}, ReductionConfig(norms="l1", abs_norms="l2")),
        ({"reductions": ""}, ReductionConfig()),
        ({"save_raw_tensor": "true"}, ReductionConfig(save_raw_tensor=True)),
        ({"save_raw_tensor": "false"}, ReductionConfig()),
        ({"save_shape": "True"}, ReductionConfig(save_shape=True)),
        ({"histogram": True, "digest": "true"}, ReductionConfig(histogram=True, digest=True)),
        ({"save_shape": "false", "histogram": False}, None),
    ],
)
def test_d16_each_reduction_key_is_honoured_alone(parameters, expected):
    assert arguments(parameters)["reduction_config"] == expected
    assert collection({}, parameters).reduction_config == expected


def test_schedule_fields_inherit_one_by_one():
    hook = {"save_interval": 2, "eval.save_interval": 3, "train.start_step": 4, "end_step": 50}
    own = {"start_step": 5, "predict.start_step": 6, "global.save_steps": "7"}
    assert collection(hook, own).save_config.mode_save_configs == {
        ModeKeys.TRAIN: SaveConfigMode(2, 5, 50),
        ModeKeys.EVAL: SaveConfigMode(3, 5, 50),
        ModeKeys.PREDICT: SaveConfigMode(2, 6, 50),
        ModeKeys.GLOBAL: SaveConfigMode(2, 5, 50, [7]),
    }


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([None], None),
        ([{"reductions": "min"}], ReductionConfig("min")),
        ([{"histogram": False}], ReductionConfig("max")),
        ([{"reductions": "min"}, {}], ReductionConfig("min")),
        ([{"reductions": "min"}, {"reductions": "sum"}], ReductionConfig("sum")),
    ],
)
def test_reductions_are_inherited_or_replaced_whole(entries, expected):
    hook = {"reductions": "max", "histogram": True}
    assert collection(hook, *entries).reduction_config == expected


def test_collection_listed_twice():
    first = {"include_regex": "a", "save_interval": 9, "save_histogram": "false"}
    twice = collection({"end_step": 7}, first, {"include_regex": "b", "start_step": 1})
    assert twice.include_regex == ["a", "b"]
    assert twice.save_config == SaveConfig(start_step=1, end_step=7)
    assert twice.save_histogram is False
    assert collection({}, first, None).save_config is None
    settings = parse_hook_settings(document({}, first, None), "hook.json")
    assert settings.arguments["include_collections"] == ["c"]


def test_built_in_collection_keeps_its_regex_and_managers_share_nothing():
    parameters = {"include_regex": "kernel", "save_interval": 2}
    entry = {"CollectionName": " weights ", "CollectionParameters": parameters}
    settings = parse_hook_settings({"CollectionConfigurations": entry}, "hook.json")
    one, other = CollectionManager(), CollectionManager()
    settings.apply_to(one)
    settings.apply_to(other)
    one.get("weights").save_config.save_interval = 3
    assert other.get("weights").save_config.save_interval == 2
    assert all(map(other.get("weights").matches, ["kernel", "weight"]))


def test_default_values_are_weakest():
    defaults = {"train.save_interval": 9, "start_step": 1, "save_all": True, "dry_run": True}
    given = arguments({"save_interval": 2, "dry_run": "false"}, defaults)
    assert given["save_config"] == SaveConfig(save_interval=2, start_step=1)
    assert (given["save_all"], given["dry_run"]) == (True, False)


@pytest.mark.parametrize(
    ("doc", "message"),
    [
        ({"localpath": "x"}, "'localpath' is ignored; did you mean 'LocalPath'?"),
        ({"save_all": True}, "'save_all' is ignored; it belongs in HookParameters"),
        (document({"save_intervall": 1}), "did you mean 'save_interval'?"),
        (document({"trian.end_step": 1}), "did you mean 'train.end_step'?"),
        (document({}, {"reduction": "max"}), "collection 'c': unknown key 'reduction'"),
        (document({}, {"save_all": True}), "it belongs in HookParameters"),
        (
            {"CollectionConfigurations": [{"CollectionName": "c", "include_regex": "a"}]},
            "it belongs in CollectionParameters",
        ),
    ],
)
def test_unknown_keys_warn(doc, message):
    with pytest.warns(TeventWarning, match=f"^hook.json: .*{re.escape(message)}"):
        parse_hook_settings(doc, "hook.json")


@pytest.mark.parametrize(
    ("doc", "message"),
    [
        (document({"eval.save_interval": "0"}), "HookParameters: eval.save_interval.*not '0'"),
        (document({"save_steps": "1,x"}), "save_steps.*not 'x'"),
        (document({"save_all": "ture"}), "save_all cannot be 'ture'; did you mean 'true'"),
        (document({"include_workers": "al"}), "include_workers.*'al'; did you mean 'all'"),
        (document({"on_error": "ignore"}), "on_error.*'ignore'; valid: warn, raise"),
        (document({"compression": "zst"}), "compression.*did you mean 'zstd'"),
        (document({"flush_seconds": "-1"}), "flush_seconds.*'-1'"),
        (document({}, {"reductions": "abs_mx"}), "'c': reductions.*'abs_mx'.*mean 'abs_max'"),
        (document({}, {"include_regex": "a,*b"}), r"'c': include_regex: '\*b'.*not globs"),
        (document({}, {"include_regex": 5}), "include_regex.*not 5"),
        (document([1]), "HookParameters must be"),
        (document({}, "x"), "CollectionParameters must be"),
        ({"LocalPath": ""}, "LocalPath must be"),
        ({"CollectionConfigurations": "weights"}, "must be a list, not 'weights'"),
        ({"CollectionConfigurations": ["weights"]}, r"\[0\] must be a dict"),
        ({"CollectionConfigurations": [{}]}, r"\[0\] has no CollectionName"),
    ],
)
def test_bad_values_are_named_with_file_and_key(doc, message):
    with pytest.raises(SMDebugValueError, match=f"^hook.json: .*{message}"):
        parse_hook_settings(doc, "hook.json")
