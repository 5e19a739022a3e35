import pytest

import tevent
from tests.goldens import scenarios

SCRIPT = """
    import sys

    from mxnet import gluon

    import tevent.mxnet as tmx
    from tests.goldens import scenarios
    from tests.mxnet import models

    golden = scenarios.load(sys.argv[1])
    loop = golden["loop"]
    hook = scenarios.build_hook(tmx.Hook, golden["config"], sys.argv[2])
    net, loss = models.lenet(), gluon.loss.SoftmaxCrossEntropyLoss()
    hook.register_hook(net)
    if loop["loss_registered"]:
        hook.register_hook(loss)
    if loop["set_modes"]:
        hook.set_mode(tmx.modes.TRAIN)
    models.train(net, loop["train_steps"], loss)
    if loop["set_modes"]:
        hook.set_mode(tmx.modes.EVAL)
    models.evaluate(net, loop["eval_steps"], loss)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", scenarios.names("mxnet"))
def test_golden_is_reproduced(name, out_dir, run_python):
    result = run_python(SCRIPT, name, out_dir)
    assert "TeventWarning" not in result.stderr
    assert tevent.has_training_ended(out_dir)
    expected = scenarios.expected(scenarios.load(name))
    assert scenarios.describe(tevent.create_trial(out_dir)) == expected
