import json
import re

import pytest

import tevent
from tests.conftest import ROOT
from tests.in_process import run_example, run_page
from tevent import modes

pytestmark = pytest.mark.slow

TWO_RANKS = """
    import json, os, sys, time
    import ignite.distributed as idist
    import torch
    from ignite.engine import Engine, Events
    from tests.ignite.jobs import Job

    def train(rank):
        os.environ["TZ"] = f"UTC+{rank}"  # so that the ranks' clocks disagree
        time.tzset()
        job = Job(learning_rate=1e30 if rank else 0.1)
        rules = [{"name": "ExplodingTensor", "actions": "stoptraining"}]
        folder = "runs/实验-é-{timestamp}"
        hook = job.hook(folder, include_workers="all", rules=rules)
        job.trainer.add_event_handler(Events.ITERATION_STARTED, lambda: idist.barrier())  # as DDP
        if rank == 0:
            job.evaluator = Engine(lambda engine, batch: 0.5)  # Ignite's metrics are collectives
            hook.attach(job.evaluator, tag="alone")
            job.evaluate_on(Events.STARTED | Events.ITERATION_COMPLETED)
        job.run(100)
        with open(f"rank{rank}.json", "w") as file:
            json.dump([hook.out_dir, job.trainer.state.iteration], file)

    store = "file://" + os.path.abspath("rendezvous")
    idist.spawn("gloo", train, (), nproc_per_node=2, init_method=store, start_method="fork")
"""


def test_ranks_share_the_timestamped_folder_and_stop_together(run_python, tmp_path):
    run_python(TWO_RANKS, env={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})
    first, second = (json.loads((tmp_path / f"rank{r}.json").read_text()) for r in range(2))
    assert first == second
    (folder,) = (tmp_path / "runs").iterdir()
    assert re.fullmatch(r"实验-é-\d{8}-\d{6}", folder.name)
    trial = tevent.create_trial(folder)
    assert (trial.status, trial.workers()) == ("finished", ["worker_0", "worker_1"])
    steps = trial.events(regex="train/output")["mode_step"].to_pylist()
    assert sorted(steps) == sorted(2 * list(range(first[1]))) and first[1] < 400
    assert {firing.worker for firing in trial.firings()} == {"worker_1"}


def test_the_example_takes_overrides_and_resumes(out_dir, seed):
    config = ROOT / "examples/ignite_digits.yaml"
    arguments = (
        "ignite_digits.py",
        config,
        f"out_dir={out_dir}",
        "save_config.train.save_interval=25",
    )
    run_example(*arguments, "--epochs", 1)
    (checkpoint,) = out_dir.with_name("run-checkpoints").iterdir()
    run_example(*arguments, "--epochs", 3, "--resume", checkpoint, "resume=true")

    trial = tevent.create_trial(out_dir)
    assert trial.tensor("gradient/Sequential_head.weight").steps(modes.TRAIN) == [0, 25, 50, 75]
    assert trial.events(regex="relu_output", columns=["histogram"])["histogram"].null_count == 0
    steps, accuracy = trial.tensor("scalar/eval/accuracy").series()
    assert list(steps) == [32, 65, 98] and accuracy[-1] > 0.7


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("ignite.md")
