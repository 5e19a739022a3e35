import pytest

from tevent.config._naming import is_loss, names_a_gradient


@pytest.mark.parametrize(
    "name",
    ["loss", "scalar/Loss/train", "valloss", "MSELoss", "weighted_loss", "grad_penalty_loss"],
)
def test_losses(name):
    assert is_loss(name, "custom") and not is_loss(name, "parameter")
    assert not names_a_gradient(name)


@pytest.mark.parametrize(
    "name", ["gloss", "lossless", "amp/lossScale", "loss_fn.fc.bias", "loss_grad_norm"]
)
def test_names_that_only_look_like_losses(name):
    assert not is_loss(name, "scalar")
