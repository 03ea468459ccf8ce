"""The `Rows` behind a store and all its views: from node memory, other nodes or disk."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import HpcloadError
from hpcload.gate import Gate
from hpcload.kernels.shards import locate
from hpcload.store.memory.build import Built
from hpcload.store.memory.cache import Cache
from hpcload.store.memory.columns import SPAN, Column, Cut
from hpcload.store.memory.mapped import MappedFields
from hpcload.store.memory.origins import parts_origin
from hpcload.store.memory.remote import Remote
from hpcload.store.memory.watch import Watches
from hpcload.store.ragged import Ragged
from hpcload.store.rows import Overlap, Rows, Walk
from hpcload.store.schema import PIECE_BYTES, PIECE_ROWS, Indices, Name, Values, cuts


@dataclasses.dataclass
class StoreStats:
    """What has been read from a store and its subsets. Remote samples include cache hits."""

    local_samples: int = 0
    remote_samples: int = 0
    bytes_moved: int = 0
    transfers: int = 0
    transfer_seconds: float = 0.0
    cache_hits: int = 0
    collective_calls: int = 0
    chunks_read: int = 0

    @property
    def mean_latency(self) -> float:
        """The seconds from asking for a transfer to having it."""
        return self.transfer_seconds / max(self.transfers, 1)

    @property
    def cache_hit_rate(self) -> float:
        """The share of remote samples that the cache served."""
        return self.cache_hits / max(self.remote_samples, 1)


class StoredRows(Rows):
    """Reads a `Built` store, and keeps its statistics. Collective to make."""

    whole = True
    known_overlap: Overlap | None = None  # of patches

    def __init__(self, world: World, built: Built, cache_bytes: int) -> None:
        self.world = world
        self.placement = built.placement
        self.shards = built.shards
        self.schema = built.schema
        self.mapped = built.mapped
        self._layout = built.layout
        self._columns = built.columns
        self._parts = built.parts
        self.tiling, self.block_rows, self.lanes, self.cached_blocks = built.neighbours
        self.parameters = built.parameters
        self._constants = built.constants
        self.stats = StoreStats()
        self._lock = threading.Lock()  # for `stats`
        self._closed = False
        self._cache = Cache(cache_bytes) if cache_bytes else None
        # Where every field is a plain table, the loader gathers straight from the node's memory.
        self._tables: dict[Name, NDArray[Any]] | None = None
        is_in_memory = not self.mapped and not self._constants
        if is_in_memory and all(column.heap is None for column in built.columns.values()):
            self._tables = {name: column.table for name, column in built.columns.items()}
        self._remote: Remote | None = None
        self.remote = built.layout.sharded and world.num_nodes > 1
        if self.remote:
            timeout = context_of(world).watchdog.timeout
            self._remote = Remote(channel_of(world), built.memory, timeout)
            context_of(world).on_close(self.close)
        self._end_watch: Callable[[], object] | None = None
        if self.mapped is not None:
            watches = context_of(world).attribute(Watches)
            self._end_watch = watches.add(self.mapped.watch, self.mapped)
            gate = context_of(world).attribute(Gate)
            if gate.check_reads != watches.check_reads:
                gate.check_reads = watches.check_reads
                gate.watch(watches)

    def __len__(self) -> int:
        return self.shards.n

    def __repr__(self) -> str:
        return "the stored rows"

    def origin(self) -> Any:
        return parts_origin(self._parts)

    def overlap(self) -> Overlap | None:
        return self.known_overlap

    def owners(self, indices: Indices) -> Indices:
        return locate(self.shards, indices)[0]

    def places(self, indices: Indices) -> Indices:
        if self.tiling is None:
            return indices
        return self.tiling.places(indices)

    def tables(self) -> dict[Name, NDArray[Any]] | None:
        self._check_open()
        return self._tables

    def arrays(self) -> dict[Name, list[NDArray[Any]]] | None:
        if self.tiling is not None:  # so a row's place is not its number in the arrays
            return None
        if len(self._columns) < len(self.schema) or self._layout.sharded:
            return None
        arrays = {}
        for name, column in self._columns.items():
            if column.codec:
                return None
            arrays[name] = [column.table]
            if column.heap is not None:
                arrays[name].append(column.heap)
        return arrays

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
        if self._closed:
            raise HpcloadError("The store has been closed.")

    @property
    def ahead_bytes(self) -> int:
        mapped = self.mapped  # another thread may close the store
        if mapped is None:
            return 0
        return mapped.ahead_bytes

    def _hint(self, name: Name | None, expect: Callable[[MappedFields], int]) -> int:
        """Call `expect` if the field `name` is on disk, or any is. Return the bytes prefetched."""
        mapped = self.mapped
        if mapped is None or (name is not None and name not in mapped.columns):
            return 0
        try:
            return expect(mapped)
        except Exception:  # `take` will meet the same error, and raise it at the right batch
            return 0

    def expect(self, indices: Indices, names: Sequence[Name] | None = None) -> int:
        if not len(indices):
            return 0
        return self._hint(None, lambda mapped: mapped.expect(indices, names))

    def expect_spans(self, name: Name, indices: Indices, starts: Indices, lengths: Indices) -> int:
        return self._hint(
            name, lambda mapped: mapped.columns[name].expect_spans(indices, starts, lengths)
        )

    def expect_runs(self, name: Name, firsts: Indices, counts: Indices) -> int:
        return self._hint(name, lambda mapped: mapped.columns[name].expect_runs(firsts, counts))

    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        mapped = self.mapped
        self._check_open()
        if names is None:
            names = list(self.schema)
        in_memory = self._columns
        columns = {name: in_memory[name] for name in names if name in in_memory}
        rows = {}
        if columns:
            has_all_fields = [*columns] == [*in_memory]
            rows = self._from_memory(columns, indices, counted, has_all_fields)
        elif counted:
            with self._lock:
                self.stats.local_samples += len(indices)
        if self._constants:
            for name in self._constants.keys() & names:
                rows[name] = self.schema[name].select(self._constants[name], np.zeros_like(indices))
        if mapped is not None:
            rows |= mapped.take(indices, [name for name in names if name in mapped.columns])
            self.stats.chunks_read = mapped.chunks_read
        return {name: rows[name] for name in names}

    def _from_memory(
        self,
        columns: dict[Name, Column],
        indices: Indices,
        counted: bool,
        has_all_fields: bool,
        cut: Cut | None = None,
    ) -> dict[Name, Values]:
        """Return rows from this node and from others. Only whole samples are cached."""
        remote = self._remote
        stats = self.stats if counted else StoreStats()
        nodes, slots = self._layout.locate(indices)
        far = nodes != self.world.node
        away = np.flatnonzero(far)
        hits = 0
        fetched: dict[Name, Ragged] = {}
        if len(away) and remote is not None:

            def fetch(chosen: Indices | slice) -> list[Ragged]:
                some = away[chosen]
                part = (cut[0][some], cut[1][some]) if cut else None
                rows, transfers = remote.read([*columns.values()], nodes[some], slots[some], part)
                with self._lock:
                    stats.transfers += len(transfers)
                    stats.bytes_moved += sum(nbytes for nbytes, _ in transfers)
                    stats.transfer_seconds += sum(seconds for _, seconds in transfers)
                return rows

            if self._cache is not None and counted and has_all_fields:
                rows, hits = self._cache.read(indices[away], fetch)
            else:
                rows = fetch(slice(None))
            fetched = dict(zip(columns, rows, strict=True))
        with self._lock:
            stats.local_samples += len(indices) - len(away)
            stats.remote_samples += len(away)
            stats.cache_hits += hits
        return {
            name: column.take(slots, far, fetched.get(name), cut)
            for name, column in columns.items()
        }

    def spans(
        self, name: Name, indices: Indices, starts: Indices, lengths: Indices, counted: bool = True
    ) -> NDArray[Any]:
        column = self._columns.get(name)
        mapped = self.mapped
        found = None
        self._check_open()
        if column is not None and column.form.ragged and column.codec is None:
            cut = starts * column.form.width, lengths * column.form.width
            found = self._from_memory({name: column}, indices, counted, False, cut)[name]
        elif mapped is not None and name in mapped.columns:
            found = mapped.columns[name].spans(indices, starts, lengths)
            if counted and found is not None:
                with self._lock:
                    self.stats.local_samples += len(indices)
        if isinstance(found, Ragged):
            return np.asarray(found.values)
        return super().spans(name, indices, starts, lengths, counted)

    def lengths(self, name: Name, indices: Indices | None = None) -> Indices:
        """Return the lengths of a ragged field's rows: of all, or of those at `indices`."""
        count = len(self) if indices is None else len(indices)
        lengths = np.empty(count, np.int64)
        for start, stop in cuts(0, len(lengths), PIECE_ROWS):
            some = np.arange(start, stop) if indices is None else indices[start:stop]
            lengths[start:stop] = self._lengths(name, some)
        return lengths

    def _lengths(self, name: Name, indices: Indices) -> Indices:
        column = self._columns.get(name)
        mapped = self.mapped
        self._check_open()
        if column is not None and column.codec is None:
            table = dataclasses.replace(column, form=SPAN, heap=None)
            spans: Any = self._from_memory({name: table}, indices, False, False)[name]
            return np.asarray(spans[:, 1] // max(column.form.width, 1))
        if mapped and name in mapped.columns:
            indexed = mapped.columns[name].lengths(indices)
            if indexed is not None:
                return indexed
        return self._lengths_by_reading(name, indices)

    def _lengths_by_reading(self, name: Name, indices: Indices) -> Indices:
        """Read the rows in stored order, in steps that grow to about `PIECE_BYTES`."""
        lengths = np.empty_like(indices)
        order = indices.argsort()
        walk = Walk(self, indices[order], [name])
        start = 0
        step = 16
        while start < len(order):
            rows: Any = self.take(walk.next(step), False, [name])[name]
            lengths[order[start : start + step]] = rows.lengths
            start += step
            fitting = step * PIECE_BYTES // (rows.values.nbytes + 1)
            step = max(min(2 * step, fitting), 1)
        return lengths

    def sample_name(self, name: Name, index: int) -> str | None:
        """Return the file or archive member that a row of a field came from, if it has its own."""
        if name in self._parts:
            return self._parts[name].sample_name(index)
        return None

    def close(self) -> None:
        """Release the memory. Collective if other nodes read it."""
        if self._remote is not None:
            channel = channel_of(self.world)
            self._remote.stop_reading()
            channel.agree("store.close")
            self.stats.collective_calls += 1
            with channel:
                self._remote.close()
            context_of(self.world).forget(self.close)
        if self.mapped is not None:
            self.mapped.close()
        if self._end_watch is not None:
            self._end_watch()  # now, since an error's traceback may keep `mapped` alive
        self._constants = {}
        self._closed = True
        self.mapped = None
        self._parts = {}
        self._columns = {}
        self._tables = None
        self._cache = None
        self._remote = None
