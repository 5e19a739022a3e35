"""Everything is read back with TensorBoard's own reader."""

import json
import shutil
import sys
import threading
from pathlib import Path

import fsspec
import ml_dtypes
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tevent
from tests.cli.running import error_of, json_of, lines_of
from tests.runs import eventually, every_step, record_steps
from tests.s3.server import BUCKET, environment_for, options_for, s3_server
from tevent._tensorboard import conversion, event_files, points
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning

pytestmark = pytest.mark.slow


def board(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


def scalars(folder):
    read = board(folder)
    return {tag: [(e.step, e.value) for e in read.Scalars(tag)] for tag in read.Tags()["scalars"]}


def histograms(folder):
    read = board(folder)
    return {
        tag: [(e.step, e.histogram_value) for e in read.Histograms(tag)]
        for tag in read.Tags()["histograms"]
    }


def count(hook, steps, offset=0):
    for _ in range(steps):
        hook.begin_step()
        hook.save_scalar("n", hook.step + offset)
    return hook


def counted(steps):
    return {"scalar/n": [(step, step) for step in range(steps)]}


def assert_describes(histogram, values):
    values = np.asarray(values, np.float64)
    values = values[np.isfinite(values)]
    assert (histogram.min, histogram.max, histogram.num) == (
        values.min(),
        values.max(),
        values.size,
    )
    assert histogram.bucket_limit == sorted(histogram.bucket_limit)
    assert histogram.bucket_limit[-1] == values.max()
    # A value on an edge may count on either side of it.
    for limit, so_far in zip(histogram.bucket_limit, np.cumsum(histogram.bucket), strict=True):
        assert (values < limit).sum() <= so_far <= (values <= limit).sum()
    assert sum(histogram.bucket) == values.size


def test_folders_tags_and_steps_are_smdebugs_and_the_conversion_agrees(out_dir, tmp_path, rng):
    weight = rng.normal(size=(300, 300)).astype(np.float32)
    collections = ["weights", "biases", "gradients", tevent.Collection("metrics", "^accuracy")]
    with every_step(out_dir, export_tensorboard=True, include_collections=collections) as hook:
        hook.get_collection("biases").save_histogram = False
        for mode in ("TRAIN", "TRAIN", "EVAL", "TRAIN"):
            hook.set_mode(tevent.modes[mode])
            hook.begin_step()
            hook.save_tensor("fc.weight", weight + hook.step)
            hook.save_tensor("fc.bias", weight[0])
            hook.save_tensor("gradient/fc.weight", weight[1])
            hook.save_tensor("MSELoss_output_0", np.array([hook.step, hook.step + 1.0]))
            hook.save_tensor("accuracy", np.array(0.5))
            hook.save_scalar("rate", 0.25, timestamp=1234.5)
    live, converted = out_dir / "tensorboard", tmp_path / "converted"
    assert hook.tensorboard_dir == str(live)
    assert sorted(folder.name for folder in live.iterdir()) == ["EVAL", "TRAIN"]
    assert scalars(live / "EVAL") == {
        "MSELoss_output_0": [(2, 2.5)],
        "accuracy": [(2, 0.5)],
        "scalar/rate": [(2, 0.25)],
    }
    assert board(live / "EVAL").Scalars("scalar/rate")[0].wall_time == 1234.5
    found = histograms(live / "TRAIN")
    assert set(found) == {"weights/fc.weight", "gradients/gradient/fc.weight"}
    assert [step for step, _ in found["weights/fc.weight"]] == [0, 1, 3]
    for step, histogram in found["weights/fc.weight"]:
        assert_describes(histogram, weight + step)
        values = (weight + step).astype(np.float64)
        assert histogram.sum == pytest.approx(values.sum(), abs=0.5)
        assert histogram.sum_squares == pytest.approx((values**2).sum(), rel=1e-5)

    for _ in range(2):  # the second replaces the first
        assert lines_of("export", out_dir, "--tensorboard", converted) == [
            f"wrote 12 scalars and 7 histograms to {converted}"
        ]
    for mode in ("TRAIN", "EVAL"):
        assert scalars(converted / mode) == scalars(live / mode)
        assert histograms(converted / mode) == histograms(live / mode)

    files = sorted(live.rglob("*"))
    assert tevent.verify(out_dir).ok and tevent.repair(out_dir).removed == []
    assert sorted(live.rglob("*")) == files


AWKWARD = {
    "constant": np.full(5, 3.0),
    "zeros": np.zeros(5),
    "neighbours": np.array([1, np.nextafter(1, 2)]),
    "widest": np.array([-sys.float_info.max, 0, 5e-324, sys.float_info.max]),
    "spoilt": np.array([1, -2, np.nan, np.inf, -np.inf], np.float32),
    "bfloat16": np.array([1e30, 1e-30, -3], ml_dtypes.bfloat16),
    "integers": np.arange(-100, 100, dtype=np.int8),
    "one": np.array(7.0),
    "a b:0": np.arange(3.0),
    "a_b_0": np.arange(4.0),
}


@pytest.mark.filterwarnings(
    "ignore:overflow:RuntimeWarning:tensorboard.plugins.distribution.compressor"
)
@pytest.mark.parametrize("reductions", [None, tevent.ReductionConfig(norms=["l2"])], ids=bool)
def test_histograms_of_awkward_values_whether_or_not_they_are_kept(out_dir, tmp_path, reductions):
    without = {"bool": np.ones(2, bool), "empty": np.ones(0), "text": np.array(["a"])}
    with every_step(out_dir, tensorboard_dir=tmp_path, reduction_config=reductions) as hook:
        hook.begin_step()
        for name, value in {**AWKWARD, **without, "nans": np.full(2, np.nan)}.items():
            hook.save_tensor(name, value)
        hook.save_scalar("loss", np.nan)
        hook.save_scalar("huge", -1e300)
    found = histograms(tmp_path / "GLOBAL")
    assert set(found) == {f"default/{name}" for name in AWKWARD}
    for name, value in AWKWARD.items():
        assert_describes(found[f"default/{name}"][0][1], value)
    np.testing.assert_equal(
        scalars(tmp_path / "GLOBAL"),
        {
            "nonfinite/spoilt": [(0, 3)],
            "nonfinite/nans": [(0, 2)],
            "scalar/loss": [(0, np.nan)],
            "scalar/huge": [(0, -np.inf)],
        },
    )


@pytest.mark.parametrize("save_all", [False, True])
def test_a_scripts_own_collection_names_the_tag_or_turns_it_off(out_dir, save_all):
    mine = [
        tevent.Collection("loud", r"^a\."),
        tevent.Collection("quiet", r"^b\.", save_histogram=False),
    ]
    with every_step(
        out_dir, export_tensorboard=True, include_collections=mine, save_all=save_all
    ) as hook:
        hook.begin_step()
        for name in ("a.weight", "b.weight", "b.other"):
            hook.save_tensor(name, np.arange(3.0))
    expected = {"loud/a.weight", *["weights/b.weight"] * save_all}
    assert set(histograms(out_dir / "tensorboard/GLOBAL")) == expected


def test_a_live_run_appears_by_itself_and_off_the_training_thread(out_dir, tmp_path, monkeypatch):
    threads, add = set(), event_files.EventFiles.add
    monkeypatch.setattr(
        event_files.EventFiles,
        "add",
        lambda *arguments: (threads.add(threading.current_thread()), add(*arguments)),
    )
    hook = count(every_step(out_dir, tensorboard_dir=tmp_path, flush_seconds=0.05), 3)
    reader = eventually(lambda: (tmp_path / "GLOBAL").exists() and board(tmp_path / "GLOBAL"))
    eventually(lambda: reader.Reload().Tags()["scalars"])
    count(hook, 2).flush()
    assert [event.value for event in reader.Reload().Scalars("scalar/n")] == [0, 1, 2, 3, 4]
    count(hook, 1).close()
    assert scalars(tmp_path / "GLOBAL") == counted(6)
    (thread,) = threads
    assert thread is not threading.current_thread()
    thread.join(30)
    assert not thread.is_alive()


def test_a_loss_waits_for_its_last_micro_batch_unless_it_is_flushed(out_dir, tmp_path):
    hook = every_step(out_dir, tensorboard_dir=tmp_path, flush_seconds=0.05)
    hook.begin_step()
    hook.save_scalar("loss", 1)
    hook.save_scalar("n", 0)
    eventually(lambda: (tmp_path / "GLOBAL").exists() and scalars(tmp_path / "GLOBAL"))
    assert scalars(tmp_path / "GLOBAL") == counted(1)
    hook.save_scalar("loss", 3)
    hook.begin_step()
    assert eventually(lambda: scalars(tmp_path / "GLOBAL").get("scalar/loss")) == [(0, 2)]
    hook.save_scalar("loss", 4)
    hook.flush()
    assert scalars(tmp_path / "GLOBAL")["scalar/loss"] == [(0, 2), (1, 4)]
    hook.save_scalar("loss", 6)
    hook.close()
    assert scalars(tmp_path / "GLOBAL")["scalar/loss"] == [(0, 2), (1, 4), (1, 5)]


@pytest.mark.parametrize("reductions", [None, tevent.ReductionConfig()], ids=bool)
def test_a_histogram_covers_all_the_micro_batches(out_dir, rng, reductions, monkeypatch):
    monkeypatch.setattr(points, "_MOST_SCALARS_HELD", 2)
    batches = rng.normal(size=(5, 2000)) + np.arange(5)[:, None]
    with every_step(out_dir, export_tensorboard=True, reduction_config=reductions) as hook:
        hook.begin_step()
        for number, batch in enumerate(batches):
            hook.save_tensor("x", batch, "outputs")
            hook.save_scalar("loss", number)
    (((_, histogram),),) = histograms(out_dir / "tensorboard/GLOBAL").values()
    assert_describes(histogram, batches)
    assert scalars(out_dir / "tensorboard/GLOBAL") == {"scalar/loss": [(0, 2)]}


def test_a_restart_replaces_the_abandoned_steps(out_dir, tmp_path):
    hook = count(every_step(out_dir, tensorboard_dir=tmp_path / "live"), 6)
    hook.load_state_dict({"step": 1, "mode_steps": {"GLOBAL": 1}})
    count(hook, 2, offset=100).close()
    lines_of("export", out_dir, "--tensorboard", tmp_path / "converted")
    for folder in ("live", "converted"):
        assert scalars(tmp_path / folder / "GLOBAL") == {
            "scalar/n": [(0, 0), (1, 1), (2, 102), (3, 103)]
        }


def test_each_worker_has_its_own_curve(out_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    hooks = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        hook = every_step(out_dir, tensorboard_dir=tmp_path, include_workers="all")
        hooks.append(count(hook, 1, offset=rank))
    for hook in hooks:
        hook.close()
    assert scalars(tmp_path / "GLOBAL") == {"scalar/n": [(0, 0)]}
    assert scalars(tmp_path / "GLOBAL/worker_1") == {"scalar/n": [(0, 1)]}


def test_a_store_without_append_gets_few_whole_files(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "LARGEST_OBJECT_BYTES", 1000)
    url, store = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    with every_step(url, export_tensorboard=True) as hook:
        for _ in range(10):
            count(hook, 5).flush()
    store.get(f"{url}/tensorboard/GLOBAL", str(tmp_path / "copy"), recursive=True)
    store.rm(url, recursive=True)
    assert 1 < len(list((tmp_path / "copy").iterdir())) < 5
    assert scalars(tmp_path / "copy") == counted(50)


def test_after_an_outage_nothing_is_missing_or_doubled(out_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_BATCH_ROWS", 2)
    obstacle = tmp_path / "GLOBAL"
    obstacle.touch()
    hook = every_step(out_dir, tensorboard_dir=tmp_path)
    with pytest.warns(TeventWarning, match="will keep trying") as warned:
        count(hook, 5).flush()
        count(hook, 1).flush()
    assert len(warned) == 1
    obstacle.unlink()
    count(hook, 1).close()
    assert scalars(tmp_path / "GLOBAL") == counted(7)


def test_an_export_that_fails_for_good_warns_and_spares_the_run(out_dir, tmp_path):
    (tmp_path / "GLOBAL").touch()
    with pytest.warns(TeventWarning) as warned:
        count(every_step(out_dir, tensorboard_dir=tmp_path), 2).close()
    assert "tevent export --tensorboard" in str(warned[-1].message)
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("finished", [0, 1])
    assert "cannot write" in error_of("export", out_dir, "--tensorboard", tmp_path)


def test_converting_a_run_of_statistics_says_what_it_lacks(out_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reductions = tevent.ReductionConfig(norms=["l2"])
    record_steps(every_step(out_dir, reduction_config=reductions), 2, size=4).close()
    assert "only statistics were kept: x" in lines_of("export", out_dir, "--tensorboard")[1]
    document = json_of("export", out_dir, "--tensorboard", "--statistic", "l2")
    assert (document["path"], document["without_values"]) == ("run-tensorboard", ["x"])
    assert scalars("run-tensorboard/GLOBAL") == {"l2/x": [(0, 0), (1, 2)]}


def test_a_damaged_value_costs_only_its_histogram(out_dir, tmp_path):
    count(record_steps(every_step(out_dir), 1, size=5000), 1).close()
    shutil.rmtree(out_dir / "tensors")
    with pytest.warns(TeventWarning, match="a histogram is left out"):
        reader = tevent.create_trial(out_dir)._run.reader
        conversion.Conversion(reader, next(iter(reader.visible)), str(tmp_path)).catch_up()
    assert scalars(tmp_path / "GLOBAL") == {"scalar/n": [(1, 1)]}


@pytest.mark.parametrize("on_sagemaker", [False, True])
def test_sagemaker_names_the_folder(out_dir, tmp_path, monkeypatch, on_sagemaker):
    monkeypatch.chdir(tmp_path)
    Path("hook.json").write_text(json.dumps({"LocalPath": str(out_dir)}))
    Path("board.json").write_text(json.dumps({"LocalPath": "board"}))
    monkeypatch.setenv("TENSORBOARD_CONFIG_FILE_PATH", "board.json")
    if on_sagemaker:
        monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    count(tevent.Hook.create_from_json_file("hook.json"), 2).close()
    assert Path("board").exists() == on_sagemaker
    assert not on_sagemaker or scalars("board/GLOBAL") == counted(2)


def test_wrong_arguments_and_a_missing_package_raise_at_once(out_dir, tmp_path, monkeypatch):
    with pytest.raises(SMDebugTypeError, match="tensorboard_dir"):
        tevent.Hook(out_dir, tensorboard_dir=True)
    with pytest.raises(SMDebugValueError, match="is a file"):
        tevent.Hook(out_dir, tensorboard_dir=__file__)
    with pytest.raises(SMDebugValueError, match="the run's own events/"):
        tevent.Hook(out_dir, tensorboard_dir=out_dir / "events")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ModuleNotFoundError, match="'tensorboard' extra"):
        tevent.Hook(out_dir, export_tensorboard=True)
    assert not out_dir.exists()
    count(tevent.Hook(out_dir), 1).close()
    assert "'tensorboard' extra" in error_of("export", out_dir, "--tensorboard", tmp_path)


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)"])
def test_a_script_that_never_closes_its_hook(run_python, tmp_path, ending):
    script = f"""
        import os, signal, time, tevent
        hook = tevent.Hook("run", export_tensorboard=True, flush_seconds=3600)
        os.chdir("/")
        for step in range(3):
            hook.begin_step()
            hook.save_scalar("n", step)
        {ending}
    """
    assert run_python(script, check=False).stderr == ""
    assert scalars(tmp_path / "run/tensorboard/GLOBAL") == counted(3)


def test_a_run_on_s3_is_exported_beside_itself_even_at_exit(run_python, tmp_path):
    url = f"s3://{BUCKET}/run"
    with s3_server() as server:
        script = f"""
            import numpy, tevent
            options = {options_for(server.port)}
            hook = tevent.Hook({url!r}, export_tensorboard=True, storage_options=options)
            for step in range(3):
                hook.begin_step()
                hook.save_scalar("n", step)
                hook.save_tensor("x", numpy.arange(5000.0))
        """
        env = {**environment_for(server.port), "AWS_SECRET_ACCESS_KEY": "not-the-secret"}
        assert run_python(script, env=env).stderr == ""
        server.fs.get(f"{url}/tensorboard/GLOBAL", str(tmp_path / "copy"), recursive=True)
    assert scalars(tmp_path / "copy") == counted(3)
    assert_describes(histograms(tmp_path / "copy")["default/x"][0][1], np.arange(5000))


def test_a_loss_without_a_mean_is_still_exported(out_dir):
    with every_step(out_dir, export_tensorboard=True) as hook:
        hook.begin_step()
        hook.save_tensor("objective", [1.0, 2.0, np.inf], "losses")
        hook.save_tensor("sample_loss", [1.0, 2.0, np.inf])
    folder = out_dir / "tensorboard/GLOBAL"
    assert scalars(folder)["objective"] == [(0, np.inf)]
    (((_, histogram),),) = histograms(folder).values()
    assert_describes(histogram, [1, 2])
