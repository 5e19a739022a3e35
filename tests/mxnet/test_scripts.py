"""Whole processes: scripts written for smdebug, the example, and ways of ending."""

from pathlib import Path

import numpy as np
import pytest

import tevent

pytestmark = pytest.mark.slow

SMDEBUG_STYLE = """
    import json, os, shutil

    import tevent.compat
    tevent.compat.install()

    from mxnet import gluon
    from smdebug import ReductionConfig, SaveConfig, SaveConfigMode, modes
    from smdebug.core.access_layer.utils import has_training_ended
    from smdebug.core.json_config import CONFIG_FILE_PATH_ENV_STR
    from smdebug.mxnet import del_hook, get_hook
    from smdebug.mxnet.collection import Collection
    from smdebug.mxnet.hook import Hook
    from smdebug.mxnet.singleton_utils import set_hook
    from smdebug.trials import create_trial

    from tests.mxnet import models

    def first_four():
        return SaveConfig(save_steps=[0, 1, 2, 3])

    def run(hook, with_loss=False, with_modes=False, steps=10):
        net, loss = models.lenet(), gluon.loss.SoftmaxCrossEntropyLoss()
        hook.register_hook(net)
        if with_loss:
            hook.register_hook(loss)
        for mode, phase in (modes.TRAIN, models.train), (modes.EVAL, models.evaluate):
            if with_modes:
                hook.set_mode(mode)
            phase(net, steps, loss)
        assert not has_training_ended(hook.out_dir)
        return create_trial(hook.out_dir)

    def losses(out_dir):
        trial = run(Hook(out_dir=out_dir, save_config=first_four()), with_loss=True)
        (name,) = trial.tensor_names(regex=".*loss")
        assert len(trial.steps()) == 4 and len(trial.tensor(name).value(step_num=1)) == 4

    def save_all(out_dir):
        trial = run(Hook(out_dir=out_dir, save_config=first_four(), save_all=True))
        assert len(trial.steps()) == 4 and len(trial.tensor_names()) == 46

    def custom_collection(out_dir):
        hook = Hook(out_dir=out_dir, save_config=first_four(), include_collections=["Relu"])
        hook.get_collection("Relu").include(["relu*", "input_*"])
        assert isinstance(hook.get_collection("Relu"), Collection)
        assert len(run(hook).tensor_names()) == 17

    def reductions(out_dir):
        hook = Hook(
            out_dir=out_dir,
            save_config=first_four(),
            reduction_config=ReductionConfig(reductions=["max", "mean"]),
            include_collections=["weights", "flatten"],
        )
        flatten = hook.get_collection("flatten")
        flatten.include(["flatten*"])
        flatten.save_config = SaveConfig(save_steps=[4, 5, 6])
        flatten.reduction_config = ReductionConfig(norms=["l1"], abs_norms=["l2"])
        trial = run(hook)
        assert len(trial.steps()) == 7
        weight, flat = (trial.tensor(trial.tensor_names(regex=r)[0]) for r in ("weight", "flat"))
        assert weight.reduction_value(1, "max") >= weight.reduction_value(1, "mean")
        assert flat.reduction_value(4, "l1") >= flat.reduction_value(4, "l2", abs=True) > 0

    def by_mode(out_dir):
        schedule = SaveConfig({
            modes.TRAIN: SaveConfigMode(save_interval=2),
            modes.EVAL: SaveConfigMode(save_interval=3),
        })
        hook = Hook(out_dir, save_config=schedule, include_collections=["gradients", "weights"])
        trial = run(hook, with_loss=True, with_modes=True, steps=6)
        assert len(trial.modes()) == 2 and trial.steps() == [0, 2, 4, 6, 9]

    def from_json(out_dir):
        with open("hook.json", "w") as file:
            json.dump({"LocalPath": out_dir, "HookParameters": {"save_steps": "0,1,2,3"}}, file)
        os.environ[CONFIG_FILE_PATH_ENV_STR] = "hook.json"
        del_hook()
        hook = get_hook()
        set_hook(hook)
        assert get_hook() is hook
        assert run(hook, with_loss=True).steps() == [0, 1, 2, 3]

    for repeat in range(2):  # so that Gluon's suffixes pass 9
        for case in losses, save_all, custom_collection, reductions, by_mode, from_json:
            out_dir = f"runs/{case.__name__}{repeat}"
            case(out_dir)
            shutil.rmtree(out_dir)
"""

LEFT_OPEN = """
    import sys
    import numpy as np
    from tests.mxnet import models

    net = models.mlp()
    net.hybridize(static_alloc=True)
    hook = models.hooked(sys.argv[1], net)
    for seed in range(2):
        models.backward(net, models.rows(seed))
    np.savez("gradients.npz", **models.gradients_of(net))
"""


def test_scripts_for_smdebug_run_in_one_process(tmp_path, run_python):
    result = run_python(SMDEBUG_STYLE)
    assert "Traceback" not in result.stderr
    assert not list((tmp_path / "runs").iterdir())


def test_exit_with_the_hook_open_keeps_the_last_gradients(tmp_path, out_dir, run_python):
    assert run_python(LEFT_OPEN, out_dir).stderr == ""
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("finished", [0, 1])
    for name, gradient in np.load(tmp_path / "gradients.npz").items():
        np.testing.assert_array_equal(trial.tensor(name).value(1), gradient)


def test_example_runs(out_dir, run_python):
    example = Path(__file__).parents[2] / "examples" / "mxnet_lenet.py"
    result = run_python(example.read_text(), out_dir)
    assert result.stderr == ""
    assert "lenet_conv0_relu_output_0" in result.stdout
    assert tevent.has_training_ended(out_dir)
