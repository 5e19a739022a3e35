import lightning
import pytest
import torch

from tests.conformance import torch_job
from tests.conformance.suite import LEARNING_RATE, Conformance
from tests.lightning.modules import QUIET
from tevent import modes
from tevent.lightning import TeventCallback

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


class Net(torch_job.Net, lightning.LightningModule):
    def training_step(self, batch, index):
        return self.criterion(self(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LEARNING_RATE)


class LightningJob(torch_job.TorchJob):
    """The callback registers the model and the optimizer, and sets the modes and the steps."""

    further_names = frozenset({"scalar/learning_rate", "loss_output_0"})

    def __init__(self, weights):
        super().__init__(weights)
        state, self.net = self.net.state_dict(), Net()
        self.net.load_state_dict(state)
        vars(self.net)["criterion"] = self.loss  # and so no layer of it

    def attach(self, hook):
        self.hook = hook
        hook.register_loss(self.loss)

    def steps(self, mode, batches):
        callbacks = [TeventCallback(self.hook)] if self.hook else []
        trainer = lightning.Trainer(
            callbacks=callbacks, max_epochs=1, enable_checkpointing=False, **QUIET
        )
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        (trainer.fit if mode is modes.TRAIN else trainer.validate)(self.net, loader)


class TestLightning(Conformance):
    @pytest.fixture
    def make_job(self):
        return LightningJob
