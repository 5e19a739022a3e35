"""Fine-tunes the last block of DistilGPT2 for a few steps, and records every weight at each.

python examples/huggingface_distilgpt2.py [OUT_DIR]
"""

import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import tevent
import tevent.pytorch
from tevent.huggingface import TeventCallback

out_dir = sys.argv[1] if len(sys.argv) > 1 else time.strftime("runs/distilgpt2-%Y%m%d-%H%M%S")

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model.requires_grad_(False)
model.transformer.h[-1].requires_grad_(True)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokens = tokenizer("A tensor walks into a bar and asks for its gradient.")["input_ids"]
dataset = [{"input_ids": tokens, "labels": tokens}] * 8

hook = tevent.pytorch.Hook(
    out_dir,
    save_config=tevent.SaveConfig(save_interval=1),
    include_collections=["weights", "biases", "gradients"],
)
hook.get_collection("gradients").reduction_config = tevent.ReductionConfig(norms=["l2"])
with hook, tempfile.TemporaryDirectory() as scratch:
    arguments = TrainingArguments(
        scratch,
        max_steps=4,
        learning_rate=5e-4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    trainer = Trainer(model, arguments, train_dataset=dataset, callbacks=[TeventCallback(hook)])
    trainer.train()

trial = tevent.create_trial(out_dir)
print("loss:", trial.tensor("scalar/loss").series()[1].round(2))
stored = sum(file.stat().st_size for file in Path(out_dir, "tensors").iterdir())
print(f"{len(trial.steps())} steps of {model.get_memory_footprint() >> 20} MiB: {stored >> 20} MiB")
