import inspect
import json
import re

import pytest
import yaml

import tevent
from tests.conftest import ROOT
from tests.in_process import run_page
from tevent import Collection, Hook, ReductionConfig, SaveConfig, SaveConfigMode, modes
from tevent.config._document import read_config
from tevent.exceptions import SMDebugTypeError, SMDebugValueError

DOCUMENT = {
    "save_config": {"save_interval": 4, "end_step": 90, "EVAL": {"save_interval": 2}},
    "reduction_config": {"abs_reductions": ["max"], "norms": "l1, l2"},
    "include_collections": ["weights"],
    "collections": {
        "biases": None,
        "größen": {
            "include_regex": [r"relu\d{1,2}"],
            "tensor_names": ["x"],
            "save_config": {"train": {"save_steps": [3]}},
            "reduction_config": {"histogram": True},
        },
    },
}


@pytest.fixture
def read_yaml(tmp_path):
    def read(content):
        path = tmp_path / "hook.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(path).arguments

    return read


@pytest.mark.parametrize("form", ["dict", "json", "yaml"])
def test_each_form_builds_the_same_hook(form, tmp_path, out_dir):
    source = tmp_path / f"hook.{form}"
    source.write_text((json.dumps if form == "json" else yaml.safe_dump)(DOCUMENT))
    hook = Hook.from_config(DOCUMENT if form == "dict" else source, out_dir=out_dir)

    schedule = SaveConfig(save_interval=4, end_step=90)
    schedule.get_save_config(modes.EVAL).save_interval = 2
    assert hook.save_config == schedule
    assert hook.reduction_config == ReductionConfig(abs_reductions="max", norms=["l1", "l2"])
    assert hook.include_collections == ["weights", "biases", "größen", "losses"]
    assert hook.get_collection("größen") == Collection(
        "größen",
        [r"relu\d{1,2}"],
        ["x"],
        ReductionConfig(histogram=True),
        {modes.TRAIN: SaveConfigMode(save_steps=[3])},
    )
    assert hook.get_collection("biases").matches("fc.bias")


def test_every_argument_of_the_constructor_is_a_key():
    names = inspect.signature(Hook).parameters
    assert read_config(dict.fromkeys(names)).arguments == {"include_collections": []}


def test_a_dict_may_hold_the_objects():
    objects = {
        "save_config": SaveConfig(save_interval=3),
        "reduction_config": ReductionConfig(),
        "include_collections": [Collection("own", "x")],
    }
    assert read_config(objects).arguments == objects
    by_mode = {modes.EVAL: SaveConfigMode(7)}
    assert read_config({"save_config": by_mode}).arguments["save_config"] == SaveConfig(by_mode)


def test_overrides_replace_or_reach_inside_and_leave_the_source_alone():
    before = json.dumps(DOCUMENT)
    overrides = {
        "save_config.eval.start_step": "1e2",
        "reduction_config": None,
        "include_collections": "gradients,all",
        "fsync": "True",
    }
    arguments = read_config(DOCUMENT, overrides).arguments
    assert arguments.pop("save_config").get_save_config(modes.EVAL) == SaveConfigMode(2, 100, 90)
    names = ["gradients", "all", "biases", "größen"]
    assert arguments == {"include_collections": names, "fsync": True}
    assert json.dumps(DOCUMENT) == before


def test_a_command_line_can_unset_a_key():
    document = {"tensorboard_dir": "boards", "reduction_config": {}}
    settings = read_config(document, {"tensorboard_dir": "null", "reduction_config": "None"})
    assert settings.arguments == {"include_collections": []}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("save_al: true", "unknown key 'save_al'; did you mean 'save_all'"),
        ("save_interval: 5", "'save_interval'; it belongs in save_config"),
        ("LocalPath: runs", "create_from_json_file"),
        ("save_config: {trian: {}}", "save_config: unknown key 'trian'; did you mean 'train'"),
        ("save_config: {eval: {save_interval: 0}}", "save_config: eval: save_interval must be"),
        ("save_config: 5", "save_config must be a dict"),
        ("save_config: {resume: true}", "it belongs at the top level"),
        ("collections: {a: {reduction_config: {norms: l3}}}", "collections.a: reduction_config: "),
        ("collections: {a: {include_regex: '('}}", "collections.a: .*\\("),
        ("fsync: true\nresume: true\nfsync: false", "'fsync' appears twice.*line 3"),
        ("save_config:\n\tsave_interval: 5", r"\\t' that cannot start.*line 2, column 1"),
        ('include_regex: "relu\\d"', "unknown escape.*line 1"),
        ("out_dir: !!python/name:os.sep", "python/name.*line 1"),
        ("fsync:\N{NO-BREAK SPACE}true\nresume: true", "not allowed here.*line 2"),
        ("# nothing", "holds nothing"),
        ("out_dir: größe".encode("latin-1"), "#x00f6.*position 11"),
    ],
)
def test_a_mistake_is_named_with_its_file(read_yaml, text, message):
    with pytest.raises(SMDebugValueError, match=f"hook.yaml.*{message}"):
        read_yaml(text)


def test_bad_sources_and_overrides_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.yaml"):
        read_config(tmp_path / "absent.yaml")
    with pytest.raises(SMDebugTypeError, match="a file's path or a dict, not None"):
        read_config(None)
    with pytest.raises(SMDebugValueError, match="cannot override fsync.x: True has no keys"):
        read_config({"fsync": True}, {"fsync.x": 1})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_people_mean_it(read_yaml, encoding):
    text = """
        out_dir: 2026-01-31
        max_buffer_bytes: 1_000_000
        save_config:
          train: &often {save_interval: 010, end_step: 1e4}
          eval: {<<: *often, end_step: 5}
        rules: [{name: Größe, threshold: 1e-3, patience: 5, only_nan: no, window: 1:30}]
    """
    arguments = read_yaml(text.replace("\n", "\r\n").encode(encoding))
    assert (arguments["out_dir"], arguments["max_buffer_bytes"]) == ("2026-01-31", 10**6)
    assert arguments["save_config"] == SaveConfig(
        {
            modes.TRAIN: SaveConfigMode(10, end_step=10**4),
            modes.EVAL: SaveConfigMode(10, end_step=5),
        }
    )
    rule = {"name": "Größe", "threshold": 0.001, "patience": 5, "only_nan": False, "window": "1:30"}
    assert arguments["rules"] == [rule]
    assert yaml.safe_load("1e-3") == "1e-3", "other users of PyYAML are left alone"


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("config-files.md")
    page = (ROOT / "docs/config-files.md").read_text()
    (tmp_path / "hook.yml").write_text(re.search("```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert tevent.Hook.from_config("hook.yml").get_collection("activations").matches("relu2_output")
