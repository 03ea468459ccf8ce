import numpy as np
from numpy.typing import NDArray

class KeyedBits(np.random.BitGenerator):
    key: NDArray[np.uint64]
    def __init__(self) -> None: ...

def keys(seed: int, epoch: int, purpose: int, samples: NDArray[np.int64]) -> NDArray[np.uint64]: ...
