"""mpi4py's MPI module, imported on first use, because importing it starts MPI."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["MAX_COUNT", "MPI"]

MAX_COUNT = 2**30  # elements a call: some libraries still count in int

if TYPE_CHECKING:
    from mpi4py import MPI
else:

    class _Deferred:
        def __getattr__(self, name):
            try:
                module = importlib.import_module("mpi4py.MPI")
            except RuntimeError as error:  # mpi4py has found no library
                fix = "Load an MPI, or install hpcload's 'mpich' extra."
                raise RuntimeError(f"{error}\n{fix}") from None
            value = getattr(module, name)
            setattr(self, name, value)
            return value

    MPI = _Deferred()
