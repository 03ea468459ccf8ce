from typing import Any

import numpy as np
from numpy.typing import NDArray

_Levels = NDArray[np.uint8]
_Digits = NDArray[np.float64]

MAX_TERMS: int

def deposit(
    levels: _Levels, digits: _Digits, values: NDArray[Any], weight: float, fresh: bool
) -> bool: ...
def align(levels: _Levels, digits: _Digits, highest: _Levels) -> None: ...
def withdraw(
    levels: _Levels, digits: _Digits, factor: float, out: NDArray[Any], lone: _Digits | None = None
) -> None: ...
