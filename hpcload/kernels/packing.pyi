import numpy as np
from numpy.typing import NDArray

def best_fit(
    offsets: NDArray[np.int64], length: int, run_tokens: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
def find_pieces(
    rows: NDArray[np.int64],
    firsts: NDArray[np.int64],
    starts: NDArray[np.int64],
    offsets: NDArray[np.int64],
    length: int,
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]: ...
def fill_rows(
    out: NDArray[np.uint8],
    values: NDArray[np.uint8],
    firsts: NDArray[np.int64],
    lengths: NDArray[np.int64],
    stored: NDArray[np.int64],
    marks: NDArray[np.uint8],
    length: int,
) -> None: ...
def number_pieces(
    firsts: NDArray[np.int64], lengths: NDArray[np.int64], length: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
