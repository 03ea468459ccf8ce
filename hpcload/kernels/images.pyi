from typing import Any

import numpy as np
from numpy.typing import NDArray

def bind_libjpeg(path: bytes) -> bool: ...

class Renderer:
    row: int
    height: int
    width: int
    def __init__(
        self,
        steps: NDArray[np.float64],
        decoder: Any,
        channels_first: bool,
        nearest: bool,
        bits: np.random.BitGenerator,
    ) -> None: ...
    def one(self, source: NDArray[Any]) -> NDArray[Any]: ...
    def many(
        self,
        source: NDArray[Any],
        offsets: NDArray[np.int64] | None,
        rows: NDArray[np.int64],
        keys: NDArray[np.uint64],
        sizes: NDArray[np.int64],
        room: NDArray[Any],
        out: NDArray[Any],
        tables: tuple[NDArray[Any], NDArray[Any]] | None,
    ) -> bool: ...
