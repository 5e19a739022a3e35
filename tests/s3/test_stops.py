import pytest

from tests.watching.test_stops import stop_from_outside


@pytest.mark.slow
def test_another_process_stops_one_attempt_through_the_bucket(url, run_python):
    stop_from_outside(url, run_python)
