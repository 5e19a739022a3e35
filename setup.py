"""Builds the extension modules; everything else is in pyproject.toml."""

import os
from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup

NATIVE, CUDA = "tevent/_core/c", "tevent/_core/cuda"
SOURCES = {
    "_core/view": [],
    "_core/scan": [
        "view",
        "widen",
        "summary",
        "parallel",
        "kernel",
        "kernel_baseline",
        "kernel_avx2",
        "kernel_avx512",
    ],
    "_core/staging": [],
    "_core/oddities": [],
    "_core/recorder": ["columns", "rows"],
    "_devices/launches": ["view"],
    "_session/exit_status": [],
    "_session/layers": [],
    "_session/routine": [],
    "_session/sigactions": [],
    "_session/stopwatch": [],
    "_store/files/pieces": [],
    "_store/parquet/plain_parquet": [],
    "mxnet/_engine": [],
    "mxnet/_shortcuts": [],
    "pytorch/_shortcuts": [],
}

compile_flags = ["-O3", "-g0", "-fno-math-errno", "-fvisibility=hidden"]
link_flags = []
sanitize = os.environ.get("TEVENT_SANITIZE") == "1"
if sanitize:
    link_flags = ["-fsanitize=address,undefined"]
    compile_flags = ["-O1", "-g", "-fno-wrapv", "-fno-sanitize-recover=all", *link_flags]

setup(
    ext_modules=cythonize(
        [
            Extension(
                f"tevent.{module.replace('/', '.')}",
                [f"tevent/{module}.pyx", *(f"{NATIVE}/{name}.c" for name in sources)],
                depends=sorted(glob("tevent/_core/*/*.h")),
                include_dirs=[NATIVE, CUDA],
                extra_compile_args=compile_flags,
                extra_link_args=link_flags,
                libraries=["m"],
            )
            for module, sources in SOURCES.items()
        ],
        build_dir="build/cython-checked" if sanitize else "build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": sanitize,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
        },
    )
)
