"""Finds the thread pool that PyTorch's own CPU operators run on."""

from __future__ import annotations

import ctypes
import functools

import torch


@functools.cache
def gomp_parallel() -> int:
    """The address of that function in the OpenMP runtime that PyTorch has loaded, or 0."""
    if "parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return 0
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # its dependencies are searched too
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0
