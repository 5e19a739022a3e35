import jax
import jax.numpy as jnp
import pytest

from tests.conformance.plain_job import NumPyJob
from tests.conformance.suite import GRADIENTS, PARAMETERS, SHAPES, Conformance, forward_values

pytestmark = pytest.mark.slow


def forward(weights, x, y):
    hidden = x @ weights["fc1.weight"].T + weights["fc1.bias"]
    activated = jnp.tanh(hidden)
    prediction = activated @ weights["fc2.weight"].T + weights["fc2.bias"]
    loss = jnp.mean((prediction - y) ** 2)
    return loss, forward_values(x, y, hidden, activated, prediction, loss)


@jax.jit
def all_values(weights, x, y):
    gradients, values = jax.grad(forward, has_aux=True)(weights, x, y)
    return {
        **{name: weights[path] for name, path in zip(PARAMETERS, SHAPES, strict=True)},
        **{name: gradients[path] for name, path in zip(GRADIENTS, SHAPES, strict=True)},
        **values,
    }


class JaxJob(NumPyJob):
    def compute(self, x, y):
        return all_values(self.parameters, x, y)


class TestJax(Conformance):
    @pytest.fixture
    def make_job(self):
        return JaxJob
