import numpy as np
from numpy.typing import NDArray

_Indices = NDArray[np.int64]

def descend(
    positions: _Indices, children: _Indices, fractions: NDArray[np.float64], root: int, leaves: int
) -> tuple[_Indices, _Indices]: ...
