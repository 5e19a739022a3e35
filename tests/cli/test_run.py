"""`tevent run`: what the script sees, and which models are found."""

import os
import pty
import signal
import sys

import pytest

import tevent
from tests.cli.running import error_of, start

pytestmark = pytest.mark.slow
NOTHING = "tevent: nothing was recorded"


def finish(folder, *arguments, **options):
    process = start(*arguments, cwd=folder, text=True, **options)
    output, errors = process.communicate(timeout=300)
    return process.returncode, output, errors


@pytest.mark.parametrize("target", [["job/__main__.py"], ["-m", "job"]])
def test_the_script_sees_what_python_gives_it(tmp_path, target):
    (tmp_path / "job").mkdir()
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    (tmp_path / "job/__main__.py").write_text("""
import pickle, sys, warnings
class Own: ...
print(sys.argv, sys.path, __name__, __file__, pickle.dumps(Own()), sys.stdout.write_through)
print(sys.modules.keys() & {"numpy", "pyarrow", "torch"})
warnings.warn("a warning")
raise KeyError
""")
    arguments = [*target, "--help", "--budget", "a b"]
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    plain = finish(tmp_path, *arguments, python=["-u"], env=env)
    code, output, errors = finish(
        tmp_path, *arguments, python=["-u", "-m", "tevent", "run"], env=env
    )
    assert (code, output.removeprefix("customised\n"), errors.partition(NOTHING)[0]) == plain
    assert NOTHING in errors and not (tmp_path / "tevent-runs").exists()


def test_the_terminal_and_its_interrupt_are_the_scripts(tmp_path):
    (tmp_path / "ask.py").write_text("print(input(), open('/dev/tty').isatty()); input()")
    outer, inner = pty.openpty()
    login = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); "
        "os.execv(sys.executable, [sys.executable, '-u', '-m', 'tevent', 'run', 'ask.py'])"
    )
    with start(python=["-c", login], cwd=tmp_path, stdin=inner, start_new_session=True) as process:
        os.write(outer, b"typed\n")
        assert process.stdout.readline() == b"typed True\n"
        os.write(outer, b"\x03")
        assert process.wait(60) == -signal.SIGINT
    os.close(outer), os.close(inner)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "no script or command 'missing.py'"),
        (["--budget", "200%", "-m", "job"], "below 1"),
        (["--budget", "little", "-m", "job"], "'little'"),
        (["--rule", "LosSpike", "-m", "job"], "LossSpike"),
    ],
)
def test_a_wrong_option_is_refused_before_the_script_starts(arguments, words, monkeypatch):
    monkeypatch.delattr(os, "execv")
    assert words in error_of("run", *arguments)


# Each case runs in a fork, in a folder of its own, since PyTorch is slow to import.
CASES = """
import os, signal, sys, torch
from torch import nn

class Net(nn.Module):
    def __init__(self, body=None, width=2):
        super().__init__()
        self.body, self.head = body or nn.Linear(2, 2), nn.Linear(2, width)
    def forward(self, x):
        return self.head(self.body(x))

def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)

def train(model, *optimizers, steps=3):
    for _ in range(steps):
        nn.MSELoss()(model(nn.Identity()(torch.ones(4, 2))), torch.zeros(4, 2)).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()

def head_only():
    donor = Net(nn.Sequential(nn.Linear(2, 2)), 9)
    model = Net(donor.body[0])
    train(model, sgd(model.head))

def gan():
    pair = nn.Linear(2, 2), Net()
    train(lambda x: pair[1](pair[0](x)), *map(sgd, pair))

def wrapped_later():
    inner = nn.Linear(2, 2)
    first = sgd(inner)
    model = Net(inner)
    train(model, first, sgd(model.head))

def sweep():
    kept = []
    for steps in 2, 3:
        kept.append(model := Net())
        train(model, sgd(model), steps=steps)

def compiled():
    optimizer = sgd(model := Net())
    train(torch.compile(model, backend="eager", fullgraph=True), optimizer)

def lightning():
    import lightning

    class Net(globals()["Net"], lightning.LightningModule):
        configure_optimizers = sgd
        def training_step(self, batch):
            return self(batch).sum()

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, enable_model_summary=False, **options)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(3, 2)))

def own_hook():
    import tevent.pytorch
    optimizer = sgd(model := Net())
    assert tevent.pytorch.get_hook() is None
    tevent.watch(model)
    train(model, optimizer)

def untrained():
    sgd(model := Net())
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()

def terminated():
    train(model := Net(), sgd(model))
    signal.raise_signal(signal.SIGTERM)

torch.optim.SGD([torch.ones(1, requires_grad=True)])  # loads what each case needs
cases = head_only, gan, wrapped_later, sweep, compiled, lightning, own_hook, untrained, terminated
for case in cases:
    if not os.fork():
        os.mkdir(case.__name__), os.chdir(case.__name__)
        sys.exit(case())
    print(case.__name__, os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_the_trained_models_are_found(tmp_path):
    (tmp_path / "cases.py").write_text(CASES)
    (tmp_path / "hook.json").write_text('{"config": {"trial": 7}}')
    options = "--budget", "none", "--config", "hook.json"
    _, output, errors = finish(tmp_path, "run", *options, "cases.py")
    codes = dict(map(str.split, output.splitlines()))
    assert codes == {**dict.fromkeys(codes, "0"), "terminated": "-15"}, errors

    def runs(case):
        for trial in map(tevent.create_trial, sorted((tmp_path / case).glob("tevent-runs/*"))):
            weights = trial.tensor_names(regex=r"^[^/]+weight$")
            assert trial.tensor(weights[0]).steps() == trial.steps()
            assert trial.config.get("trial") == (None if case == "own_hook" else 7)
            yield trial.status, len(trial.steps()), weights

    net = ["Net_body.weight", "Net_head.weight"]
    assert {case: list(runs(case)) for case in codes} == {
        **{case: [("finished", 3, net)] for case in codes},
        "gan": [("finished", 3, ["Linear_weight", *net])],
        "sweep": [("finished", 2, net), ("finished", 3, net)],
        "untrained": [],
        "terminated": [("failed", 3, net)],
    }
    assert errors.count(": recording to") == 9 and NOTHING not in errors


def test_a_launcher_passes_it_on_to_its_ranks(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
torch.distributed.barrier()
""")
    torchrun = os.path.join(os.path.dirname(sys.executable), "torchrun")
    launcher = torchrun, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    code, _, errors = finish(tmp_path, "run", "--out-dir", "run", *launcher, "train.py")
    assert (code, errors.count(": recording to"), NOTHING in errors) == (0, 1, False), errors
    trial = tevent.create_trial(tmp_path / "run")
    assert trial.tensor("gradient/Linear_weight").steps() == [0, 1, 2]
