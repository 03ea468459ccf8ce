"""The rows behind a store and all its subsets: take them from wherever they lie, and count."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import HpcloadError
from hpcload.kernels.shards import locate
from hpcload.store.memory.build import Built
from hpcload.store.memory.cache import Cache
from hpcload.store.memory.columns import Column
from hpcload.store.memory.remote import Remote
from hpcload.store.ragged import Ragged
from hpcload.store.rows import Rows
from hpcload.store.schema import Indices, Name, Values


@dataclass
class StoreStats:
    """What has been read from a store and its subsets. Remote samples include cache hits."""

    local_samples: int = 0
    remote_samples: int = 0
    bytes_moved: int = 0
    transfers: int = 0
    transfer_seconds: float = 0.0
    cache_hits: int = 0
    collective_calls: int = 0

    @property
    def mean_latency(self) -> float:
        """The seconds from asking for a transfer to having it."""
        return self.transfer_seconds / max(self.transfers, 1)

    @property
    def cache_hit_rate(self) -> float:
        """The share of remote samples that the cache served."""
        return self.cache_hits / max(self.remote_samples, 1)


class StoredRows(Rows):
    """A built store in use. Collective to make."""

    whole = True

    def __init__(self, world: World, built: Built, cache_bytes: int) -> None:
        self.world, self.placement = world, built.placement
        self.shards, self._layout, self._columns = built.shards, built.layout, built.columns
        self.schema = {name: column.form for name, column in built.columns.items()}
        self.stats, self._lock = StoreStats(), threading.Lock()
        self._cache = Cache(cache_bytes) if cache_bytes else None
        held = {k: c for k, c in built.columns.items() if isinstance(c, Column)}
        # Where every field is a plain table, the loader gathers straight from the node's memory.
        self._tables: dict[Name, NDArray[Any]] | None = None
        if len(held) == len(built.columns) and all(c.heap is None for c in held.values()):
            self._tables = {name: column.table for name, column in held.items()}
        self._remote: Remote | None = None
        self.remote = built.layout.sharded and world.num_nodes > 1
        if self.remote:
            self._remote = Remote(
                channel_of(world),
                built.memory,
                [*held.values()],
                context_of(world).watchdog.timeout,
            )
            context_of(world).on_close(self.close)

    def __len__(self) -> int:
        return self.shards.n

    def __repr__(self) -> str:
        return "the stored rows"

    def owners(self, indices: Indices) -> Indices:
        return locate(self.shards, indices)[0]

    def tables(self) -> dict[Name, NDArray[Any]] | None:
        self._check_open()
        return self._tables

    def slots(self, indices: Indices) -> Indices | None:
        if self.tables() is None:
            return None
        if self._layout.sharded:
            nodes, indices = self._layout.locate(indices)
            if (nodes != self.world.node).any():
                return None
        with self._lock:
            self.stats.local_samples += len(indices)
        return indices

    def _check_open(self) -> None:
        if not self._columns:
            raise HpcloadError("The store has been closed.")

    def take(self, indices: Indices, counted: bool = True) -> dict[Name, Values]:
        columns, remote = self._columns, self._remote
        stats = self.stats if counted else StoreStats()
        self._check_open()
        nodes, slots = self._layout.locate(indices)
        far = nodes != self.world.node
        away, hits = np.flatnonzero(far), 0
        fetched: dict[Name, Ragged] = {}
        if len(away) and remote is not None:

            def fetch(chosen: Indices | slice) -> list[Ragged]:
                rows, transfers = remote.read(nodes[away[chosen]], slots[away[chosen]])
                with self._lock:
                    stats.transfers += len(transfers)
                    stats.bytes_moved += sum(nbytes for nbytes, _ in transfers)
                    stats.transfer_seconds += sum(seconds for _, seconds in transfers)
                return rows

            if self._cache is not None and counted:
                rows, hits = self._cache.read(indices[away], fetch)
            else:
                rows = fetch(slice(None))
            fetched = dict(zip(columns, rows, strict=True))
        with self._lock:
            stats.local_samples += len(indices) - len(away)
            stats.remote_samples += len(away)
            stats.cache_hits += hits
        return {
            name: column.take(slots, far, fetched.get(name))
            if isinstance(column, Column)
            else column.take(indices)
            for name, column in columns.items()
        }

    def close(self) -> None:
        """Let go of the memory. Collective if other nodes read it."""
        if self._remote is not None and self._columns:
            channel = channel_of(self.world)
            self._remote.stop_reading()
            channel.agree("store.close")
            self.stats.collective_calls += 1
            with channel:
                self._remote.close()
            context_of(self.world).forget(self.close)
        self._columns, self._tables, self._cache, self._remote = {}, None, None, None
