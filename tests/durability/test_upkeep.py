"""`tevent verify` and `tevent repair`."""

import json
import shutil

import pytest
from click.testing import CliRunner

import tevent
from tests.durability.jobs import identities, plain_rows, snapshot
from tests.runs import every_step, record_steps
from tevent._store.files.folder import RunFolder
from tevent.cli import main


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def assert_repaired(run, events):
    assert not list(run.glob("live/*"))
    assert tevent.create_trial(run).events() == events
    assert identities(plain_rows(run)) == identities(events)
    assert sorted(
        plain_rows(run)["seq"].to_pylist() + plain_rows(run, "abandoned")["seq"].to_pylist()
    ) == sorted(2 * [*range(21), *range(7)])
    assert tevent.verify(run).ok


def test_verify_as_a_command(run):
    before = snapshot(run)
    code, output = command("verify", run)
    assert code == 0 and output.endswith("56 rows, 8 blobs: sound\n")
    assert snapshot(run) == before
    (file := min(run.glob("tensors/*"))).unlink()
    code, output = command("verify", run, "--json")
    found = json.loads(output)
    assert (code, found["ok"]) == (1, False) and file.name in found["problems"][0]


@pytest.mark.parametrize("name", ["verify", "repair"])
@pytest.mark.parametrize("path", ["nothing-here", " ", "unknown://run"])
def test_what_cannot_run_says_why_in_one_line(tmp_path, monkeypatch, name, path):
    monkeypatch.chdir(tmp_path)
    code, output = command(name, path)
    assert (code, output.count("\n")) == (2, 1) and output.startswith("Error: ")


@pytest.mark.slow
def test_repair_publishes_live_rows_and_removes_only_orphans(run):
    events, tensors = tevent.create_trial(run).events(), set(run.glob("tensors/*"))
    orphan = shutil.copy(min(tensors), run / "tensors" / f"{min(tensors).name[:16]}-99.parquet")
    (run / "meta/staging").mkdir(exist_ok=True)
    (run / "meta/staging/half.tmp").touch()
    before = snapshot(run)
    assert f"would remove tensors/{orphan.name}\n" in command("repair", run, "--dry-run")[1]
    planned = tevent.repair(run, dry_run=True)
    assert snapshot(run) == before
    code, output = command("repair", run, "--json")
    assert (code, json.loads(output)) == (0, vars(planned))
    assert_repaired(run, events)
    assert set(run.glob("tensors/*")) == tensors and not list(run.glob("meta/staging/*"))
    assert command("repair", run) == (0, "nothing to do\n")


@pytest.mark.slow
def test_an_interrupted_repair_doubles_nothing_and_can_be_repeated(run, monkeypatch):
    events = tevent.create_trial(run).events()

    def interrupt(folder, paths):
        if paths:
            (run / paths[0]).unlink()
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "remove", interrupt)
        tevent.repair(run)
    assert tevent.create_trial(run).events() == events
    tevent.repair(run)
    assert_repaired(run, events)


def test_repair_refuses_a_run_that_is_being_written(out_dir):
    record_steps(every_step(out_dir), 2)
    code, output = command("repair", out_dir)
    assert code == 2 and "still being written" in output
    assert list(out_dir.glob("live/*")) and tevent.verify(out_dir).ok


def test_repair_keeps_a_damaged_file_and_the_values_that_it_may_point_at(run):
    tensors = set(run.glob("tensors/*"))
    (file := max(run.glob("live/*"))).write_bytes(b"torn")
    code, output = command("repair", run)
    assert code == 1 and f"cannot mend: {file}" in output
    assert list(run.glob("live/*")) == [file] and set(run.glob("tensors/*")) == tensors
