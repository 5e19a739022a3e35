import pytest

from tests.conformance.plain_job import NumPyJob
from tests.conformance.suite import Conformance


class TestNumPy(Conformance):
    @pytest.fixture
    def make_job(self):
        return NumPyJob
