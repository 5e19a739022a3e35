import os
import secrets
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import numpy as np
import pytest

import tevent
from tevent._recording import lifetime, singleton

ROOT = Path(__file__).parent.parent
SEED = int(os.environ.get("TEVENT_TEST_SEED") or secrets.randbits(32))

os.environ.update(
    AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="testtest123", AWS_EC2_METADATA_DISABLED="true"
)


def pytest_configure(config):
    if os.environ.get("TEVENT_SANITIZE") and "sanitized" not in tevent.__file__:
        raise pytest.UsageError(f"{tevent.__file__} is not the sanitized build")


def pytest_terminal_summary(terminalreporter):
    if terminalreporter.stats.get("failed"):
        terminalreporter.write_line(f"replay the random inputs with TEVENT_TEST_SEED={SEED}")


def _fail_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "seed" in item.fixturenames:
        report.sections.append(("random inputs", f"TEVENT_TEST_SEED={SEED}"))
    return _fail_if_skipped_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


@pytest.fixture
def seed(request):
    """Depends on the test's name too, so that one test replays without the others."""
    return zlib.crc32(request.node.name.encode(), SEED % 2**32)


@pytest.fixture
def rng(seed):
    return np.random.default_rng(seed)


@pytest.fixture
def out_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture(autouse=True)
def no_hook_outlives_its_test():
    yield
    for hook in list(lifetime._open_hooks):
        hook._end(None)
    singleton.del_hook()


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
