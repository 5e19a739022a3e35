import copy
import json
import pickle
import threading

import pytest

from tevent.config._collection import (
    BUILT_IN_COLLECTIONS,
    Collection,
    CollectionManager,
)
from tevent.config._modes import ModeKeys
from tevent.config._reductions import ReductionConfig
from tevent.config._schedule import SaveConfig, SaveConfigMode
from tevent.exceptions import SMDebugTypeError, SMDebugValueError


def memberships(name):
    collections = CollectionManager().get_collections()
    return [collection.name for collection in collections.values() if collection.matches(name)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Net_fc1.weight", ["weights"]),
        ("conv0_bias", ["biases"]),
        ("gradient/conv0_weight", ["gradients"]),
        ("CrossEntropyLoss_output_0", ["losses"]),
        ("train_loss_output_0", ["losses"]),
        ("loss_fn_output_0", ["losses"]),
        ("CrossEntropyLoss_input_0", []),
        ("loss1_output_0", []),
    ],
)
def test_built_in_collections(name, expected):
    assert memberships(name) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("x_rel_y", True), ("RELU", False), ("a.b,c", True), ("aXb,c", False), ("a.b,cd", False)],
)
def test_regexes_search_and_names_are_exact(name, expected):
    assert Collection("c", "relu*", "a.b,c").matches(name) is expected


def test_editing_methods():
    collection = Collection("c")
    collection.include("a")
    collection.include(["a", "b"])
    collection.add_tensor_name("x")
    collection.add_tensor_name("y")
    collection.remove_tensor_name("x")
    collection.remove_tensor_name("absent")
    with pytest.raises(SMDebugValueError):
        collection.include(["c", "("])
    assert collection == Collection("c", ["a", "b"], {"y"})
    assert collection.has_tensor_name("y")


def test_save_config_may_be_a_mode_dict():
    by_mode = {ModeKeys.EVAL: SaveConfigMode(2)}
    assert Collection("c", save_config=by_mode).save_config == SaveConfig(by_mode)


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("name", 5, SMDebugTypeError),
        ("name", "", SMDebugValueError),
        ("include_regex", 5, SMDebugTypeError),
        ("include_regex", "*weight", SMDebugValueError),
        ("tensor_names", [5], SMDebugTypeError),
        ("reduction_config", {"reductions": "max"}, SMDebugTypeError),
        ("save_config", 5, SMDebugTypeError),
        ("save_histogram", "maybe", SMDebugValueError),
    ],
)
def test_bad_values(field, value, error):
    with pytest.raises(error):
        Collection(**{"name": "c", field: value})
    with pytest.raises(error):
        setattr(Collection("c"), field, value)


def test_layers_are_referred_to_and_never_stored():
    layer = threading.Lock()  # can be neither pickled nor copied
    collection = Collection("c")
    collection.add_block_tensors(layer)
    collection.add_module_tensors(layer, inputs=True, outputs=False)
    assert collection.layers == ((layer, False, True), (layer, True, False))
    assert copy.deepcopy(collection).layers == collection.layers
    assert pickle.loads(pickle.dumps(collection)).layers == ()
    assert collection.to_json() == Collection("c").to_json()


def test_stored_form_is_stable():
    collection = Collection(
        "c",
        "a",
        ["y", "x"],
        ReductionConfig("min", abs_norms="l2", digest=True),
        {ModeKeys.EVAL: SaveConfigMode(2, save_steps=[5])},
    )
    stored = {
        "name": "c",
        "include_regex": ["a"],
        "tensor_names": ["x", "y"],
        "reduction_config": {
            "reductions": ["min", "abs_l2"],
            "save_raw_tensor": False,
            "save_shape": False,
            "histogram": False,
            "digest": True,
        },
        "save_config": {
            "EVAL": {"save_interval": 2, "start_step": 0, "end_step": None, "save_steps": [5]}
        },
        "save_histogram": True,
    }
    assert json.loads(collection.to_json()) == stored
    assert Collection.from_dict({**stored, "added_later": 1}) == collection


@pytest.mark.parametrize("text", ["a,b", " a ", "\"'", "a\nb", "权重", "../x", "\udcff", r"a\d"])
def test_any_text_round_trips(text):
    collection = Collection(text, [text], [text], ReductionConfig(), SaveConfig({}))
    restored = Collection.from_json(collection.to_json().encode())
    assert restored == collection
    assert (restored.name, restored.include_regex, restored.tensor_names) == (text, [text], {text})


def test_manager_starts_with_the_built_in_collections():
    names = ["weights", "biases", "gradients", "losses", "default", "all"]
    assert list(CollectionManager().collections) == list(BUILT_IN_COLLECTIONS) == names
    assert CollectionManager(create_default=False).collections == {}
    own = Collection("weights", "kernel")
    assert CollectionManager({"weights": own}).get("weights") is own


def test_manager_creates_only_when_asked():
    manager = CollectionManager()
    with pytest.raises(SMDebugValueError, match="'wieghts'; did you mean 'weights'"):
        manager.get("wieghts", create=False)
    assert manager == CollectionManager()
    created = manager.get("new")
    manager.add("new")
    assert manager.get("new") is created
    replacement = Collection("new", "x")
    manager.add(replacement)
    assert manager.get("new", create=False) is replacement
    with pytest.raises(SMDebugTypeError):
        manager.add(5)


def test_create_collection_keeps_one_that_exists():
    manager = CollectionManager()
    created = manager.create_collection("new")
    assert manager.create_collection("new") is created is manager.get("new", create=False)
