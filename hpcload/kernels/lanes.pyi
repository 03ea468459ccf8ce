import numpy as np
from numpy.typing import NDArray

def locate(
    positions: NDArray[np.int64],
    lane_blocks: NDArray[np.int64],
    first_slots: NDArray[np.int64],
    block_rows: int,
    short_rows: int,
    short_lane: int,
    short_start: int,
) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
