import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from hpcload.kernels.combine import Op

class Flag(enum.IntFlag):
    FOLD = 1
    THEIRS_FIRST = 2
    LAST = 4

def until_moved(done: Callable[[], object], background: bool = False) -> None: ...

class Executor:
    def __init__(
        self,
        comm: MPI.Comm,
        members: Sequence[int],
        tag: int,
        background: bool,
        window: int,
        chunk: int,
    ) -> None: ...
    def run(
        self,
        outgoing: NDArray[np.int64],
        incoming: NDArray[np.int64],
        array: NDArray[Any],
        op: Op,
        divisor: int,
    ) -> None: ...
