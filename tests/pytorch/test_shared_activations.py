"""A layer's output is the next one's input, and is stored once."""

import numpy as np
import torch
from torch import nn

import tevent
import tevent.pytorch


def test_activations_are_stored_once_and_an_in_place_layer_gets_its_own(out_dir):
    model = nn.Sequential(nn.Conv2d(1, 8, 1), nn.ReLU(inplace=True), nn.Flatten(), nn.Identity())
    images = torch.randn(8, 1, 32, 32)
    convolved = model[0](images).detach().numpy()
    with tevent.pytorch.Hook(out_dir, save_all=True) as hook:
        hook.register_module(model)
        model(images)
    trial, rectified = tevent.create_trial(out_dir), np.maximum(convolved, 0)
    expected = {
        "0_output_0": convolved,
        "1_output_0": rectified,
        "2_input_0": rectified,
        "2_output_0": rectified.reshape(8, -1),
        "3_input_0": rectified.reshape(8, -1),
    }
    for name, values in expected.items():
        assert np.array_equal(trial.tensor(name).value(0), values)
    assert tevent.verify(out_dir).blobs == 3
