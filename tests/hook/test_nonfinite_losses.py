"""The first non-finite loss is stored at any step, and no such loss has a mean."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import tevent
from tests.runs import every_step
from tevent.exceptions import StopTraining
from tevent.rules import ExplodingTensor


def train(hook, steps, bad, name="loss", collection="default", size=3):
    for _ in range(steps):
        hook.begin_step()
        values = np.ones(size, np.float32)
        values[-1] = np.nan if hook.step in bad else 1
        hook.save_tensor(name, values, collection)


def steps_of(out_dir, name="loss"):
    return tevent.create_trial(out_dir).tensor(name).steps()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "collection", "expected"),
    [
        ("loss", "default", [0, 4]),
        ("val/totalLoss", "metrics", [0, 4]),
        ("objective", "losses", [0, 4]),
        ("nll_loss_output_0", "default", [0, 4]),
        ("objective", "default", [0]),
        ("loss_scale", "default", [0]),
    ],
)
def test_a_loss_is_known_by_its_name_or_its_collection(out_dir, name, collection, expected):
    with tevent.Hook(out_dir) as hook:
        train(hook, 9, range(4, 9), name, collection)
    assert steps_of(out_dir, name) == expected


def test_the_row_is_the_one_that_a_due_step_would_give(tmp_path):
    rows = []
    for interval in (1, 500):
        reductions = tevent.ReductionConfig(["median"], histogram=True, digest=True)
        schedule = tevent.SaveConfig(save_interval=interval)
        with tevent.Hook(
            tmp_path / str(interval), save_config=schedule, reduction_config=reductions
        ) as hook:
            train(hook, 3, [2])
        events = tevent.create_trial(hook.out_dir).events()
        rows.append(events.drop_columns(["writer", "seq", "time"]).to_pylist()[-1])
    assert rows[0] == rows[1] and rows[0]["step"] == 2 and rows[0]["histogram"]


def test_each_name_has_its_own_first_and_a_due_one_counts(out_dir):
    with tevent.Hook(out_dir, save_config=tevent.SaveConfig(save_interval=4)) as hook:
        for step in range(10):
            hook.begin_step()
            hook.save_tensor("d_loss", np.inf if step >= 2 else 1.0)
            hook.save_tensor("g_loss", -np.inf if step >= 4 else 1.0)
            hook.save_tensor("loss_note", "a string")
    assert steps_of(out_dir, "d_loss") == [0, 2, 4, 8]
    assert steps_of(out_dir, "g_loss") == steps_of(out_dir, "loss_note") == [0, 4, 8]


def test_a_large_loss_takes_space_only_when_it_is_stored(out_dir, rng):
    losses = rng.random((20, 100_000))
    losses[7:, 5] = np.nan
    with tevent.Hook(out_dir) as hook:
        for values in losses:
            hook.begin_step()
            hook.save_tensor("loss", values)
    np.testing.assert_equal(tevent.create_trial(out_dir).tensor("loss").value(7), losses[7])
    stored = sum(file.stat().st_size for file in (out_dir / "tensors").iterdir())
    assert stored == pytest.approx(2 * values.nbytes, rel=0.05)


def test_going_back_to_a_checkpoint_stores_the_next_one_too(out_dir):
    with tevent.Hook(out_dir) as hook:
        train(hook, 3, [])
        checkpoint = hook.state_dict()
        train(hook, 3, [4, 5])
        hook.load_state_dict(checkpoint)
        train(hook, 6, [6, 7])
    assert steps_of(out_dir) == [0, 6]


def test_a_rule_in_the_hook_stops_the_job_there(out_dir):
    hook = tevent.Hook(out_dir, rules=[ExplodingTensor(action_str="stoptraining")])
    with pytest.raises(StopTraining) as stop, hook:
        train(hook, 50, range(7, 50))
    assert stop.value.step == 7


def test_it_leads_to_a_capture(out_dir):
    with tevent.Hook(out_dir, capture_on_nonfinite=True) as hook:
        train(hook, 9, range(4, 9))
    assert steps_of(out_dir, "capture/offender") == [4]


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_only_a_loss_loses_its_mean(out_dir, fault):
    names = {"loss": "default", "objective": "losses", "logits": "default"}
    with every_step(out_dir) as hook:
        for last in (3.0, fault, 5.0):
            hook.begin_step()
            for name, collection in names.items():
                hook.save_tensor(name, [1.0, last], collection)
    rows = pq.read_table(out_dir / "events").sort_by("step").to_pylist()
    means = {name: [row["mean"] for row in rows if row["name"] == name] for name in names}
    assert means == {"loss": [2, None, 3], "objective": [2, None, 3], "logits": [2, 1, 3]}
    for name in names:
        assert [row["max"] for row in rows if row["name"] == name] == [3, 1, 5]
        tensor = tevent.create_trial(out_dir).tensor(name)
        np.testing.assert_equal(tensor.series()[1], [2, fault, 3])
        np.testing.assert_equal(tensor.reduction_value(1, "sum"), fault)
