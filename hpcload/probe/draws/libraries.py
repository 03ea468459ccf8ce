"""Seed every library's generators, and have its draws aligned, as the program imports it."""

import functools
import importlib
import os
import random
import sys

import numpy as np

from hpcload.probe.draws import of_numpy, of_python
from hpcload.probe.draws.draws import DRAWS
from hpcload.probe.draws.patching import after_import

# MPI has not yet been started. The innermost launcher comes first.
_RANK_VARIABLES = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"


def _seed_torch(seed: int) -> None:
    torch = sys.modules["torch"]
    if torch.initial_seed() >= 2**32:  # the system's has 64 bits
        torch.manual_seed(seed)


def install() -> None:
    """Call this before the program makes its model. A seed of the program's own wins.

    Python's global generator does not show whether it has been given one, and so is left alone.
    """
    DRAWS.rank = next((int(os.environ[k]) for k in _RANK_VARIABLES if k in os.environ), 0)
    of_python.install()
    of_numpy.install()
    numpy_seed = DRAWS.entropy()
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if bits.seed_seq is not None:  # which numpy.random.seed clears
        np.random.seed(numpy_seed)
    after_import("torch", functools.partial(_seed_torch, DRAWS.entropy()))
    after_import("jax", lambda: importlib.import_module("hpcload.probe.draws.of_jax").install())


def begin_aligning() -> None:
    """Call this as training begins."""
    DRAWS.is_open = True
    if "jax" in sys.modules:  # what it has compiled so far has the program's own draws
        sys.modules["jax"].clear_caches()
    if DRAWS.control:  # for draws that go past our functions, as SciPy's do
        random.seed(DRAWS.entropy())
        np.random.seed(DRAWS.entropy())
