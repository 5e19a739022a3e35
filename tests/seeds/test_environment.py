import shlex
import subprocess
import sys
import types

import numpy as np
import pytest

import tevent
from tests.runs import every_step, record_steps
from tevent._recording.command_line import masked_arguments

HEX = "0123456789abcdef" * 2 + "01234567"


def environment_of(out_dir):
    record_steps(every_step(out_dir), 1).close()
    return tevent.create_trial(out_dir).environment


def test_the_stored_seed_is_the_one_that_repeats_the_block(tmp_path):
    assert environment_of(tmp_path / "none")["seed"] is None
    with tevent.seeded(0):
        with tevent.seeded():
            assert environment_of(tmp_path / "derived")["seed"] == 0
        with tevent.seeded(5):
            assert environment_of(tmp_path / "given")["seed"] == 5


def test_versions_and_the_command_are_stored_and_no_secret_is(out_dir, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--lr=0.1", "--api-key", "hunter2", "caf\udce9"])
    environment = environment_of(out_dir)
    assert environment["command"] == ["train.py", "--lr=0.1", "--api-key", "***", "caf\\udce9"]
    assert environment["libraries"]["numpy"] == np.__version__
    assert not [p for p in out_dir.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("--password hunter2 --lr 3", "--password *** --lr 3"),
        ("--hf_token=abc -secret -abc", "--hf_token=*** -secret ***"),
        ("--use-auth-token --lr 3", "--use-auth-token --lr 3"),
        ("--wandbApiKey abc --DBPASSWORD abc", "--wandbApiKey *** --DBPASSWORD ***"),
        ("+logger.api_key=abc 'AWS_SECRET=a b'", "+logger.api_key=*** AWS_SECRET=***"),
        ("--set=db.pass=abc", "--set=db.pass=***"),
        ("""'{"lr": 1, "secret": "a,b"}'""", """'{"lr": 1, "secret": ***'"""),
        ("-H 'Authorization: Bearer abc'", "-H 'Authorization: ***'"),
        ("--then 'upload --token abc'", "--then 'upload --token ***'"),
        ("--db postgres://ann:p@s/s@db/runs", "--db postgres://***@db/runs"),
        ("https://abc@example.org/a ann:abc@db", "https://***@example.org/a ***@db"),
        ("https://example.org/a?v=1&sig=abc", "https://example.org/a?v=1&sig=***"),
        (f"hf_{'aB' * 17} x=sk-proj-{'a1' * 10} {HEX}", "*** x=*** ***"),
        (f"AKIA{'A' * 16} {'aB1/' * 10}", "*** ***"),
        ("--login from-the-shell", "--login ***"),
        ("--opts DB.PASSWORD abc SOLVER.LR 3", "--opts DB.PASSWORD *** SOLVER.LR 3"),
        ("--env API_KEY abc --password= abc", "--env API_KEY *** --password=*** ***"),
        ("--api-keys abc def --lr 3", "--api-keys *** *** --lr 3"),
        ("--wandbkey a --secretaccesskey b", "--wandbkey *** --secretaccesskey ***"),
        ("--dbpass a --passwords b --jwt c", "--dbpass *** --passwords *** --jwt ***"),
        ("--slack-webhook https://example.org/abc", "--slack-webhook ***"),
        ("cfg[password]=abc", "cfg[password]=***"),
        ("-H 'Bearer abc' 'upload -token abc'", "-H 'Bearer ***' 'upload -token ***'"),
    ],
)
def test_secrets_are_masked(given, stored, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-shell")
    assert masked_arguments(shlex.split(given)) == shlex.split(stored)


def test_ordinary_arguments_are_not():
    arguments = shlex.split(
        "train.py --tokenizer gpt2 --max_new_tokens 512 --passes=3 --keyframes 4 --author ann"
        " --out s3://bucket/runs/20260131-093000 --device cuda:0 --model org/Model-7B@main"
        " --data /data/hf_datasets_cache_for_training/sk-learn optimizer.lr=1e-3 --seed 12345"
        " --bypass cache --data /data/token_cache 4 --shards key.json b.json"
    )
    assert masked_arguments(arguments) == arguments


class TestCommit:
    @pytest.fixture
    def repository(self, tmp_path):
        folder = tmp_path / "code"
        (folder / "scripts").mkdir(parents=True)
        git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in ["init"], ["commit", "--allow-empty", "--no-gpg-sign", "-m", "Test"]:
            subprocess.run([*git, *command], check=True, capture_output=True)
        return folder, subprocess.check_output([*git, "log", "--format=%H"], text=True).strip()

    @pytest.fixture
    def commit_for(self, monkeypatch, out_dir):
        def commit_for(script, working_directory):
            monkeypatch.chdir(working_directory)
            monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=script))
            return environment_of(out_dir)["git_commit"]

        return commit_for

    def test_it_is_the_scripts(self, repository, commit_for, tmp_path):
        folder, commit = repository
        assert commit_for(folder / "scripts/train.py", tmp_path) == commit

    @pytest.mark.parametrize("script", [None, pytest.__file__], ids=["notebook", "installed"])
    def test_else_it_is_the_working_directorys(self, repository, commit_for, script):
        folder, commit = repository
        assert commit_for(script, folder) == commit

    def test_there_is_none_outside_a_repository(self, commit_for, tmp_path, monkeypatch):
        monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
        assert commit_for(tmp_path / "train.py", tmp_path) is None

    def test_there_is_none_without_git(self, repository, commit_for, monkeypatch):
        monkeypatch.setenv("PATH", "")
        assert commit_for(None, repository[0]) is None
