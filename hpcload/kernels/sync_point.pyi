from typing import Any

from numpy.typing import NDArray

from hpcload.kernels.combine import Op
from hpcload.kernels.doubling import Doubling
from hpcload.kernels.mailboxes import Mailboxes
from hpcload.kernels.timer import Timer

class SyncPoint:
    mailboxes: Mailboxes
    doubling: Doubling | None
    one_node: bool
    call: Any
    sync_points: int
    busy: int
    broken: str
    timer: Timer
    def __init__(self, call: Any) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, trace: object) -> None: ...
    def _post(self, call: Any, trouble: int) -> None: ...
    def _outcome(self) -> tuple[bool, int]: ...
    def interrupt(self) -> None: ...
    def advance(self) -> bool: ...
    def synchronize(
        self, call: Any, value: int = 0, summed: NDArray[Any] | None = None
    ) -> tuple[int, int]: ...
    def reduce(
        self, call: Any, flat: NDArray[Any], op: Op, divisor: int, place: int, pitch: int
    ) -> None: ...
