import array
import gc
import sys
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest

from tests.core.rows import Rig
from tevent._core.recorder import Recorder, Request
from tevent._core.scan import summarize, widen
from tevent.exceptions import DataLossError, SMDebugTypeError, SMDebugValueError

OPTIONS = [{}, {"keep": True}, {"digest": True}, {"histogram": True, "reductions": ("median",)}]


def read_in_every_way(rig, source):
    summarize(source)
    widen(source)
    for options in OPTIONS:
        rig.record(source, replaces=True, **options)


@pytest.mark.parametrize("size", [3, 40_000])
def test_source_is_released_when_the_call_returns(size):
    rig, resizable = Rig(), array.array("f", range(size))
    values = np.arange(2 * size, dtype="f4")
    halves, strided = values.astype(ml_dtypes.bfloat16), values[::2]
    for source in (resizable, values, halves, strided, values.__dlpack__()):
        references = sys.getrefcount(source)
        read_in_every_way(rig, source)
        assert sys.getrefcount(source) == references
    resizable.append(0)  # raises BufferError while an export is held


def test_source_is_released_on_every_error():
    stopped = Rig()
    stopped.staging.stop()
    without_staging = Recorder("worker_0", 0, "w", None, 1 << 40, None)
    failing_flush = Recorder("worker_0", 0, "w", None, 0, lambda: 1 / 0)
    request = Request("t", "custom", keep=True)
    for recorder, source, microseconds, error in [
        (stopped.recorder, np.ones(2000), None, DataLossError),
        (without_staging, np.ones(2000), None, SMDebugValueError),
        (without_staging, np.ones(2), "noon", TypeError),
        (without_staging, np.array([None]), None, SMDebugTypeError),
        (without_staging, np.zeros(2, "M8[s]"), None, SMDebugTypeError),
        (failing_flush, np.ones(2), None, ZeroDivisionError),
    ]:
        references = sys.getrefcount(source)
        # The exception stays alive, as one that a hook holds for later does.
        with pytest.raises(error) as caught:
            recorder.record(request, source, microseconds)
        assert sys.getrefcount(source) == references, caught


@pytest.mark.slow
def test_steady_recording_holds_no_more_python_memory():
    rig, values = Rig(), np.arange(2000.0)

    def steps(count):
        for step in range(count):
            rig.recorder.move_to(step, f"mode {step}", step)
            values[-1] = step
            read_in_every_way(rig, values)
            rig.recorder.record_strings(Request(f"text {step}", "custom"), [f"{step}"], (1,))
            rig.recorder.take()
            rig.flush()
            rig.files.clear()
        gc.collect()
        # Python's cache of attribute look-ups holds on to a few thousand strings.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        warm = steps(20)
        assert steps(400) - warm < 400 * 16  # less than the smallest object a step
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_batches_free_their_columns_whether_imported_or_not(run_python):
    script = """
        import os, resource, sys
        import pyarrow as pa
        from tests.core.rows import Rig

        def peak_after(rounds):
            for index in range(rounds):
                rig = Rig()
                for _ in range(50):
                    rig.record(bytes(4096), keep=True, histogram=True)
                if index % 3 == 1:
                    rig.recorder.take()
                if index % 3 == 2:
                    pa.record_batch(rig.recorder.take())
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            return peak >> (20 if sys.platform == "darwin" else 10)

        if os.fork():  # a child's peak starts afresh, where this one's is that of pytest
            sys.exit(os.wait()[1] != 0)
        print(-peak_after(100) + peak_after(1500))
    """
    no_quarantine = {"ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=1"}
    assert int(run_python(script, env=no_quarantine).stdout) < 30  # a leak holds 100 MiB


@pytest.mark.slow
def test_recorder_in_a_cycle_is_collected():
    class Writer:
        def __init__(self):
            self.recorder = Recorder("worker_0", 0, "w", None, 0, self.__init__)

    writer = weakref.ref(Writer())
    gc.collect()
    assert writer() is None
