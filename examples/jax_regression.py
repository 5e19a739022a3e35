"""Records a JAX training loop: its parameters and gradients are pytrees, which need no adapter.

python examples/jax_regression.py [OUT_DIR]
"""

import sys
import time

import jax
import jax.numpy as jnp

import tevent


def loss_of(params, inputs, targets):
    hidden = jnp.tanh(inputs @ params["hidden"]["weight"] + params["hidden"]["bias"])
    return jnp.mean((hidden @ params["head"]["weight"] - targets) ** 2)


@jax.jit
def train_step(params, inputs, targets):
    loss, grads = jax.value_and_grad(loss_of)(params, inputs, targets)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), loss, grads


out_dir = sys.argv[1] if len(sys.argv) > 1 else time.strftime("runs/jax-%Y%m%d-%H%M%S")
with (
    tevent.seeded() as seed,
    tevent.Hook(out_dir, save_config=tevent.SaveConfig(save_interval=25)) as hook,
):
    numbers = jax.random.normal(jax.random.key(seed), (204, 4))
    inputs, targets = numbers[4:], jnp.sin(numbers[4:, 0])
    params = {
        "hidden": {"weight": numbers[:4] / 2, "bias": jnp.zeros(4)},
        "head": {"weight": jnp.full(4, 0.1)},
    }
    for _ in range(101):
        hook.begin_step()
        updated, loss, grads = train_step(params, inputs, targets)
        hook.save_tensors({"net": params, "gradient/net": grads})
        hook.save_scalar("loss", loss)
        params = updated

trial = tevent.create_trial(out_dir)
print(trial.tensor_names())
for step, norm in zip(*trial.tensor("gradient/net.hidden.weight").series("l2"), strict=True):
    print(f"step {step:3}: gradient l2 {norm:.5f}")
