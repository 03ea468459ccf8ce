from enum import IntEnum
from typing import Any

from numpy.typing import NDArray

class Op(IntEnum):
    SUM = 0
    MIN = 1
    MAX = 2

def combine(sources: NDArray[Any], targets: NDArray[Any], op: Op, divisor: int = 1) -> None: ...
