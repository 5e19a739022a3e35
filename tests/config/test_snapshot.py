import copy
import pickle

import pytest

from tevent.config._collection import Collection, CollectionManager
from tevent.config._modes import ModeKeys
from tevent.config._reductions import ReductionConfig
from tevent.config._schedule import SaveConfig, SaveConfigMode, filled_from
from tevent.config._snapshot import Snapshot
from tevent.exceptions import SMDebugError, TeventWarning
from tevent.hook import Hook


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
        "m.save_steps[0] = 2",
        "m.save_steps.remove(1)",
        "del m.save_steps[:]",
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
def test_d14_every_edit_shows_in_each_earlier_snapshot(scope, statement):
    snapshots = [Snapshot(scope["manager"]) for _ in range(2)]
    assert not any(snapshot.has_changed() for snapshot in snapshots)
    exec(statement, scope)
    assert not Snapshot(scope["manager"]).has_changed()
    assert all(snapshot.has_changed() for snapshot in snapshots)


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
def test_edits_in_place_are_checked_by_the_next_snapshot(scope, statement):
    with pytest.raises(SMDebugError):
        exec(statement, scope)
        Snapshot(scope["manager"])


def test_a_snapshot_puts_what_was_added_in_place_into_its_plain_form(scope):
    norms, steps = scope["r"].norms, scope["m"].save_steps
    norms.append(" L1 ")
    steps.append("2")
    snapshot = Snapshot(scope["manager"])
    assert (norms, steps) == (["l1"], [1, 2])
    norms.clear()
    assert snapshot.has_changed()


def test_a_string_that_is_added_to_a_list_is_one_item(scope):
    c, r, m = scope["c"], scope["r"], scope["m"]
    c.include_regex += "relu"
    c.include_regex.extend("conv")
    r.norms += "l1"
    m.save_steps += "25"
    assert (c.include_regex, r.norms, m.save_steps) == (["b", "a", "relu", "conv"], ["l1"], [1, 25])


def test_a_misspelt_setting_is_reported(scope):
    with pytest.warns(TeventWarning, match="no setting 'include_regexp'.*mean 'include_regex'"):
        scope["c"].include_regexp = "relu"


@pytest.mark.parametrize("edit", ["m.save_steps = [3]", "m.save_steps.append(3)"])
def test_an_edit_to_a_mode_that_had_no_schedule_counts(edit):
    snapshot = Snapshot(config := SaveConfig({}))
    schedule = config.get_save_config(ModeKeys.EVAL)
    assert config.mode_save_configs == {}
    exec(edit, {"m": schedule})
    assert snapshot.has_changed() and config.should_save_step(ModeKeys.EVAL, 3)


def test_an_equal_replacement_hides_no_later_edit(scope):
    snapshot = Snapshot(scope["manager"])
    scope["manager"].add(replacement := copy.deepcopy(scope["c"]))
    replacement.add_module_tensors(object())
    assert snapshot.has_changed()


def test_copying_and_reading_are_not_edits():
    manager = build_manager()
    snapshot = Snapshot(manager)
    copy.deepcopy(manager).get("c").save_histogram = False
    collection = manager.get("c")
    collection.matches("a")
    collection.include("a")
    collection.add_tensor_name("x")
    filled_from(collection.save_config, SaveConfig()).save_interval = 2
    assert collection.save_config.should_save_step(ModeKeys.TRAIN, 1)
    assert collection.save_config.save_steps == [1]
    assert not snapshot.has_changed()


def test_a_subclass_may_hold_plain_containers_in_place_of_settings(out_dir):
    class Own(Collection):
        include_regex = tensor_names = None

    class OwnHook(Hook):
        include_collections = ()

    own = Own("own", ["^a$"], {"b"})
    own.include(["^a$", "^c$"])
    assert own.include_regex == ["^a$", "^c$"] and own.matches("c") and not own.matches("d")
    with OwnHook(out_dir, include_collections=[own], on_error="raise") as hook:
        hook.begin_step()
        hook.save_tensor("a", 1.0, "own")
        planner = hook.session.planner
        assert not planner.is_stale() and not planner.selection.holding("d")
        own.tensor_names.add("d")
        hook.begin_step()
        assert not planner.is_stale() and planner.selection.holding("d")
