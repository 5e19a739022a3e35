import ml_dtypes
import numpy as np
import pytest

import tevent
from tests.runs import every_step


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Steps 0 to 399, of which the last 10 are EVAL. The loss has a spike at 170 and a NaN at 333;
    the rest is saved at every tenth step of a mode, and `fc2.weight` holds an Inf from 280 on."""
    path = tmp_path_factory.mktemp("cli") / "run"
    hook = tevent.Hook(
        path,
        save_config=tevent.SaveConfig(save_interval=10),
        include_collections=["weights", "gradients"],
    )
    hook.get_collection("gradients").reduction_config = tevent.ReductionConfig(norms=["l2"])
    with hook:
        for step in range(400):
            hook.set_mode(tevent.modes.TRAIN if step < 390 else tevent.modes.EVAL)
            hook.begin_step()
            hook.save_scalar("loss", {170: 5.0, 333: np.nan}.get(step, 1 - step / 400))
            for layer in (1, 2, 10):
                weight = np.arange(2048, dtype=np.float32).reshape(64, 32) * layer - step
                if layer == 2 and step >= 280:
                    weight[0, 0] = np.inf
                hook.save_tensor(f"fc{layer}.weight", weight)
            hook.save_tensor("gradient/fc1.weight", np.full(4, step / 8))
    return path


@pytest.fixture(scope="session")
def odd_values():
    return {
        "bfloat16": np.array([1e30, 1e-30, np.nan, -0.0], ml_dtypes.bfloat16),
        "float8": np.array([57344, 2**-16], ml_dtypes.float8_e5m2),
        "float16": np.array([[65504, 6e-8]], np.float16),
        "uint64": np.array([2**64 - 1], np.uint64),
        "bool": np.array([True, False]),
        "complex": np.array([3 + 4j], np.complex64),
        "zero-d": np.array(2.5),
        "empty": np.zeros((0, 3), np.int8),
        "words": np.array(["a", "\x1b[2J"]),
        "\x1b[31mred\n\x9b\u202e\x00\x7f": np.arange(2),
        "../../up": np.arange(3),
        "/absolute//x/.": np.arange(4),
        "C:\\drive": np.arange(5),
        "bool.npy": np.arange(6),
        "100%2F": np.arange(7),
        "層</script>$": np.arange(8),
    }


@pytest.fixture(scope="session")
def odd_run(tmp_path_factory, odd_values):
    path = tmp_path_factory.mktemp("cli") / "-\x1b[0m <b>odd"
    with every_step(path) as hook:
        hook.begin_step()
        for name, value in odd_values.items():
            hook.save_tensor(name, value)
    return path


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
