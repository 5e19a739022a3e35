"""The time that a script spends in the hook."""

import time

import pytest

from tevent._session.stopwatch import Stopwatch


def test_nested_calls_count_once_and_the_time_between_calls_not_at_all():
    stopwatch = Stopwatch()
    nested = stopwatch.timed(stopwatch.timed(time.sleep))
    began = time.monotonic()
    nested(0.01)
    elapsed, counted = time.monotonic() - began, stopwatch.seconds
    time.sleep(0.001)
    assert 0.01 <= counted == stopwatch.seconds <= elapsed


def test_a_call_that_raises_stops_it():
    stopwatch = Stopwatch()
    with pytest.raises(ValueError, match="invalid literal"):
        stopwatch.timed(int)("z", base=2)
    counted = stopwatch.seconds
    time.sleep(0.001)
    assert 0 < counted == stopwatch.seconds
