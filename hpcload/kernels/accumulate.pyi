from typing import Any

import numpy as np
from numpy.typing import NDArray

def accumulate(
    total: NDArray[Any], values: NDArray[Any], keep: float, weight: float, uncached: bool = False
) -> bool: ...
def blend(
    buffers: NDArray[Any],
    shares: NDArray[np.float64],
    out: NDArray[Any] | None,
    factor: float = 1,
    substitute: NDArray[Any] | None = None,
    row: int = 0,
    skip: bool = False,
) -> float: ...
def spread(
    values: NDArray[Any], factor: float, buffers: NDArray[Any], uncached: int = -1
) -> None: ...
