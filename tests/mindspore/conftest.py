import mindspore as ms
import pytest

import tevent.mindspore
from tests.runs import every_step


@pytest.fixture(autouse=True)
def in_a_scratch_folder(seed, tmp_path, monkeypatch):
    """MindSpore's compiler leaves its reports in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hook(out_dir):
    """Saves everything at every step."""
    return every_step(out_dir, tevent.mindspore.Hook, save_all=True)


@pytest.fixture
def graph_mode():
    ms.set_context(mode=ms.GRAPH_MODE)
    yield
    ms.set_context(mode=ms.PYNATIVE_MODE)
