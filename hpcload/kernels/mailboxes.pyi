from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

MAILBOX_BYTES: int

class Mailboxes:
    def __init__(
        self, memory: NDArray[Any], rank: int, idle: Callable[[], object], background: bool
    ) -> None: ...
    def barrier(self) -> None: ...

def until(done: Callable[[], object], background: bool = False) -> None: ...
