import json

import pytest
from click.testing import CliRunner

import tevent
from tevent._devices import compiler, paths
from tevent.cli import main


def doctor(*arguments):
    return CliRunner().invoke(main, ["doctor", *arguments])


def test_it_names_the_instruction_set_and_the_compiler():
    result, found = doctor(), json.loads(doctor("--json").stdout)
    assert result.exit_code == 0
    assert f"instruction set: {tevent.instruction_set()} (" in result.stdout
    assert f"NVRTC: {compiler.nvrtc_version()}\n" in result.stdout
    assert found["instruction_set"] in found["supported_instruction_sets"]
    assert found["libraries"] == ["torch", "dlpack"]
    assert bool(found["devices"]) != ("torch: no device\n" in result.stdout)


def test_it_names_the_missing_extra(monkeypatch):
    monkeypatch.setattr(paths, "has_cuda_extra", lambda: False)
    assert "NVRTC: the 'cuda' extra is not installed" in doctor().stdout


def test_a_framework_that_cannot_be_loaded_is_named(monkeypatch):
    def broken():
        raise OSError("libcudnn is missing")

    monkeypatch.setattr("tevent.cli._commands.doctor.FRAMEWORKS", {"torch": broken})
    assert "torch: no device: libcudnn is missing" in doctor().stdout


@pytest.mark.parametrize("wrong", ["portabel", "0"])
def test_a_wrong_setting_is_an_error(monkeypatch, out_dir, wrong):
    monkeypatch.setenv("TEVENT_DEVICE_PATH", wrong)
    with pytest.raises(ValueError, match="TEVENT_DEVICE_PATH"):
        tevent.Hook(out_dir)
    result = doctor()
    assert result.exit_code == 2
    assert f"TEVENT_DEVICE_PATH={wrong!r}" in result.stderr and "portable" in result.stderr
