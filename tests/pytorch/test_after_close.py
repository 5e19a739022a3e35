"""What a script does with a closed hook, or through a subclass, is not lost in silence."""

import pytest
import torch

import tevent.pytorch
from tevent.exceptions import TeventWarning


def test_closing_again_warns_only_if_training_went_on(out_dir):
    model, hook = torch.nn.Linear(2, 1), tevent.pytorch.Hook(out_dir, save_all=True)
    hook.register_module(model)
    model(torch.ones(2)).backward()
    hook.close()
    model(torch.ones(2))
    hook.close()
    model(torch.ones(2)).backward()
    with pytest.warns(TeventWarning, match="closed"):
        hook.close()


def test_registering_a_loss_with_a_closed_hook_warns(out_dir):
    (hook := tevent.pytorch.Hook(out_dir)).close()
    with pytest.warns(TeventWarning, match="closed"):
        hook.register_loss(torch.nn.MSELoss())


def test_register_hook_calls_a_subclasss_register_module(out_dir):
    class Own(tevent.pytorch.Hook):
        def register_module(self, module):
            self.seen = module

    with Own(out_dir) as hook:
        hook.register_hook(model := torch.nn.ReLU())
    assert hook.seen is model
