import shlex
import subprocess
import sys
import types

import numpy as np
import pytest

import tevent
from tests.runs import every_step, record_steps
from tevent.config._command_line import without_values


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
    monkeypatch.setattr(sys, "argv", ["caf\udce9.py", "--lr=0.1", "-p", "hunter2", "\udce9"])
    environment = environment_of(out_dir)
    assert environment["command"] == ["caf\\udce9.py", "--lr=***", "-p", "***", "***"]
    assert environment["libraries"]["numpy"] == np.__version__
    assert not [p for p in out_dir.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("", ""),
        ("-c abc", "-c ***"),
        ("a.py abc --fp16 --amp --lr 3 4", "a.py *** --fp16 --amp --lr *** ***"),
        ("a.py --amp --fp16 --netG=a --beta1 2", "a.py --amp --fp16 --netG=*** --beta1 ***"),
        ("a.py -pabc x -p=abc -v -p abc", "a.py -p*** *** -p*** -v -p ***"),
        ("a.py --url=https://a/b?c=d --empty= https://a/b?c=d", "a.py --url=*** --empty= ***"),
        ("a.py +db.pass=abc 'x=a b' YWJj= YQ== a/b=c", "a.py +db.pass=*** x=*** *** *** ***"),
        ("a.py --a -abc --b --Zq7 1 --c -5 --d ab=cd", "a.py --a *** --b *** *** --c *** --d ***"),
        ("a.py '--key abc' --key:abc - ''", "a.py *** *** *** ***"),
        ("a.py --lr=1 -- --abc -d e=f", "a.py --lr=*** -- *** *** ***"),
    ],
)
def test_only_the_script_and_the_names_of_its_options_are_kept(given, stored):
    assert without_values(shlex.split(given)) == shlex.split(stored)
    assert without_values(shlex.split(stored)) == shlex.split(stored)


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
