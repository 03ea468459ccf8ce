from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from hpcload.kernels.combine import Op

class Shortcut:
    def add(self, row: NDArray[Any], pitch: int, owner: object) -> None: ...
    def find(self, array: NDArray[Any]) -> tuple[int, int]: ...
    def learn(
        self,
        array: NDArray[Any],
        op: str,
        algorithm: str,
        reduce: Callable[[Any, NDArray[Any], Op, int, int, int], None],
        call: Any,
        fold: Op,
        divisor: int,
    ) -> None: ...
    def take(self, given: object, op: str, algorithm: str) -> bool: ...
