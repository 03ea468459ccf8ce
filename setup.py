"""Build the Cython kernels. Everything else is declared in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

JOBS = min(os.cpu_count() or 1, 8)
C_SOURCES = {"pool": ["csrc/deque.c"], "images": ["csrc/jpeg.c", "csrc/resample.c"]}
# A fused multiply-add rounds once, so allowing it would tie results to the processor.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"]
FLAGS += ["-Wno-tautological-compare", "-Wno-unused-function"]  # from generated code
DIRECTIVES = {"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True}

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


class Build(build_ext):
    """Runs Cython only to compile, so that reading the metadata or making an sdist is quick."""

    def build_extensions(self) -> None:
        """Translate the kernels to C, and compile them."""
        self.parallel = JOBS
        made = cythonize(
            self.extensions, build_dir="build", nthreads=JOBS, compiler_directives=DIRECTIVES
        )
        for extension, translated in zip(self.extensions, made, strict=True):
            extension.sources, extension.depends = translated.sources, translated.depends
        super().build_extensions()


if __name__ == "__main__":  # Cython's worker processes may import this file
    setup(ext_modules=extensions, cmdclass={"build_ext": Build})
