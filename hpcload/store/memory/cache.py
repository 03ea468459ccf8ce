"""Remote rows kept for their next use, the least recently used out first."""

import threading
from collections.abc import Callable

import numpy as np
from cachetools import LRUCache

from hpcload.store.ragged import Ragged, join_bytes
from hpcload.store.schema import Indices

_ENTRY_BYTES, _FIELD_BYTES = 300, 48  # what Python spends on a row beside its contents


class Cache:
    """The stored bytes of whole samples, within `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._rows: LRUCache[int, tuple[bytes, ...]] = LRUCache(limit, _cost)
        self._lock = threading.Lock()

    def read(
        self, indices: Indices, fetch: Callable[[Indices], list[Ragged]]
    ) -> tuple[list[Ragged], int]:
        """Return the rows and the number of hits. `fetch` is given the positions of the misses."""
        keys, found = indices.tolist(), {}
        with self._lock:
            for key in keys:
                if key in self._rows:
                    found[key] = self._rows[key]
        if missed := [position for position, key in enumerate(keys) if key not in found]:
            fields = fetch(np.array(missed))
            for k, position in enumerate(missed):
                found[keys[position]] = row = tuple(field[k].tobytes() for field in fields)
                self._keep(keys[position], row)
        columns = zip(*(found[key] for key in keys), strict=True)
        return [join_bytes(column) for column in columns], len(keys) - len(missed)

    def _keep(self, key: int, row: tuple[bytes, ...]) -> None:
        with self._lock:
            if _cost(row) <= self._rows.maxsize:
                self._rows[key] = row


def _cost(row: tuple[bytes, ...]) -> int:
    return _ENTRY_BYTES + sum(_FIELD_BYTES + len(field) for field in row)
