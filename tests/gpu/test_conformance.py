import pytest

from tests.conformance.suite import Conformance
from tests.conformance.torch_job import TorchJob, TorchOptimizerJob
from tests.gpu.waiting import no_synchronisation

pytestmark = pytest.mark.gpu


class TestOnTheDevice(Conformance):
    @pytest.fixture(params=[TorchJob, TorchOptimizerJob])
    def make_job(self, request, device, path):
        class Unsynchronised(request.param):
            def steps(self, mode, batches):
                with no_synchronisation():
                    super().steps(mode, batches)

        return lambda weights: Unsynchronised(weights, device)
