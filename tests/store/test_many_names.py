"""A script that saves under a new name at each step."""

import json

import pytest

import tevent
from tests.runs import every_step
from tevent.exceptions import TeventWarning


def save_fresh_names(hook, steps):
    for _ in range(steps):
        hook.begin_step()
        hook.save_tensor(f"sample/{hook.step}", 1.0, "inputs" if hook.step % 2 else "default")
        hook.flush()


def members(trial, collection):
    names = trial.tensor_names(collection=collection)
    return sorted(int(name.removeprefix("sample/")) for name in names)


@pytest.mark.slow
def test_each_name_is_stored_a_few_times_and_a_follower_sees_all(out_dir):
    with every_step(out_dir) as hook:
        save_fresh_names(hook, 1)
        trial = tevent.create_trial(out_dir)
        for steps in range(2, 41):
            if steps == 25:  # an edit, after which all is stored anew
                hook.get_collection("inputs").include("^sample/0$")
            save_fresh_names(hook, 1)
            assert members(trial, "default") == list(range(0, steps, 2))
            assert members(trial, "inputs") == [0] * (steps >= 25) + list(range(1, steps, 2))
    assert members(tevent.create_trial(out_dir), "inputs") == [0, *range(1, 40, 2)]
    records = [json.loads(file.read_text()) for file in out_dir.glob("meta/collections/*")]
    assert sum(len(c["tensor_names"]) for r in records for c in r["collections"]) < 4 * 40
    assert tevent.verify(out_dir).problems == []


def test_a_missing_revision_is_reported_and_costs_only_the_names_up_to_it(out_dir):
    with every_step(out_dir) as hook:
        hook.get_collection("inputs")
        save_fresh_names(hook, 7)
    [file] = out_dir.glob("meta/collections/*-4.json")
    file.unlink()
    assert any(file.name in problem for problem in tevent.verify(out_dir).problems)
    with pytest.warns(TeventWarning, match=f"collections are lost with .*{file.name}"):
        assert members(tevent.create_trial(out_dir), "default") == [4, 6]
