from typing import Any

from numpy.typing import NDArray

from hpcload.kernels.board import Board
from hpcload.kernels.combine import Op
from hpcload.kernels.ledger import Ledger

class Attendee:
    board: Board
    on_board: bool
    call: Any
    meetings: int
    busy: int
    broken: str
    ledger: Ledger
    def __init__(self, call: Any) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, trace: object) -> None: ...
    def _post(self, call: Any, trouble: int) -> None: ...
    def _outcome(self) -> tuple[bool, int]: ...
    def meet(self, call: Any, value: int = 0) -> tuple[int, int]: ...
    def reduce_on_board(
        self, call: Any, flat: NDArray[Any], op: Op, divisor: int, place: int, pitch: int
    ) -> None: ...
