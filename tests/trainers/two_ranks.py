"""Two gloo processes make the runs of test_ranks.py, in the working directory."""

import json
import os
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from tests.lightning import modules, processes
from tests.runs import on_two_ranks
from tests.trainers import scripts
from tests.trainers.ways import Way
from tevent.exceptions import TeventWarning

STOPPING = ["ExplodingTensor:action_str=stoptraining"]


def lightning(way, spoils=False):
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    class Net(modules.Net):
        def training_step(self, batch, index):
            return super().training_step(batch, index) * (torch.inf if spoils else 1)

    options = {"strategy": "ddp", "devices": 2, "plugins": TorchElasticEnvironment()}
    trainer, model, state = modules.fit(way, Net, max_epochs=99 if spoils else 2, **options)
    return (model.seen["TRAIN"], model.seen["norms"], trainer.global_step), state


def hugging_face(way, spoils=False):
    options = {"learning_rate": 1e30, "max_steps": 99} if spoils else {"max_steps": 3}
    logged, state = scripts.hugging_face(way, "checkpoints", ddp_backend="gloo", **options)
    return (logged.loss, logged.grad_norm, logged.trainer.state.global_step), state


def accelerate(way, spoils=False):
    seen, state = scripts.accelerate(way, size=20)
    return (seen.losses, seen.norms, len(seen.norms)), state


def ignite(way, spoils=False):
    def wrap(model):
        model[0].bias.data += torch.nan if spoils else 0
        torch.manual_seed(dist.get_rank())
        return torch.nn.parallel.DistributedDataParallel(model)

    seen, state = scripts.ignite(way, wrap=wrap, epochs=99 if spoils else 2)
    return (seen.losses, seen.norms, len(seen.norms)), state


def main(rank):
    warnings.simplefilter("error", TeventWarning)
    ranks = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) | {"GROUP_RANK": "0"}
    os.environ |= ranks | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2")
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # unused: the group exists
    dist.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=2)
    for script in lightning, hugging_face, accelerate, ignite:
        name, (seen, state) = script.__name__, script(None)
        for way in "before", "callback":
            assert script(Way(way, f"{name}-{way}", include_workers="all"))[1] == state
            dist.barrier()
        if script is not accelerate:  # which stops as any plain loop does
            seen += (script(Way("before", f"{name}-stop", rules=STOPPING), True)[0][2],)
        Path(f"{name}-{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    import transformers.trainer  # noqa: F401, once for both

    for strategy in "ddp_fork", "ddp_spawn":
        processes.main(strategy)
    on_two_ranks(main)
