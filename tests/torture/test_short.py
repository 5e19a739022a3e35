import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(("store", "kills"), [("disk", 30), ("s3", 8)])
def test_a_short_torture(store, kills, seed):
    arguments = [f"--store={store}", f"--kills={kills}", f"--seed={seed}"]
    subprocess.run([sys.executable, "-m", "tests.torture", *arguments], cwd=ROOT, check=True)
