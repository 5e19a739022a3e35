"""What every command shares."""

import os
import pty
import select
import signal
import subprocess
import sys
import time

import pytest

from tests.cli.running import error_of, invoke, json_of, lines_of, start
from tests.conftest import ROOT
from tests.runs import every_step, record_steps
from tevent.cli import _COMMANDS, main

ARGUMENTS = {"ls": [], "show": ["x"], "tail": [], "export": [], "verify": [], "repair": []}


@pytest.mark.parametrize("name", _COMMANDS)
def test_each_command_has_help_and_is_in_the_manual(name):
    assert f"tevent {name} " in invoke(name, "--help").stdout
    assert f"  {name} " in invoke().stdout
    assert f"`tevent {name}" in (ROOT / "docs/cli.md").read_text()


@pytest.mark.slow
def test_help_loads_no_heavy_package():
    script = """if True:
        import contextlib, sys
        from tevent.cli import _COMMANDS, main
        for arguments in [[], *([name] for name in _COMMANDS)]:
            with contextlib.suppress(SystemExit):
                main([*arguments, "--help"])
        print(sorted({"numpy", "pyarrow", "fsspec", "torch"} & sys.modules.keys()))
    """
    output, errors = start(python=("-c", script)).communicate(timeout=60)
    assert (output.splitlines()[-1], errors) == (b"[]", b"")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["verfy"], "did you mean 'verify'?"),
        (["--nonsense"], "--nonsense"),
        (["ls"], "Missing argument 'RUN'"),
        (["ls", "run", "--jsn"], "--json"),
        (["ls", "run", "--mode", "trian"], "'trian'"),
        (["ls", ""], "blank"),
        (["ls", "nonesuch://run"], "nonesuch"),
        (["show", "run", "x", "--step", "two"], "'two'"),
        (["show", "run", "x", "--steps", "1-2"], "100:200"),
        (["show", "run", "x", "--steps", "1:2", "--step", "1"], "not both"),
        (["export", "run", "--tensorboard", "--step", "1"], "every step"),
    ],
)
def test_a_usage_error_is_one_line(arguments, words):
    assert words in error_of(*arguments)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_wrong_path_fails_without_waiting(name, run, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    assert "there is no tevent run" in error_of(name, f"{run}s", *ARGUMENTS[name])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["show", "fc2.wieght"], "did you mean 'fc2.weight'?"),
        (["show", "fc2.weight", "--step", "14"], "nearest saved: 10 and 20"),
        (["show", "fc2.weight", "--steps", "900:"], "was not saved"),
        (["ls", "--regex", "("], "("),
        (["ls", "--regex", "fc2.wieght"], "did you mean 'fc2.weight'?"),
        (["ls", "--collection", "wieghts"], "did you mean 'weights'?"),
        (["ls", "--collection", "biases"], "holds no saved tensor"),
        (["ls", "--worker", "worker0"], "did you mean 'worker_0'?"),
        (["ls", "--mode", "predict"], "no step in mode PREDICT"),
        (["tail", "--regex", "("], "("),
        (["export", "--step", "400"], "nearest saved: 399"),
        (["export", "--step", "1", "--regex", "fc"], "none of those tensors"),
    ],
)
def test_a_mistake_about_the_run_is_one_line(run, arguments, words):
    assert words in error_of(arguments[0], run, *arguments[1:])


@pytest.mark.slow
@pytest.mark.parametrize("charset", ["utf-8", "ascii", "latin-1"])
def test_names_and_values_never_steer_the_terminal(odd_run, odd_values, charset):
    commands = [["ls"], ["ls", "--json"], ["export"], ["tail", "--regex", "."], ["verify"]]
    commands += [["show", name, *more] for name in odd_values for more in ([], ["--step", 0])]
    for name, *rest in commands:
        text = invoke(name, odd_run, *rest, charset=charset).output
        assert text.replace("\n", "").isprintable(), text
    assert error_of("show", odd_run, "\x1b[31mred").isprintable()
    assert len(lines_of("ls", odd_run, charset=charset)) == 9 + len(odd_values)
    assert {tensor["name"] for tensor in json_of("ls", odd_run)["tensors"]} == set(odd_values)


@pytest.mark.filterwarnings("default::tevent.exceptions.TeventWarning")
def test_a_warning_is_one_line_on_stderr(out_dir):
    record_steps(every_step(out_dir), 2).close()
    next(out_dir.glob("events/*")).unlink()
    result = invoke("ls", out_dir)
    (warning,) = result.stderr.splitlines()
    assert warning.startswith("Warning: ") and "no file holds rows 0 to 1" in warning
    assert "Warning" not in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["show", "scalar/loss"], ["ls", "--help"]], ids=str)
def test_a_closed_pipe_is_quiet(run, arguments):
    reading, writing = os.pipe()
    os.close(reading)
    process = start(arguments[0], run, *arguments[1:], stdout=writing)
    os.close(writing)
    assert process.communicate(timeout=60)[1] == b""
    assert process.returncode == 141


@pytest.mark.slow
def test_tail_prints_at_once_into_a_pipe_and_ends_quietly_on_ctrl_c(out_dir):
    hook = record_steps(every_step(out_dir), 1)
    hook.flush()
    # A test run that was started in the background hands down an ignored SIGINT.
    script = (
        "import signal, tevent.cli; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "tevent.cli.main()"
    )
    with start("tail", out_dir, python=("-c", script)) as process:
        try:
            assert process.stdout.readline() == b"step 0  1 tensor\n"
            hook.begin_step()
            hook.save_scalar("loss", 0.25)
            hook.flush()
            assert process.stdout.readline() == b"step 1  scalar/loss=0.25\n"
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == (b"", b"")
    assert process.returncode == 130


def _read_until(terminal, ending):
    text = b""
    while ending not in text:
        assert select.select([terminal], [], [], 60)[0], text
        text += os.read(terminal, 1 << 16)
    return text


@pytest.mark.slow
def test_progress_shows_on_a_terminal_and_nowhere_else():
    script = """if True:
        import sys
        from tevent.cli import _output
        _output._PROGRESS_DELAY_SECONDS = 0
        with _output.progress("Reading", 4) as advance:
            advance(1)
            sys.stdin.readline()
            _output.print_notice("[/x] :smile:" + " long" * 40)
            sys.stdin.read()
        _output.print_notice("done")
    """
    terminal, device = pty.openpty()
    notice, options = b"[/x] :smile:" + b" long" * 40, {"env": {"TERM": "xterm"}, "stderr": device}
    with start(python=("-c", script), stdin=subprocess.PIPE, **options) as process:
        _read_until(terminal, b"25%")
        assert process.communicate(timeout=60)[0] == b""
        text = _read_until(terminal, b"done\r\n")
        assert b"\x1b[2K" + notice + b"\r\n" in text and text.endswith(b"\x1b[2Kdone\r\n")
    os.close(terminal), os.close(device)
    piped = start(python=("-c", script), stdin=subprocess.DEVNULL)
    assert piped.communicate(timeout=60) == (b"", notice + b"\ndone\n")


@pytest.mark.slow
def test_a_narrow_ascii_terminal_keeps_the_names_and_trends(run):
    terminal, device = pty.openpty()
    process = start("ls", run, stdout=device, env={"COLUMNS": "80", "PYTHONIOENCODING": "ascii"})
    text = _read_until(terminal, b"scalar/loss")
    text += b"" if text.endswith(b"\n") else _read_until(terminal, b"\n")
    assert process.communicate(timeout=60)[1] == b""
    os.close(terminal), os.close(device)
    table = text.decode("ascii").splitlines()[8:]
    assert max(map(len, table)) <= 80
    assert table[0].split() == ["name", "shape", "train_step", "mean", "std", "trend"]
    assert "#" in table[-1] and "!" in table[-1]


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_stream_that_the_shell_has_closed(run, monkeypatch, stream):
    monkeypatch.setattr(sys, stream, None)
    with pytest.raises(SystemExit) as ended:
        main(["ls", str(run)])
    getattr(sys, stream).close()
    assert ended.value.code == 0
