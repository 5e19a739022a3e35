"""Compiles the fused kernel with NVRTC, once for each architecture, and keeps it on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from tevent._devices import kernel
from tevent._devices.driver import call
from tevent.exceptions import SMDebugRuntimeError

_SEAL_BYTES = hashlib.sha256().digest_size


def nvrtc_version() -> str:
    return "{}.{}".format(*call(nvrtc.nvrtcVersion))


def require_driver(cuda_version: int) -> None:
    """Raises if the driver is too old for NVRTC. The driver would only report an invalid image."""
    if call(nvrtc.nvrtcVersion)[0] > cuda_version:
        raise SMDebugRuntimeError(
            f"NVRTC {nvrtc_version()} is too new for a driver of CUDA {cuda_version}; update the "
            "driver or, for CUDA 12, install tevent's extra 'cuda12'"
        )


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(
        os.path.expanduser(os.environ.get("TEVENT_KERNEL_DIR") or f"{cache}/tevent/kernels")
    )


def _target(architecture: int) -> str:
    """NVRTC's target: machine code if it knows the device, else PTX that the driver compiles."""
    known = call(nvrtc.nvrtcGetSupportedArchs)
    if architecture in known:
        return f"sm_{architecture}"
    if architecture < min(known):
        raise SMDebugRuntimeError(f"NVRTC {nvrtc_version()} cannot compile for sm_{architecture}")
    return f"compute_{max(older for older in known if older < architecture)}"


def _compile(source: bytes, target: str) -> bytes:
    program = call(nvrtc.nvrtcCreateProgram, source, b"summary.cu", 0, [], [])

    def read(size_of: Any, get: Any) -> bytes:
        content = bytes(call(size_of, program))  # the bindings write into it
        call(get, program, content)
        return content

    try:
        options = [f"--gpu-architecture={target}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            cause = log.rstrip(b"\0").decode(errors="replace").strip() or status.name
            raise SMDebugRuntimeError(f"NVRTC cannot compile the kernel for {target}: {cause}")
        if target.startswith("sm_"):
            return read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def image_for(architecture: int) -> bytes:
    """The compiled kernel, from the cache if it is there. Compute capability 9.0 is 90."""
    source, target = kernel.source(), _target(architecture)
    name = f"{hashlib.sha256(source).hexdigest()[:16]}-{nvrtc_version()}-{target}"
    path = cache_folder() / name
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        # The driver is given no length, so it would read past the end of a damaged image.
        if hashlib.sha256(image := stored[_SEAL_BYTES:]).digest() == stored[:_SEAL_BYTES]:
            return image
    image = _compile(source, target)
    with contextlib.suppress(OSError):  # without a cache, each process compiles
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(image).digest() + image)  # a torn file fails its checksum
    return image
