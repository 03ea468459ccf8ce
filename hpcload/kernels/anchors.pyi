import numpy as np
from numpy.typing import NDArray

class Anchors:
    def __init__(
        self, starts: NDArray[np.int64], firsts: NDArray[np.int64], stride: int
    ) -> None: ...
    def rows(
        self, windows: NDArray[np.int64], offsets: NDArray[np.int64], bounds: NDArray[np.int64]
    ) -> NDArray[np.int64]: ...
