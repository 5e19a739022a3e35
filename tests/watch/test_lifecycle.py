"""A hook of `watch` from its arguments to the lines that it prints at the end."""

import os
import shlex
import signal
import threading

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

import tevent
import tevent.pytorch
from tevent.exceptions import SMDebugError
from tevent.hook import _summary


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(model, steps=3, nan_at=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        batch = torch.full((4, 2), torch.nan if step == nan_at else 1.0)
        nn.functional.mse_loss(model(batch), torch.zeros(4, 1)).backward()
        optimizer.step()


def watched_run(steps=3, nan_at=None, **arguments):
    with tevent.watch(model := nn.Linear(2, 1), **arguments) as hook:
        train(model, steps, nan_at)
    return hook.out_dir


def state(location):
    trial = tevent.create_trial(location)
    return trial.status, len(trial.steps())


def installed():
    functions = nn.functional.mse_loss, torch.autograd.backward, torch.amp.GradScaler.step
    return *functions, signal.getsignal(signal.SIGTERM), set(threading.enumerate())


@pytest.mark.parametrize("location", ["a run/", "memory://watch/series"])
def test_a_finished_run_gets_a_neighbour_unless_it_is_resumed(location, capsys):
    first, second = watched_run(out_dir=location), watched_run(2, out_dir=location)
    assert second == location.rstrip("/") + "-2"
    assert shlex.split(capsys.readouterr().err.splitlines()[0])[-3:] == ["tevent", "ls", location]
    assert watched_run(out_dir=location, resume=True) == first
    assert (state(first), state(second)) == (("finished", 6), ("finished", 2))


def test_a_later_job_continues_the_unfinished_neighbour(capsys):
    with tevent.Hook("run") as hook:
        hook.save_scalar("loss", 1.0)
    with pytest.raises(MemoryError), tevent.Hook("run-2") as hook:
        hook.save_scalar("loss", 1.0)
        raise MemoryError
    assert watched_run(out_dir="run") == "run-2"
    assert state("run-2") == ("finished", 4)
    assert "continuing the run in run-2" in capsys.readouterr().err


def test_out_dir_wins_over_the_variable_and_that_over_the_default(monkeypatch):
    defaults = [watched_run(), watched_run()]
    monkeypatch.setenv("TEVENT_DIR", "named")
    assert (watched_run(), watched_run(out_dir="given")) == ("named", "given")
    assert defaults == [f"tevent-runs/{name}" for name in sorted(os.listdir("tevent-runs"))]


def test_a_password_is_not_printed(capsys, monkeypatch):
    strip = MemoryFileSystem._strip_protocol
    bare = classmethod(lambda _, path: strip(path.rpartition("@")[2]))
    monkeypatch.setattr(MemoryFileSystem, "_strip_protocol", bare)
    watched_run(out_dir="memory://me:hunter22@watch/secret", nan_at=1)
    errors = capsys.readouterr().err
    assert "tevent explain memory://watch/secret" in errors and "hunter22" not in errors


def test_a_second_watch_of_a_model_or_from_a_line_closes_the_first():
    models, hooks = [nn.Linear(2, 1), nn.Linear(2, 1)], []
    for model in models:
        hooks.append(tevent.watch(model, out_dir="fold"))
        train(model)
    assert (state("fold"), state("fold-2")[0]) == (("finished", 3), "running")
    tevent.watch(models[1], out_dir="fold")
    train(models[1], 2)
    assert state("fold-2") == ("finished", 3)


def test_two_models_that_are_watched_in_turn_are_both_recorded():
    models = nn.Linear(2, 2), nn.Linear(2, 1)
    hooks = [tevent.watch(model, out_dir="pair") for model in models]
    train(nn.Sequential(*models))
    for hook, shape in zip(hooks, [(2, 2), (1, 2)], strict=True):
        hook.close()
        gradient = tevent.create_trial(hook.out_dir).tensor("gradient/Linear_weight")
        assert (gradient.steps(), tuple(gradient.shape(0))) == ([0, 1, 2], shape)


def test_a_disabled_hook_does_nothing(monkeypatch, capsys):
    monkeypatch.setenv("TEVENT_DISABLE", "1")
    before, model = installed(), nn.Linear(2, 1)
    with tevent.watch(model, rules="LossSpike", capture_on_nonfinite=True) as hook:
        train(model)
        hook.save_scalar("accuracy", 1.0)
        hook.load_state_dict(hook.state_dict())
        hook.flush()
        assert isinstance(hook, tevent.pytorch.Hook) and not hook.should_stop
        assert installed() == before and not (model._forward_hooks or model._forward_pre_hooks)
    assert (os.listdir(), *capsys.readouterr()) == ([], "", "")
    with pytest.raises(SMDebugError, match="flush_seconds"):
        tevent.watch(model, flush_seconds=-1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"outdir": "run"}, "did you mean 'out_dir'"),
        ({"rule": "LossSpike"}, "did you mean 'rules'"),
        ({"rules": "LosSpike"}, "LossSpike"),
        ({"budget": 2}, "0.02 for 2%"),
        ({"optimizer": "run"}, "out_dir="),
        ({"out_dir": 3}, "a path or a URL"),
        ({"out_dir": ""}, "blank"),
        ({"model": []}, "list is empty"),
        ({"out_dir": "/dev/null/run"}, "cannot write to /dev/null/run"),
    ],
)
def test_a_wrong_argument_raises_and_leaves_nothing(arguments, cause, capsys):
    before = installed()
    with pytest.raises(SMDebugError, match=cause):
        tevent.watch(**{"model": nn.Linear(2, 1), **arguments})
    assert (os.listdir(), installed(), *capsys.readouterr()) == ([], before, "", "")


def test_the_end_gives_the_cost_and_only_real_findings(capsys):
    watched_run(out_dir="sound", budget=None)
    _, cost = capsys.readouterr().err.splitlines()
    assert cost.startswith("tevent: recording cost ")
    watched_run(out_dir="spoilt", nan_at=2, budget=1e-6)
    _, _, over, finding, *_, more = capsys.readouterr().err.splitlines()
    assert "over the budget of 0.0001%" in over and "step 2" in finding
    assert more.endswith("tevent explain spoilt")


def test_a_long_run_is_only_searched_for_nan(capsys, monkeypatch):
    monkeypatch.setattr(_summary, "_SECONDS_PER_ROW", 10)
    watched_run(out_dir="long", nan_at=2)
    *_, finding, more = capsys.readouterr().err.splitlines()
    assert "step 2" in finding and "only NaN and Inf" in more


def test_the_end_shows_a_finding_with_its_evidence_and_advice(capsys):
    with tevent.watch(model := nn.Linear(2, 1), out_dir="still", budget=None):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in torch.randn(120, 8, 2):
            nn.functional.mse_loss(model(batch), batch[:, :1]).backward()
            optimizer.step()
    _, _, finding, plot, advice, *_, more = capsys.readouterr().err.splitlines()
    assert finding.startswith("tevent: gradients_not_cleared: ") and "|" in plot
    assert "Try: Call optimizer.zero_grad()" in advice and more.endswith("tevent explain still")


def test_the_end_says_in_one_line_what_could_not_be_checked(capsys):
    with tevent.watch(model := nn.Linear(2, 1), out_dir="bare", budget=None):
        for batch in torch.randn(120, 8, 2):
            model(batch)
    (line,) = [each for each in capsys.readouterr().err.splitlines() if "not checked" in each]
    assert "not recorded" in line and "validation" not in line


@pytest.mark.parametrize(("nan_at", "last"), [(None, "could not be checked"), (2, "for more")])
def test_a_slow_store_is_read_back_only_for_a_nan(capsys, monkeypatch, nan_at, last):
    monkeypatch.setattr(_summary, "_SHARE", 0)
    monkeypatch.setattr(_summary, "_LEAST_SECONDS_IF_SLOW", 0)
    with tevent.watch(model := nn.Linear(2, 1), out_dir="slow") as hook:
        train(model, nan_at=nan_at)
        hook.flush()  # so that the store has taken some time
    errors = capsys.readouterr().err
    assert "recording cost" in errors and last in errors.splitlines()[-1]
    assert ("at step 2 on worker_0" in errors) == bool(nan_at)


def test_a_nan_loss_is_told_even_if_the_run_cannot_be_read(capsys, monkeypatch):
    monkeypatch.setattr(_summary, "_LONGEST_SECONDS", 0)
    watched_run(out_dir="unread", nan_at=2)
    assert "a loss was NaN or Inf" in capsys.readouterr().err.splitlines()[-1]


def test_a_store_that_hangs_does_not_hold_up_the_end(capsys, monkeypatch):
    released, list_files = threading.Event(), MemoryFileSystem.ls

    def hanging(*arguments, **options):
        if threading.current_thread().name == "summary":
            released.wait()
        return list_files(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", hanging)
    monkeypatch.setattr(_summary, "_LONGEST_SECONDS", 0.01)
    watched_run(out_dir="memory://watch/hanging")
    released.set()
    assert capsys.readouterr().err.endswith("tevent explain memory://watch/hanging\n")


@pytest.mark.slow
def test_exit_prints_the_findings_and_sigterm_does_not_wait_for_them(run_python):
    script = """
        import os, signal, sys, torch, tevent
        from tests.watch.test_lifecycle import train
        train(torch.nn.Linear(2, 1))  # loads what each child needs
        for ending in "exit", "term", "mute":
            if pid := os.fork():
                print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
                continue
            if ending == "mute":
                os.dup2(os.open("/dev/full", os.O_WRONLY), 2)
            tevent.watch(model := torch.nn.Linear(2, 1), out_dir=ending)
            train(model, nan_at=1)
            if ending == "term":
                signal.raise_signal(signal.SIGTERM)
            sys.exit(3)
    """
    result = run_python(script)
    assert result.stdout.split() == ["3", "-15", "3"]
    *_, more, _, last = result.stderr.splitlines()
    assert more == "tevent: for more: tevent explain exit"
    assert last == "tevent: the run ended on SIGTERM; to look: tevent explain term"


@pytest.mark.slow
def test_a_cell_that_runs_again_starts_a_new_run(run_python):
    run_python(
        """
        from IPython.core.interactiveshell import InteractiveShell
        run = InteractiveShell.instance().run_cell
        run("import tevent, torch; from tests.watch.test_lifecycle import train; kept = []")
        cell = "kept.append(m := torch.nn.Linear(2, 1))\\nhook = tevent.watch(m, out_dir='cell')\\n"
        run(cell + "train(m)")
        run("misspelt")
        run(cell + "train(m, 2); raise KeyboardInterrupt")
        run(cell)
        run(cell.replace("'cell'", "'cell', budget=None") + "train(m); 1 / 0")
        run("train(m)")
        run(cell + "train(m); 1 / 0")
        """,
        env={"IPYTHONDIR": "ipython"},
    )
    assert [state(f"cell{suffix}") for suffix in ("", "-2", "-3", "-4", "-5")] == [
        *(("finished", 3), ("failed", 2), ("finished", 0)),
        *(("finished", 6), ("failed", 3)),
    ]
