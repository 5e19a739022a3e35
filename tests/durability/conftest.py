import shutil
from pathlib import Path

import pytest


@pytest.fixture
def run(out_dir):
    """A copy of the version-1 run: two workers, a killed attempt in live/, and a finished one."""
    return shutil.copytree(Path(__file__).parent.parent / "fixtures" / "format-1", out_dir)
