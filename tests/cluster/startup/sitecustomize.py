"""Keep the garbage collector off imported modules, in every Python that the tests start.

Walking PyTorch's objects again and again takes a third of a short job's time. This ends when MPI
starts, so whatever a program makes with hpcload is collected as usual, and at its exit too.
"""

import gc
import sys

_modules = 0


def _freeze_imports(phase, info):
    global _modules
    if phase == "stop" and len(sys.modules) > _modules and "mpi4py.MPI" not in sys.modules:
        _modules = len(sys.modules)
        gc.freeze()


gc.callbacks.append(_freeze_imports)
