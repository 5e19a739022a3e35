"""Builds the hook of a golden file, and describes a run in that file's terms."""

import json
import os
from pathlib import Path

import tevent
from tevent.exceptions import TensorUnavailableForStep

FOLDER = Path(__file__).parent
COMPARED = ("modes", "steps", "tensors", "collections")


def names(framework):
    return sorted(path.stem for path in FOLDER.glob(f"{framework}_*.json"))


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def _save_config(fields):
    if not set(fields) & {"TRAIN", "EVAL"}:
        return tevent.SaveConfig(**fields)
    by_mode = {tevent.modes[mode]: tevent.SaveConfigMode(**own) for mode, own in fields.items()}
    return tevent.SaveConfig(by_mode)


def _objects(settings):
    builders = {
        "save_config": _save_config,
        "reduction_config": lambda fields: tevent.ReductionConfig(**fields),
    }
    return {key: builders[key](v) if key in builders else v for key, v in settings.items()}


def build_hook(hook_class, config, out_dir):
    if "json" in config:
        path = Path(f"{out_dir}.json")
        path.write_text(json.dumps({**config["json"], "LocalPath": str(out_dir)}))
        os.environ["SMDEBUG_CONFIG_FILE_PATH"] = str(path)
        return hook_class.create_from_json_file()
    hook = hook_class(out_dir, **_objects(config["hook"]))
    for name, edits in config["collections"].items():
        collection = hook.get_collection(name)
        for key, value in _objects(edits).items():
            if key == "include":
                collection.include(value)
            else:
                setattr(collection, key, value)
    return hook


def _describe_tensor(tensor):
    shapes, reductions = set(), set()
    for step in tensor.steps():
        reductions |= set(tensor.reduction_values(step))
        try:
            shapes.add(tensor.value(step).shape)
        except TensorUnavailableForStep as error:
            assert error.has_reductions
        else:
            assert tensor.shape(step) in shapes
    assert len(shapes) <= 1
    return {
        "steps": tensor.steps(),
        "raw": bool(shapes),
        "shape": list(*shapes) if shapes else None,
        "reductions": [list(pair) for pair in sorted(reductions)],
    }


def expected(golden):
    """smdebug lists no modes for a script that set none, where tevent finds that it trains."""
    compared = {key: golden[key] for key in COMPARED}
    if golden["modes"]:
        return compared
    steps = golden["steps"]["GLOBAL"]
    return {**compared, "modes": ["TRAIN"], "steps": {"GLOBAL": steps, "TRAIN": steps}}


def describe(trial):
    return {
        "modes": sorted(mode.name for mode in trial.modes()),
        "steps": {mode.name: trial.steps(mode) for mode in tevent.modes if trial.steps(mode)},
        "tensors": {name: _describe_tensor(trial.tensor(name)) for name in trial.tensor_names()},
        "collections": {name: trial.tensor_names(collection=name) for name in trial.collections()},
    }
