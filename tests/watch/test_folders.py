"""The ranks of a job agree on the folder of `watch`, under each launcher, and jobs do not."""

import json
import os
import subprocess
import sys
from collections import defaultdict

import pytest

import tevent
from tests.conftest import ROOT

pytestmark = pytest.mark.slow

TRAIN = """
import os, sys, torch, tevent, torch.distributed as dist

def train(job, join=None, is_early=True, fails=False):
    model = torch.nn.Linear(2, 1)
    hook = tevent.watch(model) if is_early else None
    if join:
        join()
    hook = hook or tevent.watch(model)
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
    os.write(1, f"{job} {hook.out_dir}\\n".encode())
    if join:
        dist.barrier()
    if fails:
        sys.exit(1)
    hook.close()
"""


def folders_by_job(result):
    found = defaultdict(list)
    for line in result.stdout.splitlines():
        if "tevent-runs/" in line:
            found[line.split()[0]].append(line.split()[1])
    return found


def test_torchrun_keeps_one_folder_through_a_restart(tmp_path):
    (tmp_path / "train.py").write_text(
        TRAIN
        + """
restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
rank = int(os.environ["RANK"])
join = lambda: dist.init_process_group(
    "gloo", f"file://{os.getcwd()}/store{restarts}", rank=rank, world_size=2
)
train("job", join, is_early=rank == 0, fails=restarts == "0")
"""
    )
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    result = subprocess.run(
        [sys.executable, *launcher, "--standalone", "--local-addr=127.0.0.1", "train.py"],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    (folder,) = tmp_path.glob("tevent-runs/*")
    assert folders_by_job(result) == {"job": [f"tevent-runs/{folder.name}"] * 4}, result.stderr
    assert result.stderr.count("recording to") == result.stderr.count("continuing the run") == 1
    trial = tevent.create_trial(folder)
    assert (trial.status, trial.workers(), len(trial.steps())) == ("finished", ["worker_0"], 4)


def test_children_share_a_folder_only_if_they_are_ranks(run_python, tmp_path):
    script = """
import multiprocessing, tevent.pytorch, torch.multiprocessing as mp

def child(rank, job):
    store = f"file://{os.getcwd()}/{job}"
    join = lambda: dist.init_process_group("gloo", store, rank=rank, world_size=2)
    train(job, None if job == "unrelated" else join, is_early=job != "late")

for job in "early", "late", "unrelated":
    mp.start_processes(child, (job,), nprocs=2, start_method="fork")
fork = multiprocessing.get_context("fork")
children = [fork.Process(target=child, args=(rank, "by_hand")) for rank in range(2)]
[each.start() for each in children], [each.join() for each in children]
"""
    result = run_python(TRAIN + script)
    found = {job: set(folders) for job, folders in folders_by_job(result).items()}
    assert list(map(len, found.values())) == [1, 1, 2, 1], result.stderr
    folders = {f"tevent-runs/{path.name}" for path in tmp_path.glob("tevent-runs/*")}
    assert folders == set().union(*found.values()) and len(folders) == 5
    assert result.stderr.count("recording cost") == 5


def test_launchers_that_are_known_by_their_variables(run_python):
    """All start at once. Forks stand for the processes, since PyTorch is slow to import."""
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "{}"}
    nodes = {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "node0", "WORLD_SIZE": "2", "RANK": "{}"}
    jobs = {
        "srun": {**slurm, "SLURM_STEP_ID": "0"},
        "next_srun": {**slurm, "SLURM_STEP_ID": "1"},
        "nodes": {**nodes, "MASTER_PORT": "1"},
        "other_nodes": {**nodes, "MASTER_PORT": "2"},
        "alone": {},
    }
    script = """
import json, platform, tevent.pytorch

def start(job, variables, rank):
    if not os.fork():
        os.environ.update({name: value.format(rank) for name, value in variables.items()})
        platform.node = lambda: f"node{rank}"
        train(job)
        os._exit(0)

jobs = json.loads(sys.argv[1])
[os.wait() for _ in [start(*job, rank) for job in jobs.items() for rank in range(2)]]
[os.wait() for _ in [start("same_port_later", jobs["nodes"], rank) for rank in range(2)]]
"""
    found = folders_by_job(run_python(TRAIN + script, json.dumps(jobs)))
    sizes = {job: (len(folders), len(set(folders))) for job, folders in found.items()}
    assert sizes == {**dict.fromkeys([*jobs, "same_port_later"], (2, 1)), "alone": (2, 2)}
    assert len(set().union(*found.values())) == 7
