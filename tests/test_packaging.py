"""Each way of installing gives a tevent that works outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def call(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the working tree's files, and the sdist and wheel built from it."""
    checkout, dist = tmp_path_factory.mktemp("checkout"), tmp_path_factory.mktemp("dist")
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, checkout / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        call(*git, *command, cwd=checkout)
    call(sys.executable, "-m", "build", "--outdir", dist, cwd=checkout)
    return {
        "sdist": next(dist.glob("*.tar.gz")),
        "wheel": next(dist.glob("*.whl")),
        "git": f"git+file://{checkout}",
    }


@pytest.mark.parametrize("source", ["sdist", "wheel", "git"])
def test_an_install_runs_the_example(sources, source, tmp_path):
    python = tmp_path / "env/bin/python"
    call(sys.executable, "-m", "venv", tmp_path / "env", cwd=tmp_path)
    call(python, "-m", "pip", "install", "--no-compile", sources[source], cwd=tmp_path)
    shutil.copy(ROOT / "examples/numpy_regression.py", tmp_path)
    output = call(python, "-I", "numpy_regression.py", cwd=tmp_path)
    assert output.endswith("weight at step 50: [ 1.  -2.   0.5]\n")
    shutil.rmtree(tmp_path / "env")
