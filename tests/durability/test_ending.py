"""How a real process ends, and what its run then holds."""

import contextlib
import copy
import pickle
import signal
import sys
import textwrap

import pytest

import tevent
from tests.runs import eventually, every_step, record_steps
from tevent._session import signals
from tevent.exceptions import NoMoreData

pytestmark = pytest.mark.slow

PRELUDE = """
import multiprocessing, os, signal, sys, threading, time
import numpy as np
import tevent
from tests.runs import eventually, every_step, record_steps
from tests.store.faulty import faulty

out_dir = sys.argv[1]

def send(number):
    os.kill(os.getpid(), number)
"""


@pytest.fixture
def job(run_python, out_dir):
    def run(code, exit_code=0):
        result = run_python(PRELUDE + textwrap.dedent(code), out_dir, check=False, timeout=60)
        assert result.returncode == exit_code, result.stderr
        assert "Warning: " not in result.stderr.replace("DeprecationWarning: ", "")
        return result.stdout.split()

    return run


def assert_holds(out_dir, status, steps):
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == (status, list(range(steps)))
    assert [value[-1] for value in trial.tensor("x").values().values()] == list(range(steps))
    assert tevent.verify(out_dir).problems == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_everything_and_still_ends_the_process(job, out_dir, number):
    script = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        record_steps(every_step(out_dir, flush_seconds=600), 5, size=5000)
        send({int(number)})
        time.sleep(30)
    """
    job(script, -number)
    assert_holds(out_dir, "failed", 5)


@pytest.mark.parametrize("set_first", [True, False])
@pytest.mark.parametrize(("leaves", "status"), [(True, "failed"), (False, "finished")])
def test_the_programs_handler_runs_after_a_flush(job, out_dir, set_first, leaves, status):
    script = f"""
        def handler(*_):
            print(len(os.listdir(out_dir + "/live")))
            if {leaves}:
                sys.exit(0)

        if {set_first}:
            signal.signal(signal.SIGTERM, handler)
        hook = every_step(out_dir, flush_seconds=600)
        if not {set_first}:
            signal.signal(signal.SIGTERM, handler)
        record_steps(hook, 3, size=5000)
        send(signal.SIGTERM)
        record_steps(hook, 2).close()
        print(signal.getsignal(signal.SIGTERM) is handler)
    """
    assert job(script) == (["1"] if leaves else ["1", "True"])
    assert_holds(out_dir, status, 3 if leaves else 5)


def test_a_handler_that_chains_to_the_one_it_found_is_not_killed_by_that(job, out_dir):
    script = """
        hook = every_step(out_dir)
        found = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *arguments: callable(found) and found(*arguments))
        record_steps(hook, 3)
        send(signal.SIGTERM)
        record_steps(hook, 2).close()
    """
    job(script)
    assert_holds(out_dir, "finished", 5)


@pytest.mark.parametrize(
    ("ending", "exit_code"),
    [
        ("sys.exit(3)", 3),
        ("leave('out of data')", 1),
        ("sys.exit('')", 1),
        ("exit(1)", 1),
        ("raise SystemExit(2)", 2),
        ("raise type('GiveUp', (SystemExit,), {})(2)", 2),
        ("sys.exit(0)", 0),
        ("import atexit; atexit.register(hook.close); sys.exit(3)", 3),
        ("import atexit; atexit.register(hook.close); 1 / 0", 1),
        ("import atexit; atexit.register(hook.close)", 0),
        ("raise SystemExit", 0),
        ("try: sys.exit(1)\nexcept SystemExit as error: assert error.code == 1", 0),
        ("try: sys.exit(1)\nexcept SystemExit as error: error.code = 0; raise", 0),
        ("threading.Thread(target=sys.exit, args=[1]).start()", 0),
    ],
)
def test_the_exit_status_decides(job, out_dir, ending, exit_code):
    start = "from sys import exit as leave\nhook = record_steps(every_step(out_dir), 3)\n"
    job(start + ending, exit_code)
    assert_holds(out_dir, "failed" if exit_code else "finished", 3)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@pytest.mark.parametrize("set_first", [True, False])
def test_a_handler_that_exits_with_0_has_not_finished(job, out_dir, name, set_first):
    script = f"""
        if {set_first}:
            signal.signal(signal.{name}, lambda *_: sys.exit(0))
        record_steps(every_step(out_dir), 3)
        if not {set_first}:
            signal.signal(signal.{name}, lambda *_: sys.exit(0))
        send(signal.{name})
        time.sleep(30)
    """
    job(script)
    assert_holds(out_dir, "failed", 3)
    record_steps(every_step(out_dir), 2).close()
    assert_holds(out_dir, "finished", 5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
@pytest.mark.parametrize(("more", "status"), [(0, "failed"), (4, "failed"), (10, "finished")])
def test_a_loop_that_ends_soon_after_a_signal_has_not_finished(
    out_dir, handle, number, more, status
):
    received = handle(number)
    with every_step(out_dir) as hook:
        record_steps(hook, 20)
        signal.raise_signal(number)
        record_steps(hook, more)
    assert received == [number]
    assert_holds(out_dir, status, 20 + more)
    record_steps(every_step(out_dir, resume=True), 1).close()  # the signal is not held against it
    assert_holds(out_dir, "finished", 21 + more)


def test_a_signal_of_long_ago_is_not_why_a_job_ends(out_dir, handle, monkeypatch):
    monkeypatch.setattr(signals, "_LONGEST_NOTICE_SECONDS", -1)
    handle(signal.SIGUSR1)
    with every_step(out_dir) as hook:
        record_steps(hook, 20)
        signal.raise_signal(signal.SIGUSR1)
        record_steps(hook, 1)
    assert_holds(out_dir, "finished", 21)


@pytest.mark.parametrize(
    ("block", "status"),
    [
        ("try: 1 / 0\nfinally: hook.close()", "failed"),
        ("try: sys.exit(2)\nfinally:\n for each in [hook]: each.close()", "failed"),
        ("try: 1 / 0\nfinally:\n try: hook.close()\n except OSError: pass", "failed"),
        ("try: 1 / 0\nfinally: (lambda: hook.close())()", "failed"),
        ("try: 1 / 0\nexcept Exception: hook.close(); raise", "failed"),
        ("try: 1 / 0\nexcept Exception: hook.close(); sys.exit(1)", "failed"),
        ("with contextlib.closing(hook): 1 / 0", "failed"),
        ("with hook: sys.exit('')", "failed"),
        ("try: sys.exit(0)\nfinally: hook.close()", "finished"),
        ("try: sys.exit(1)\nexcept SystemExit: hook.close()", "finished"),
        ("try: next(iter([]))\nexcept StopIteration as stop: hook.close()", "finished"),
        ("try: next(iter([]))\nexcept StopIteration: hook.close(); sys.exit()", "finished"),
        ("try: 1 / 0\nexcept Exception: hook.close(); assert hook", "finished"),
        ("try: 1 / 0\nexcept Exception: pass\nfinally: hook.close()", "finished"),
    ],
)
def test_closing_while_an_exception_is_handled(out_dir, block, status):
    hook = record_steps(every_step(out_dir), 2)
    with contextlib.suppress(ZeroDivisionError, SystemExit):
        exec(block, {"hook": hook, "sys": sys, "contextlib": contextlib})
    assert_holds(out_dir, status, 2)


@pytest.mark.parametrize("steps_before", [None, 0, 2])
def test_a_native_handler_works_while_the_hook_is_open_and_after(job, out_dir, steps_before):
    script = f"""
        import faulthandler

        def register():
            faulthandler.register(signal.SIGTERM, sys.stdout, all_threads=False)

        if {steps_before is None}:
            register()
        hook = record_steps(every_step(out_dir), {steps_before or 0})
        if {steps_before is not None}:
            register()
        record_steps(hook, {3 - (steps_before or 0)})
        signal.raise_signal(signal.SIGTERM)
        hook.close()
        signal.raise_signal(signal.SIGTERM)
    """
    assert job(script).count("Stack") == 2
    assert tevent.create_trial(out_dir).steps() == [0, 1, 2]
    if not steps_before:
        assert_holds(out_dir, "failed", 3)


@pytest.mark.parametrize(("closes", "status"), [(True, "finished"), (False, "failed")])
def test_a_native_handler_that_passes_the_signal_on_ends_the_process(job, out_dir, closes, status):
    script = f"""
        import faulthandler

        hook = every_step(out_dir, flush_seconds=600)
        faulthandler.register(signal.SIGTERM, sys.stdout, all_threads=False, chain=True)
        record_steps(hook, 3)
        if {closes}:
            hook.close()
        signal.raise_signal(signal.SIGTERM)
        time.sleep(30)
    """
    assert job(script, -signal.SIGTERM).count("Stack") == 1
    assert_holds(out_dir, status, 3)


def test_a_native_handler_that_calls_the_one_it_found_is_not_killed_by_that(job, out_dir):
    script = """
        import ctypes

        Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)
        set_handler = ctypes.CDLL(None).signal
        set_handler.restype = Handler
        hook = every_step(out_dir)
        found = set_handler(signal.SIGTERM, own := Handler(lambda number: found(number)))
        record_steps(hook, 3)
        signal.raise_signal(signal.SIGTERM)
        record_steps(hook, 2).close()
    """
    job(script)
    assert_holds(out_dir, "failed", 5)


def test_sigterm_during_close_lets_it_finish(job, out_dir):
    script = """
        def before_write(path):
            if "/events/" in path:
                send(signal.SIGTERM)
                time.sleep(0.3)

        record_steps(every_step(**faulty(out_dir, before_write)), 5, size=5000).close()
    """
    job(script, -signal.SIGTERM)
    assert_holds(out_dir, "finished", 5)


@pytest.mark.parametrize(("size", "folder"), [(100_000, "tensors"), (500, "live")])
def test_sigterm_while_waiting_at_the_cap_keeps_what_was_saved(job, out_dir, size, folder):
    script = f"""
        first = threading.Lock()

        def before_write(path):
            if "/{folder}/" in path:
                if first.acquire(blocking=False):
                    time.sleep(0.3)
                    send(signal.SIGTERM)
                    time.sleep(0.3)


        hook = every_step(**faulty(out_dir, before_write), max_buffer_bytes=2 << 20)
        while True:
            print(record_steps(hook, 1, size={size}).step, flush=True)
    """
    saved = len(job(script, -signal.SIGTERM))
    trial = tevent.create_trial(out_dir)
    assert len(trial.steps()) in (saved, saved + 1)
    assert_holds(out_dir, "failed", len(trial.steps()))


KILLED = """
    hook = record_steps(every_step(out_dir, flush_seconds=600), 4, size=5000)
    hook.flush()
    record_steps(hook, 2)
    send(signal.SIGKILL)
"""


def test_after_sigkill_the_run_is_stalled_and_waits_end(job, out_dir):
    job(KILLED, -signal.SIGKILL)
    assert_holds(out_dir, "stalled", 3)
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("x").value(3)[0] == 3
    with pytest.raises(NoMoreData):
        trial.wait_for_steps([3], timeout=20)


def test_d6_a_restart_after_a_kill_records(job, out_dir):
    job(KILLED, -signal.SIGKILL)
    record_steps(every_step(out_dir), 2, offset=100).close()
    trial = tevent.create_trial(out_dir)
    assert trial.status == "finished"
    assert trial.tensor("x").series()[1].tolist() == [0, 1, 2, 3, 104, 105]  # nothing is hidden


def test_a_hung_loop_gets_its_last_rows_out(out_dir):
    hook = every_step(out_dir, flush_seconds=0.05)
    trial = tevent.create_trial(out_dir)
    record_steps(hook, 3, size=5000)
    eventually(lambda: trial.events().num_rows == 3)
    assert (trial.status, trial.steps()) == ("running", [0, 1])
    assert trial.tensor("x").value(2)[0] == 2


def test_d7_the_exit_handler_leaves_a_deleted_run_deleted(run_python, out_dir):
    script = "import shutil\nrecord_steps(every_step(out_dir), 2)\nshutil.rmtree(out_dir)"
    assert "was deleted" in run_python(PRELUDE + script, out_dir).stderr
    assert not out_dir.exists()


def test_children_never_write_flush_or_end_the_parents_run(job, out_dir):
    script = """
        def meddle(hook, signal_number=0):
            record_steps(hook, 2, size=5000, name="child").flush()
            send(signal_number)
            hook.close()

        if __name__ == "__main__":
            hook = record_steps(every_step(out_dir, flush_seconds=600), 2, size=5000)
            for method, number in [("fork", 0), ("spawn", 0), ("fork", signal.SIGTERM)]:
                child = multiprocessing.get_context(method).Process(
                    target=meddle, args=[hook, number]
                )
                child.start()
                child.join()
                assert child.exitcode == -number
            if not os.fork():
                sys.exit()
            os.wait()
            print(len(os.listdir(out_dir + "/live")), tevent.has_training_ended(out_dir))
            record_steps(hook, 2)
    """
    assert job(script) == ["0", "False"]
    assert_holds(out_dir, "finished", 4)
    assert tevent.create_trial(out_dir).tensor_names() == ["x"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_childs_own_hook_is_closed_when_it_ends(job, out_dir, method):
    script = f"""
        def train(name):
            record_steps(every_step(out_dir + "/" + name), 3, size=5000)
            assert name != "failed"
            sys.exit(name == "exited")

        if __name__ == "__main__":
            for name in ("finished", "failed", "exited"):
                child = multiprocessing.get_context("{method}").Process(target=train, args=[name])
                child.start()
                child.join()
    """
    job(script)
    for status in ("finished", "failed"):
        assert_holds(out_dir / status, status, 3)
    assert_holds(out_dir / "exited", "failed", 3)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda hook: pickle.loads(pickle.dumps(hook))])
def test_a_copy_of_a_hook_is_inert(out_dir, clone):
    hook = record_steps(every_step(out_dir), 2)
    with clone(hook) as twin:
        assert twin.state_dict() == hook.state_dict()
        record_steps(twin, 2, offset=100).save_scalar("twin", 1.0)
        twin.flush()
    record_steps(hook, 1).close()
    assert_holds(out_dir, "finished", 3)
