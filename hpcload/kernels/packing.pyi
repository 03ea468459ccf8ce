import numpy as np
from numpy.typing import NDArray

def best_fit(
    offsets: NDArray[np.int64], length: int, run_tokens: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
def number_pieces(
    firsts: NDArray[np.int64], lengths: NDArray[np.int64], length: int
) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.int32]]: ...
