"""`watch` on two ranks of gloo, under DDP and FSDP2."""

import pytest
import torch

import tevent
from tests.watch.loops import rows
from tests.watch.two_ranks import STEPS
from tevent._session.budget import FULL_STEPS

pytestmark = pytest.mark.slow


def test_two_ranks_give_whole_gradients_and_every_loss(run_python, tmp_path):
    script = "import runpy; runpy.run_module('tests.watch.two_ranks', run_name='__main__')"
    run_python(script, env={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})
    for wrapper in "ddp", "fsdp":
        losses, gradients = torch.load(tmp_path / f"{wrapper}.pt")
        for case in "before", "after", "thinned":
            run = tmp_path / f"{wrapper}-{case}"
            recorded = [(row[0], row[7]) for row in rows(run) if row[5] == "loss"]
            assert recorded == [(index // 2, loss) for index, loss in enumerate(losses)]
            gradient = tevent.create_trial(run).tensor("gradient/Sequential_0.weight")
            steps, norms = gradient.series("l2")
            assert list(norms) == pytest.approx([gradients[step] for step in steps])
            assert set(steps) >= set(range(FULL_STEPS if case == "thinned" else STEPS))
