"""Rows of several names and shapes point at one blob, and each of them stays right."""

import numpy as np
import pytest
from click.testing import CliRunner

import tevent
from tests.runs import every_step
from tests.store.faulty import FullDisk, faulty
from tevent._core.recorder import Request
from tevent._store.files import retries
from tevent.cli import main
from tevent.exceptions import DataLossError, TensorUnavailableForStep, TeventWarning
from tevent.rules import Rule

VALUES = np.arange(6000.0).reshape(20, 300)
VIEWS = {"output": VALUES, "input": VALUES, "flat": VALUES.ravel()}


def save_views(hook):
    hook.begin_step()
    for name, view in VIEWS.items():
        hook.save_tensor(name, view)


def assert_has_views(trial, step):
    for name, view in VIEWS.items():
        assert np.array_equal(trial.tensor(name).value(step), view)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_rules_readers_and_export_give_each_name_its_shape(out_dir, tmp_path, compression):
    seen = []

    class Reads(Rule):
        def invoke_at_step(self, step):
            assert_has_views(self.base_trial, step)
            seen.append(step)

    with every_step(out_dir, compression=compression, rules=[Reads(None)]) as hook:
        save_views(hook)
        save_views(hook)
    assert seen == [0, 1]
    assert_has_views(tevent.create_trial(out_dir), 0)
    found = tevent.verify(out_dir)
    assert (found.ok, found.blobs) == (True, 1)
    assert not CliRunner().invoke(main, ["export", str(out_dir), f"{tmp_path}/x.npz"]).exit_code
    with np.load(tmp_path / "x.npz") as exported:
        assert all(np.array_equal(exported[name], view) for name, view in VIEWS.items())


def test_strings_and_their_bytes_are_not_confused(out_dir):
    words = np.array(["a" * 5000, "b"])
    text = np.frombuffer(f'["{words[0]}", "b"]'.encode(), np.uint8)
    values = {"words": words, "column": words[:, None], "bytes": text}
    with every_step(out_dir) as hook:
        hook.save_tensors(values)
    trial = tevent.create_trial(out_dir)
    assert all(np.array_equal(trial.tensor(name).value(0), value) for name, value in values.items())
    assert tevent.verify(out_dir).blobs == 2


def test_a_blob_outlives_the_superseded_row_that_stored_it(out_dir):
    gradient = Request("gradient", "gradient", keep=True, replaces=True)
    with every_step(out_dir) as hook:
        hook.begin_step()
        for values in (VALUES, VALUES + 1):
            hook.session.sink.record(gradient, values)
        hook.save_tensor("first", VALUES)
    assert not tevent.repair(out_dir).removed
    trial = tevent.create_trial(out_dir)
    assert np.array_equal(trial.tensor("first").value(0), VALUES)
    assert np.array_equal(trial.tensor("gradient").value(0), VALUES + 1)


def test_a_restart_that_abandons_some_rows_of_a_blob_leaves_it_to_the_others(out_dir):
    with every_step(out_dir) as hook:
        save_views(hook)
        save_views(hook)
    with every_step(out_dir, resume=True) as hook:
        hook.begin_step(1)
        hook.save_tensor("input", VALUES + 1)
    assert not tevent.repair(out_dir).removed and tevent.verify(out_dir).ok
    trial = tevent.create_trial(out_dir)
    assert_has_views(trial, 0)
    assert np.array_equal(trial.tensor("input").value(1), VALUES + 1)


def test_a_lost_blob_counts_for_each_of_its_rows_and_is_stored_anew(out_dir, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_DELAY", 0.0001)
    monkeypatch.setenv("TEVENT_SPOOL_BYTES", "0")
    disk = FullDisk()
    hook = every_step(**faulty(out_dir, disk))
    with pytest.warns(TeventWarning, match="No space left"):
        for disk.full in (("tensors",), ()):
            save_views(hook)
            with pytest.raises(DataLossError, match="values of 3 more"):
                hook.flush()
    with pytest.warns(TeventWarning, match="values of 3 more"):
        trial = tevent.create_trial(out_dir)
    assert_has_views(trial, 1)
    for name in VIEWS:
        with pytest.raises(TensorUnavailableForStep):
            trial.tensor(name).value(0)
