"""Asynchronous stores, written to by a hook that only the exit of its process closes."""

import fsspec
import pytest

import tevent

JOB = """
import sys
import fsspec.asyn
from tests.filesystems import stand_ins
from tests.runs import every_step, record_steps

fsspec.register_implementation(stand_ins.PROTOCOL, stand_ins.TakesNoLoop)
users_own = fsspec.filesystem(stand_ins.PROTOCOL, use_listings_cache=False)
hook = every_step(sys.argv[1], flush_seconds=3600)
record_steps(hook, 3, size=2000)
assert users_own.loop is fsspec.asyn.get_loop() and users_own.loop._default_executor is None
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "url", ["standin://{0}/{1}", "dir://{1}::standin://{0}", "asyncwrapper::file://{0}/{1}"]
)
def test_a_store_that_takes_no_loop_gets_every_row(url, out_dir, run_python):
    if url.startswith("asyncwrapper") and "asyncwrapper" not in fsspec.available_protocols():
        pytest.skip("this fsspec has no asyncwrapper")
    assert run_python(JOB, url.format(out_dir.parent, out_dir.name)).stderr == ""
    trial = tevent.create_trial(out_dir)
    assert trial.status == "finished"
    assert [trial.tensor("x").value(step)[-1] for step in range(3)] == [0, 1, 2]
    assert tevent.verify(out_dir).ok
