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
def cut_pieces(
    offsets: NDArray[np.int64],
    documents: NDArray[np.int64],
    starts: NDArray[np.int64],
    lengths: NDArray[np.int64],
    separated: bool,
) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
def fill_rows(
    out: NDArray[np.uint8],
    rows: NDArray[np.int64],
    values: NDArray[np.uint8],
    sources: NDArray[np.int64] | None,
    firsts: NDArray[np.int64],
    lengths: NDArray[np.int64],
    stored: NDArray[np.int64],
    marks: NDArray[np.uint8],
    length: int,
) -> None: ...
def number_pieces(
    out: NDArray[np.int32],
    rows: NDArray[np.int64],
    firsts: NDArray[np.int64],
    lengths: NDArray[np.int64],
    by_piece: bool,
) -> None: ...
