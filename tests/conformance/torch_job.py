"""The conformance job in PyTorch, on any device."""

import torch
from torch import nn

import tevent.pytorch
from tests.conformance.suite import GRADIENTS, LEARNING_RATE, PARAMETERS, Job, forward_values
from tevent import modes


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


def copied(tensor):
    return tensor.detach().cpu().numpy().copy()


def _attributes(owner):
    """The name of each, and the size of each container."""
    return {k: len(v) if isinstance(v, dict | list | set) else None for k, v in vars(owner).items()}


class TorchJob(Job):
    """Each forward call is a step."""

    hook_class = tevent.pytorch.Hook

    def __init__(self, weights, device="cpu"):
        self.device, self.hook = device, None
        self.net, self.loss = Net().to(device), nn.MSELoss()
        self.net.load_state_dict({path: torch.tensor(value) for path, value in weights.items()})
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=LEARNING_RATE)

    def attach(self, hook):
        self.hook = hook
        hook.register_module(self.net)
        hook.register_loss(self.loss)

    def tensors(self, batch):
        return [torch.tensor(array, device=self.device) for array in batch]

    def train_on(self, batch):
        x, y = batch
        self.net.train()
        loss = self.loss(self.net(x), y)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        return loss.detach()

    @torch.no_grad()
    def evaluate_on(self, batch):
        x, y = batch
        self.net.eval()
        return self.loss(self.net(x), y)

    def run(self, mode, batches):
        self.steps(mode, [self.tensors(batch) for batch in batches])

    def steps(self, mode, batches):
        """Nothing here moves data to or from the device."""
        if self.hook:
            self.hook.set_mode(mode)
        for batch in batches:
            (self.train_on if mode is modes.TRAIN else self.evaluate_on)(batch)

    def observe(self, x, y):
        x, y = self.tensors((x, y))
        hidden = self.net.fc1(x)
        activated = self.net.act(hidden)
        prediction = self.net.fc2(activated)
        loss = self.loss(prediction, y)
        parameters = list(self.net.parameters())
        values = {
            **dict(zip(PARAMETERS, parameters, strict=True)),
            **dict(zip(GRADIENTS, torch.autograd.grad(loss, parameters), strict=True)),
            **forward_values(x, y, hidden, activated, prediction, loss),
        }
        return {name: copied(value) for name, value in values.items()}

    def weights(self):
        return {path: copied(value) for path, value in self.net.named_parameters()}

    def traces(self):
        modules, parameters = [*self.net.modules(), self.loss], list(self.net.parameters())
        return (
            [_attributes(owner) for owner in (*modules, *parameters, self.optimizer)],
            [(vars(m._forward_hooks).copy(), vars(m._forward_pre_hooks).copy()) for m in modules],
            [len(p._post_accumulate_grad_hooks or ()) for p in parameters],
            [len(p._backward_hooks or ()) for p in parameters],
        )


class TorchOptimizerJob(TorchJob):
    """Each update is a step."""

    further_names = frozenset({"scalar/learning_rate"})

    def attach(self, hook):
        super().attach(hook)
        hook.register_optimizer(self.optimizer)
