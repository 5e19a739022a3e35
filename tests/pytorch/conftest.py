import pytest
import torch

import tevent.pytorch
from tests.runs import every_step


@pytest.fixture(autouse=True)
def seeded(seed):
    torch.manual_seed(seed)


@pytest.fixture
def hook(out_dir):
    """Saves everything at every step."""
    return every_step(out_dir, tevent.pytorch.Hook, save_all=True)
