import functools
import gc
import os
import secrets
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner, Result

import tevent
from tevent._seeds import seeded
from tevent._session import lifetime
from tevent.adapter import del_hook

ROOT = Path(__file__).parent.parent
SEED = pytest.StashKey[int]()

pytest.register_assert_rewrite("tests.api.suite", "tests.conformance.suite")

os.environ.update(
    AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="testtest123", AWS_EC2_METADATA_DISABLED="true"
)

if hasattr(CliRunner(), "mix_stderr"):  # click 8.1's runner gives the streams apart or together
    CliRunner.__init__ = functools.partialmethod(CliRunner.__init__, mix_stderr=False)
    Result.output = property(lambda result: result.stdout + result.stderr)


def pytest_configure(config):
    if os.environ.get("TEVENT_SANITIZE") and "sanitized" not in tevent.__file__:
        raise pytest.UsageError(f"{tevent.__file__} is not the sanitized build")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the imported frameworks. Each pass over them takes 0.3 s."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _fail_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and SEED in item.stash:
        report.sections.append(("random inputs", f"replay with TEVENT_SEED={item.stash[SEED]}"))
    return report if item.get_closest_marker("gpu") else _fail_if_skipped_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


@pytest.fixture
def seed(request):
    """Python, NumPy and the frameworks are seeded with it while the test runs."""
    with seeded() as value:
        request.node.stash[SEED] = value
        yield value


@pytest.fixture
def rng(seed):
    return np.random.default_rng(seed)


@pytest.fixture
def out_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def long_strides(monkeypatch):
    """A budget may thin a test's few steps as it would those late in a run."""
    monkeypatch.setattr("tevent._session.budget.highest_level", lambda mode_step: 20)


@pytest.fixture
def handle():
    """`handle(number)` sets a handler for this test, and gives the list of what it receives."""
    received, found = [], {}

    def handle(number):
        found[number] = signal.signal(number, lambda number, _: received.append(number))
        return received

    yield handle
    for number, handler in found.items():
        signal.signal(number, handler)


@pytest.fixture(autouse=True)
def spool(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "spools" / secrets.token_hex(4)
    monkeypatch.setenv("TEVENT_SPOOL_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def no_hook_outlives_its_test():
    yield
    for session in list(lifetime._open_sessions):
        session.end(None)
    del_hook()


@pytest.fixture
def run_python(tmp_path):
    """Runs a script in a new process, which can import tevent and `tests`."""

    def run(code, *arguments, check=True, env=None, timeout=120):
        script = tmp_path / f"script_{secrets.token_hex(4)}.py"
        script.write_text(textwrap.dedent(code))
        search_path = os.pathsep.join([str(Path(tevent.__file__).parent.parent), str(ROOT)])
        result = subprocess.run(
            [sys.executable, script, *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": search_path, **(env or {})},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    return run
