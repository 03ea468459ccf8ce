import numpy as np
from numpy.typing import NDArray

_Indices = NDArray[np.int64]

def find_pairs(
    indices: _Indices, bounds: _Indices, part_files: _Indices, offsets_at: int
) -> _Indices: ...
def first_damaged(pairs: _Indices, files: _Indices, room: _Indices) -> int | None: ...
