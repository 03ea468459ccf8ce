import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

MOST_BYTES: int

def rounds(nodes: int, node: int) -> list[tuple[int, bool, int]]: ...

class Doubling:
    def __init__(self, comm: MPI.Comm, leaders: NDArray[np.int32], node: int, tag: int) -> None: ...
