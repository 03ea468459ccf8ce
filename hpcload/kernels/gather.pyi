from typing import Any

import numpy as np
from numpy.typing import NDArray

def gather(
    source: NDArray[Any],
    rows: NDArray[np.int64],
    out: NDArray[Any],
    tables: tuple[NDArray[np.float64], NDArray[np.float32]] | None = None,
) -> NDArray[Any]: ...
def copy_spans(
    source: NDArray[np.uint8],
    starts: NDArray[np.int64],
    out: NDArray[np.uint8],
    places: NDArray[np.int64],
    lengths: NDArray[np.int64],
) -> None: ...
