from typing import Any

from numpy.typing import DTypeLike, NDArray

class Buffers:
    def __init__(self, row_shape: tuple[int, ...], dtype: DTypeLike, keep: int) -> None: ...
    def take(self, rows: int) -> NDArray[Any]: ...
