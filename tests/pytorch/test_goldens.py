import pytest
import torch

import tevent
import tevent.pytorch
from tests.goldens import scenarios
from tests.pytorch.models import Net, batch


def run_scenario(name, out_dir):
    golden = scenarios.load(name)
    loop = golden["loop"]
    net, loss_function = Net(), torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    hook = scenarios.build_hook(tevent.pytorch.Hook, golden["config"], out_dir)
    hook.register_module(net)
    if loop["loss_registered"]:
        hook.register_loss(loss_function)

    if loop["set_modes"]:
        hook.set_mode(tevent.modes.TRAIN)
    for _ in range(loop["train_steps"]):
        images, labels = batch()
        optimizer.zero_grad()
        output = net(images)
        if loop.get("manual_saves"):
            hook.save_tensor("labels", labels, "extras")
        loss_function(output, labels).backward()
        optimizer.step()
        if loop.get("manual_saves"):
            hook.save_scalar("accuracy", float((output.argmax(1) == labels).float().mean()))
    if loop["set_modes"]:
        hook.set_mode(tevent.modes.EVAL)
    with torch.no_grad():
        for _ in range(loop["eval_steps"]):
            images, labels = batch()
            loss_function(net(images), labels)


@pytest.mark.slow
@pytest.mark.parametrize("name", scenarios.names("pytorch"))
def test_golden(run_python, out_dir, name):
    script = f"import sys; from {__name__} import run_scenario; run_scenario(*sys.argv[1:])"
    assert run_python(script, name, out_dir).stderr == ""
    golden = scenarios.load(name)
    if name == "pytorch_scalar_and_tensor":  # smdebug lost the scalars of steps 1 and 3
        golden["steps"]["GLOBAL"] = golden["tensors"]["scalar/accuracy"]["steps"] = list(range(6))
    assert scenarios.describe(tevent.create_trial(out_dir)) == scenarios.expected(golden)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pytorch_modes", "pytorch_reductions", "pytorch_save_all_nested"])
def test_golden_with_the_hook_still_open(out_dir, name):
    run_scenario(name, out_dir)
    trial, golden = tevent.create_trial(out_dir), scenarios.load(name)
    assert trial.status == "running"
    assert scenarios.describe(trial) == scenarios.expected(golden)
