"""NVRTC needs no device."""

import pytest

from tevent._devices import compiler, kernel
from tevent.exceptions import SMDebugRuntimeError

SMALL = b'extern "C" __global__ void summarize(int *out) { *out = 1; }'


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEVENT_KERNEL_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def compilations(monkeypatch):
    """Of a kernel that is quick to compile."""
    targets, compile = [], compiler._compile
    monkeypatch.setattr(kernel, "source", lambda: SMALL)
    monkeypatch.setattr(compiler, "_compile", lambda s, t: targets.append(t) or compile(s, t))
    return targets


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernel_compiles_to_machine_code(architecture):
    image = compiler.image_for(architecture)
    assert image.startswith(b"\x7fELF")
    assert b".text." + kernel.NAME in image
    assert f"sm_{architecture}".encode() in image


def test_an_image_is_compiled_once_for_each_source_and_architecture(compilations, monkeypatch):
    first = compiler.image_for(80)
    assert compiler.image_for(80) == first != compiler.image_for(90)
    monkeypatch.setattr(kernel, "source", lambda: SMALL.replace(b"1", b"2"))
    assert compiler.image_for(80) != first
    assert compilations == ["sm_80", "sm_90", "sm_80"]


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_damaged_image_is_compiled_again(compilations, cache, kept):
    image = compiler.image_for(80)
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:kept])
    assert compiler.image_for(80) == compiler.image_for(80) == image
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_is_done_without(compilations, cache):
    cache.write_text("not a folder")
    assert compiler.image_for(80).startswith(b"\x7fELF")


def test_a_newer_device_gets_ptx_and_an_older_one_an_error(compilations):
    ptx = compiler.image_for(990)
    assert b".entry summarize" in ptx and ptx.endswith(b"\0")
    with pytest.raises(SMDebugRuntimeError, match="cannot compile for sm_30"):
        compiler.image_for(30)


def test_a_compile_error_carries_the_log(monkeypatch):
    monkeypatch.setattr(kernel, "source", lambda: b"nonsense_name x;")
    with pytest.raises(SMDebugRuntimeError, match="nonsense_name"):
        compiler.image_for(80)
