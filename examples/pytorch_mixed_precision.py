"""Gradient accumulation, a loss scaler and clipping: each step is one update, skipped or not.

python examples/pytorch_mixed_precision.py [OUT_DIR]
"""

import sys
import time

import torch
from torch import nn

import tevent
import tevent.pytorch

out_dir = sys.argv[1] if len(sys.argv) > 1 else time.strftime("runs/mixed-%Y%m%d-%H%M%S")
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler(device, init_scale=2.0**18)  # so high that it overflows at first

with tevent.pytorch.Hook(
    out_dir,
    save_config=tevent.SaveConfig(save_interval=1),
    reduction_config=tevent.ReductionConfig(),
    include_collections=["weights", "gradients", "updates"],
) as hook:
    hook.register_module(model)
    hook.register_optimizer(optimizer, scaler)
    for _ in range(8):
        for inputs in torch.randn(4, 16, 8, device=device):
            with torch.autocast(device, torch.float16):
                loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
            scaler.scale(loss / 4).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

trial = tevent.create_trial(out_dir)
names = "scalar/loss_scale", "gradient/Sequential_2.weight", "update/Sequential_2.weight"
columns = [trial.tensor(name).series("l2")[1] for name in names]
for step, (scale, gradient, update) in enumerate(zip(*columns, strict=True)):
    print(f"step {step}: scale {scale:6.0f}, gradient l2 {gradient:5.2f}, update l2 {update:.3f}")
