"""A proxy for a store in a worker. The rank answers each call, so the rows stay where they are.

That serves every placement and view alike, other nodes' rows among them, with no MPI in a worker.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from hpcload.loader.prefetch.processes.connection import Connection
from hpcload.loader.prefetch.processes.pickling import pack
from hpcload.store.rows import Rows


class Question(NamedTuple):
    """Asks for an attribute of the rank's rows of this `number`, or for a method's result."""

    number: int
    name: str
    call: tuple[tuple[Any, ...], dict[str, Any]] | None

    def answer(self, rows: Sequence[Rows]) -> list[memoryview]:
        """Return a packed pair: the result, or else the error."""
        try:
            found = getattr(rows[self.number], self.name)
            if self.call is not None:
                arguments, options = self.call
                found = found(*arguments, **options)
            return pack((found, None))
        except Exception as error:
            return pack((None, error))


@Rows.register
class RankRows:
    """Stands in for any `Rows`. `connection` is that of the present task."""

    connection: Connection
    world = None  # which a `Store` looks for when it makes a view
    _lock = threading.Lock()  # a data set may have threads of its own

    def __init__(self, number: int, length: int) -> None:
        self._number = number
        self._length = length

    def __len__(self) -> int:
        return self._length

    def tables(self) -> None:
        """Return nothing, since asking for them would copy the store."""

    def slots(self, indices: Any) -> None:
        """Return nothing, as there are no `tables`."""

    def _ask(self, name: str, call: Any) -> Any:
        with self._lock:
            self.connection.send(Question(self._number, name, call))
            result, error = self.connection.receive()
        if error is not None:
            raise error
        return result

    def _call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        return self._ask(name, (arguments, options))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value: Any
        if callable(getattr(Rows, name, None)):
            value = functools.partial(self._call, name)
        else:
            value = self._ask(name, None)
        setattr(self, name, value)
        return value
