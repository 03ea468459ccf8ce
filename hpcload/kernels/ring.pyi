from collections.abc import Sequence
from typing import Any

from mpi4py import MPI
from numpy.typing import NDArray

from hpcload.kernels.combine import Op

class Ring:
    def __init__(
        self, comm: MPI.Comm, members: Sequence[int], position: int, tag: int, background: bool
    ) -> None: ...
    def allreduce(self, array: NDArray[Any], op: Op, divisor: int = 1) -> None: ...
