"""S3 from processes that end, fork, or read what another writes."""

import asyncio
import gc
import signal

import pytest

import tevent
from tests.runs import every_step, record_steps
from tests.s3.server import environment_for

pytestmark = pytest.mark.slow

RECORD = """
import os, signal, sys, time
import tevent
from tests.runs import every_step, record_steps

signal.signal(signal.SIGINT, signal.default_int_handler)
connector = {"use_dns_cache": False, "force_close": True, "keepalive_timeout": None}
options = {"config_kwargs": {"connector_args": connector}}
hook = every_step(sys.argv[1], flush_seconds=3600, storage_options=options)
record_steps(hook, 3, size=2000)
"""


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ("", 0, "finished"),
        ("raise KeyError", 1, "failed"),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "failed"),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, "failed"),
    ],
    ids=["exit", "exception", "SIGINT", "SIGTERM"],
)
def test_every_ending_keeps_everything(url, proxy, server, run_python, ending, code, status):
    """With a host name and no kept connection or address, each last upload needs a look-up."""
    environment = environment_for(proxy.port, "localhost")
    result = run_python(RECORD + ending, url, check=False, env=environment)
    assert result.returncode == code, result.stderr
    assert [word for word in ("Warning", "Unclosed", "ignored") if word in result.stderr] == []
    trial = tevent.create_trial(url)
    assert trial.status == status
    assert [trial.tensor("x").value(step)[-1] for step in range(3)] == [0, 1, 2]
    assert server.fs.find(f"{url}/live") == []


def test_the_loop_that_fsspec_shares_is_left_alone(url, run_python):
    script = """
import fsspec.asyn
hook.close()
assert tevent.create_trial(sys.argv[1]).steps() == [0, 1, 2]
assert fsspec.asyn.loop == [None]
"""
    run_python(RECORD + script, url)


def test_a_reader_sees_what_another_process_adds(url, run_python):
    with pytest.raises(KeyError), every_step(url) as hook:
        record_steps(hook, 2)
        raise KeyError
    trial = tevent.create_trial(url, storage_options={"use_listings_cache": True})
    before = trial.steps()
    run_python(RECORD, url)
    assert trial.steps() == list(range(len(before) + 3))
    assert trial.tensor("x").value(trial.steps()[-1]).size == 2000


def test_forked_children_read_and_leave_the_run_alone(url, run_python):
    script = """
import gc, multiprocessing, s3fs.core
from tevent._store.files.folder import RunFolder

def on_own_loop(loop, *arguments, sync=s3fs.core.sync, **options):
    if loop is parents_loop and os.getpid() != parent:
        print("a child waits for its parent's loop", file=sys.stderr)
    return sync(loop, *arguments, **options)

parents_loop = RunFolder(sys.argv[1]).fs.loop
parent, s3fs.core.sync = os.getpid(), on_own_loop

def last_of(step, given=None):
    hook.save_tensor("from a child", 1.0)
    value = int((given or trial).tensor("x").value(step)[-1])
    gc.collect()
    return value

trial = tevent.create_trial(sys.argv[1])
assert trial.steps() == [0, 1]
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.starmap(last_of, [(0, None), (1, trial), (2, None)]) == [0, 1, 2]
for reads in (False, True):
    if not (child := os.fork()):
        sys.exit(last_of(0) if reads else 0)
    assert os.waitpid(child, 0)[1] == 0
assert trial.status == "running"
record_steps(hook, 1, size=2000)
"""
    result = run_python(RECORD + script, url, timeout=60, env={"PYTHONWARNINGS": "ignore"})
    assert result.stderr == ""
    trial = tevent.create_trial(url)
    assert (trial.status, trial.tensor_names(), trial.steps()) == ("finished", ["x"], [0, 1, 2, 3])


def test_a_filesystem_that_another_event_loop_collects_closes_on_its_own(url, caplog):
    record_steps(every_step(url), 2).close()
    trials = [tevent.create_trial(url)]

    async def drop():  # as in a notebook, whose cells run inside a loop
        trials.clear()
        gc.collect()
        await asyncio.sleep(0.2)

    asyncio.run(drop())
    gc.collect()
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []
