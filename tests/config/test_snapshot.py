import copy
import pickle

import pytest

from tevent.config._collection import Collection, CollectionManager
from tevent.config._modes import ModeKeys
from tevent.config._reductions import ReductionConfig
from tevent.config._schedule import SaveConfig, SaveConfigMode
from tevent.config._snapshot import WatchedList, clock
from tevent.exceptions import SMDebugError


def build_manager():
    collection = Collection(
        "c", ["b", "a"], ["x"], ReductionConfig("max"), SaveConfig(save_steps=[1])
    )
    return CollectionManager({"c": collection})


@pytest.fixture(
    params=[lambda built: built, copy.deepcopy, lambda built: pickle.loads(pickle.dumps(built))],
    ids=["built", "copied", "unpickled"],
)
def scope(request):
    """The names that the statements below use."""
    manager = request.param(build_manager())
    assert manager == build_manager()
    c = manager.get("c")
    return {
        "manager": manager,
        "c": c,
        "r": c.reduction_config,
        "s": c.save_config,
        "m": c.save_config.get_save_config(ModeKeys.TRAIN),
        "patterns": c.include_regex,
        "names": c.tensor_names,
        "by_name": manager.collections,
        "new": Collection("new"),
        "TRAIN": ModeKeys.TRAIN,
        "SaveConfigMode": SaveConfigMode,
    }


@pytest.mark.parametrize(
    "statement",
    [
        "c.name = 'd'",
        "c.include('z')",
        "c.include_regex = 'z'",
        "c.add_tensor_name('z')",
        "c.remove_tensor_name('x')",
        "c.add_module_tensors(object())",
        "c.save_config = None",
        "c.reduction_config = None",
        "c.save_histogram = False",
        "r.histogram = True",
        "r.abs_norms.append('l1')",
        "s.save_interval = 2",
        "s.save_steps.append(2)",
        "s.set_save_config(TRAIN, SaveConfigMode())",
        "del s.mode_save_configs[TRAIN]",
        "m.end_step = 2",
        "m.save_steps.append(2)",
        "manager.get('new')",
        "manager.add(new)",
        "manager.collections = {}",
        "patterns.append('z')",
        "patterns.extend(['z'])",
        "patterns.insert(0, 'z')",
        "patterns[0] = 'z'",
        "patterns[:] = ['z']",
        "patterns += ['z']",
        "patterns *= 2",
        "patterns.clear()",
        "patterns.pop()",
        "patterns.remove('a')",
        "patterns.reverse()",
        "patterns.sort(key=str)",
        "del patterns[0]",
        "names.add('z')",
        "names.update(['z'])",
        "names.discard('x')",
        "names.remove('x')",
        "names.pop()",
        "names.clear()",
        "names.difference_update(['x'])",
        "names.intersection_update([])",
        "names.symmetric_difference_update(['z'])",
        "names |= {'z'}",
        "names &= {'z'}",
        "names -= {'x'}",
        "names ^= {'z'}",
        "by_name['new'] = new",
        "by_name.update(new=new)",
        "by_name.setdefault('new', new)",
        "by_name |= {'new': new}",
        "by_name.pop('c')",
        "by_name.popitem()",
        "by_name.clear()",
    ],
)
def test_d14_every_edit_moves_the_clock(scope, statement):
    before = clock.count
    exec(statement, scope)
    assert clock.count > before


@pytest.mark.parametrize(
    "statement",
    [
        "patterns.append('(')",
        "patterns.extend(['z', '('])",
        "patterns.insert(0, 5)",
        "patterns[0] = '('",
        "patterns[:] = ['(']",
        "patterns += ['(']",
        "names.add(5)",
        "names.update([5])",
        "names |= {5}",
        "names ^= {5}",
        "m.save_steps.append(-1)",
        "s.save_steps.append(-1)",
        "r.norms.append('max')",
        "s.mode_save_configs['train'] = SaveConfigMode()",
        "by_name['new'] = 'new'",
        "by_name.update(new=5)",
        "by_name.setdefault('new')",
        "by_name |= {5: new}",
    ],
)
def test_edits_in_place_are_checked(scope, statement):
    with pytest.raises(SMDebugError):
        exec(statement, scope)
    assert scope["manager"] == build_manager()


def test_building_copying_and_reading_are_not_edits():
    before = clock.count
    manager = pickle.loads(pickle.dumps(copy.deepcopy(build_manager())))
    collection = Collection.from_json(manager.get("c").to_json())
    collection.matches("a")
    collection.include("a")
    collection.add_tensor_name("x")
    collection.save_config.filled_from(SaveConfig()).should_save_step(ModeKeys.TRAIN, 1)
    assert collection.save_config.save_steps == [1]
    assert clock.count == before


def test_d14_a_bare_string_is_one_item():
    names = WatchedList("weights")
    names += "biases"
    names.extend("losses")
    assert names == ["weights", "biases", "losses"]
