import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store", "kills", "flags"),
    [("disk", 30, ""), ("s3", 8, ""), ("disk", 2, "--retention"), ("s3", 2, "--retention")],
)
def test_a_short_torture(store, kills, flags, seed):
    arguments = [f"--store={store}", f"--kills={kills}", f"--seed={seed}", *flags.split()]
    subprocess.run([sys.executable, "-m", "tests.torture", *arguments], cwd=ROOT, check=True)
