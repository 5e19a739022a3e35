"""The launch path and the GPU tests, against a stand-in for the CUDA driver."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.conftest import ROOT

# The property tests have run under the shim already. A few show that they also run this way.
SELECTION = (
    "not (TestFused or TestPortable) or misalignment and float16 or several_works or loss_scale"
)


@pytest.mark.slow
def test_the_launch_path_and_the_gpu_tests_pass(tmp_path):
    environment = {
        **{k: v for k, v in os.environ.items() if k != "CI" and not k.startswith("PYTEST_")},
        "TEVENT_TEST_STAND_IN": "1",
        "TEVENT_KERNEL_DIR": str(ROOT / "build/devices/kernels"),
    }
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner", "-k", SELECTION]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "tests/devices/launch_cases.py", "tests/gpu"],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    skipped = 47 if hasattr(torch.Tensor, "__dlpack_c_exchange_api__") else 48
    assert re.search(rf"\d\d+ passed, {skipped} skipped", result.stdout), result.stdout
