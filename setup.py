"""Build the Cython kernels. Everything else is declared in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

JOBS = min(os.cpu_count() or 1, 8)
C_SOURCES = {"pool": ["csrc/deque.c"]}
# A fused multiply-add rounds once, so allowing it would tie results to the processor.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math"]
FLAGS += ["-Wno-tautological-compare", "-Wno-unused-function"]  # from generated code

extensions = [
    Extension(
        f"hpcload.kernels.{source.stem}",
        [str(source), *C_SOURCES.get(source.stem, [])],
        include_dirs=["csrc", numpy.get_include()],
        depends=[str(header) for header in Path("csrc").glob("*.h")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=FLAGS,
    )
    for source in sorted(Path("hpcload/kernels").glob("*.pyx"))
]

if __name__ == "__main__":  # Cython's worker processes may import this file
    setup(
        ext_modules=cythonize(
            extensions,
            build_dir="build",
            nthreads=JOBS,
            compiler_directives={
                "language_level": 3,
                "boundscheck": False,
                "wraparound": False,
                "cdivision": True,
            },
        ),
        options={"build_ext": {"parallel": JOBS}},
    )
