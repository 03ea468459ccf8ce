from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

DESK_BYTES: int

class Board:
    def __init__(
        self, memory: NDArray[Any], rank: int, idle: Callable[[], object], background: bool
    ) -> None: ...
    def sync(self) -> None: ...

def until(done: Callable[[], object], background: bool = False) -> None: ...
