"""An LRU cache of rows that were fetched from other nodes."""

import threading
from collections.abc import Callable

import numpy as np
from cachetools import LRUCache

from hpcload.store.ragged import Ragged, join_bytes
from hpcload.store.schema import Indices

# Python's overhead, for a row and for each of its fields.
_ENTRY_BYTES = 300
_FIELD_BYTES = 48


class Cache:
    """The stored bytes of whole samples, within `limit` bytes. Any thread may read."""

    def __init__(self, limit: int) -> None:
        self._rows: LRUCache[int, tuple[bytes, ...]] = LRUCache(limit, _cost)
        self._lock = threading.Lock()

    def read(
        self, indices: Indices, fetch: Callable[[Indices], list[Ragged]]
    ) -> tuple[list[Ragged], int]:
        """Return the rows and the number of hits. `fetch` is given the positions of the misses."""
        keys = indices.tolist()
        with self._lock:
            found = {key: self._rows[key] for key in keys if key in self._rows}
        missed = [position for position, key in enumerate(keys) if key not in found]
        if missed:
            fields = fetch(np.array(missed))
            for k, position in enumerate(missed):
                row = tuple(field[k].tobytes() for field in fields)
                found[keys[position]] = row
                self._keep(keys[position], row)
        columns = zip(*(found[key] for key in keys), strict=True)
        return [join_bytes(column) for column in columns], len(keys) - len(missed)

    def _keep(self, key: int, row: tuple[bytes, ...]) -> None:
        with self._lock:
            if _cost(row) <= self._rows.maxsize:
                self._rows[key] = row


def _cost(row: tuple[bytes, ...]) -> int:
    return _ENTRY_BYTES + sum(_FIELD_BYTES + len(field) for field in row)
