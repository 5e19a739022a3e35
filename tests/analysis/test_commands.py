"""`tevent explain` and `tevent diff`."""

import errno
import json
import re

import pytest
from click.testing import CliRunner

import tevent
from tests.analysis.runs import FINE, NAN, write
from tests.runs import every_step, record_steps
from tests.store.faulty import faulty
from tevent._store.firings import Firing
from tevent.cli import main
from tevent.exceptions import DataLossError


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def steps(*values, name="fc_output_0"):
    return [[("fc_input_0", "input", FINE), (name, "output", value)] for value in values]


def test_explain_finds_nothing_in_a_healthy_run(out_dir):
    write(out_dir, [[("loss", "loss", 1 / step)] for step in range(1, 13)])
    code, output = run("explain", out_dir)
    headline = r"run: healthy \(finished, 12 saved steps of 12, \d+ of \d+ kinds of fault checked"
    assert code == 0 and re.match(headline, output)
    document = json.loads(run("explain", out_dir, "--json")[1])
    assert (document["healthy"], document["first_nonfinite"]) == (True, None)


def test_explain_names_the_tensor_without_steering_the_terminal(out_dir):
    write(out_dir, steps(FINE, NAN, name="\x1b[2Jx"))
    code, output = run("explain", out_dir)
    assert code == 1
    assert "\\x1b[2Jx held 1 NaN among 2 values at step 1 on worker_0" in output
    assert "capture_on_nonfinite=True" in output
    first = json.loads(run("explain", out_dir, "--json")[1])["first_nonfinite"]
    assert (first["name"], first["history"]) == ("\x1b[2Jx", [[0, 2]])


def test_explain_sums_up_stored_firings(out_dir):
    firings = [Firing("Spike", step, "x", None, float("inf"), 1, "too large") for step in (0, 1)]
    write(out_dir, steps(FINE, FINE))._run.store_firings(firings)
    code, output = run("explain", out_dir)
    assert code == 1
    assert "Spike fired at step 0 (2 firings, up to step 1): too large" in output
    assert json.loads(run("explain", out_dir, "--json")[1])["firings"][1]["value"] == "Infinity"


def test_explain_counts_a_failed_job_as_a_fault(out_dir):
    with pytest.raises(KeyError), every_step(out_dir) as hook:
        record_steps(hook, 2)
        raise KeyError
    code, output = run("explain", out_dir)
    assert code == 1
    assert "failed with KeyError" in output


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tevent.exceptions.TeventWarning")
def test_explain_does_not_pass_a_run_that_dropped_rows(out_dir, monkeypatch):
    monkeypatch.setenv("TEVENT_SPOOL_BYTES", "0")
    monkeypatch.setenv("TEVENT_CLOSE_SECONDS", "0")

    def write_unless_full(path):
        if full and "/live/" in path:
            raise OSError(errno.ENOSPC, "No space left")

    full = False
    hook = record_steps(every_step(**faulty(out_dir, write_unless_full)), 1)
    hook.flush()
    full = True
    for call in (record_steps(hook, 1).flush, hook.close):
        with pytest.raises(DataLossError):
            call()
    code, output = run("explain", out_dir)
    assert code == 2
    assert "worker_0 could not store 1 rows" in output


def test_explain_does_not_pass_an_empty_or_missing_run(out_dir):
    assert run("explain", out_dir)[0] == 2
    tevent.Hook(out_dir).close()
    code, output = run("explain", out_dir)
    assert code == 2
    assert "no rows" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "digest", "options", "code", "said"),
    [
        (steps(FINE, FINE), True, [], 0, "equal, bit for bit, in the 4 rows"),
        (steps(FINE, FINE), False, [], 0, "4 of the 4 rows compared lack a digest"),
        (steps(FINE), True, [], 0, "Not compared: 2 rows of A."),
        (steps(FINE, [2, 1]), True, [], 1, "fc_output_0 first differs at step 1 on worker_0"),
        (steps(FINE, [1, 2.001]), True, ["--rtol", "0.01"], 0, "agree within the tolerance"),
        (steps(FINE, NAN), True, ["--ignore", "output"], 0, "in the 2 rows"),
        ([[("other", "custom", 1)]], True, [], 2, "nothing to compare"),
    ],
)
def test_diff(tmp_path, other, digest, options, code, said):
    write(tmp_path / "a", steps(FINE, FINE), digest=True)
    write(tmp_path / "b", other, digest=digest)
    found, output = run("diff", tmp_path / "a", tmp_path / "b", *options)
    assert found == code
    assert said in output


def test_diff_as_json_has_the_values_and_what_else_differed(tmp_path, monkeypatch):
    for name, value in (("a", FINE), ("b", [1, 4])):
        monkeypatch.setattr("sys.argv", ["train.py", f"--{name}"])
        write(tmp_path / name, steps(value))
    code, output = run("diff", tmp_path / "a", tmp_path / "b", "--json")
    document = json.loads(output)
    assert (code, document["exact"]) == (1, False)
    assert [document["divergence"][key] for key in ("column", "a", "b")] == ["mean", 1.5, 2.5]
    assert document["environment"] == {"command": ["train.py --a", "train.py --b"]}
