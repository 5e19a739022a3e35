import pytest

from tests.conformance.suite import Conformance
from tests.conformance.torch_job import TorchJob, TorchOptimizerJob


class TestPyTorch(Conformance):
    @pytest.fixture(params=[TorchJob, TorchOptimizerJob])
    def make_job(self, request):
        return request.param
