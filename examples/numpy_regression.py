"""Records a training loop that uses no framework.

python examples/numpy_regression.py [OUT_DIR]
"""

import sys
import time

import numpy as np

import tevent

out_dir = sys.argv[1] if len(sys.argv) > 1 else time.strftime("runs/regression-%Y%m%d-%H%M%S")
inputs = np.random.default_rng(0).standard_normal((200, 3))
targets = inputs @ np.array([1.0, -2.0, 0.5])
weight = np.zeros(3)

with tevent.Hook(out_dir, save_config=tevent.SaveConfig(save_interval=10)) as hook:
    for _ in range(51):
        hook.begin_step()
        errors = inputs @ weight - targets
        gradient = 2 * inputs.T @ errors / len(inputs)
        hook.save_tensors({"weight": weight, "gradient/weight": gradient})
        hook.save_scalar("loss", np.mean(errors**2))
        weight -= 0.1 * gradient

trial = tevent.create_trial(out_dir)
for step, norm in zip(*trial.tensor("gradient/weight").series("l2"), strict=True):
    print(f"step {step:2}: gradient l2 {norm:.5f}")
print("weight at step 50:", trial.tensor("weight").value(50).round(2))
