from typing import Any

from numpy.typing import NDArray

def adam(
    tensors: list[tuple[NDArray[Any], ...]],
    clip: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    decoupled: bool,
) -> None: ...
