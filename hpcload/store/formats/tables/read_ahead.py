"""A store loads field after field, but a chunk of text is parsed once for all of them."""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import Any

MOST_BYTES = 256 << 20  # that a rank holds. Chunks that find no room are parsed for each field
_COLUMN_BYTES = 1024  # about what Arrow needs beside the values


def _size(table: Any) -> int:
    return int(table.nbytes + _COLUMN_BYTES * table.num_columns)


class ReadAhead:
    """Arrow tables that wait for the turn of their fields. For one thread."""

    def __init__(self) -> None:
        self.begun: set[Hashable] = set()  # what has had its turn, or has it now
        self._tables: dict[Hashable, tuple[Any, int]] = {}
        self._bytes = 0

    def has_room(self) -> bool:
        """Return whether more may be put."""
        return self._bytes < MOST_BYTES

    def holds(self, key: Hashable) -> bool:
        """Return whether a table waits to be taken."""
        return key in self._tables

    def put(self, key: Hashable, table: Any) -> None:
        """Hold a table until it is taken."""
        self.take(key)
        size = _size(table)
        self._tables[key] = (table, size)
        self._bytes += size

    def take(self, key: Hashable) -> Any:
        """Return a table and forget it, or return None."""
        table, size = self._tables.pop(key, (None, 0))
        self._bytes -= size
        return table


current = contextvars.ContextVar[ReadAhead | None]("read_ahead", default=None)


@contextlib.contextmanager
def reading_ahead() -> Iterator[None]:
    """Within this, a field that parses a chunk of text does so for the later fields too."""
    token = current.set(ReadAhead())
    try:
        yield
    finally:
        current.reset(token)
