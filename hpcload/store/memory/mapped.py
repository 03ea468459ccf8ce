"""The fields that a store leaves on disk: placement "mapped".

Each field gets the `DiskColumn` that suits its files. The ranks of a node share one allocation: the
`Watch`'s table of file stamps, and then the cache of decoded chunks.
"""

import contextlib
import itertools
import time
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.comm.shared import aligned, allocate, node_room
from hpcload.errors import DataError
from hpcload.kernels.chunk_cache import ChunkCache, index_bytes
from hpcload.store import storage
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.series import paths_of
from hpcload.store.formats.source import Spans, Strided, blame
from hpcload.store.memory.by_row import ByRow
from hpcload.store.memory.chunked import ChunkAccess, Chunked, chunk_bounds
from hpcload.store.memory.direct import Direct, DiskColumn, InBatches
from hpcload.store.memory.loads_ahead import LoadsAhead
from hpcload.store.memory.maps import SpanReader, span_reader
from hpcload.store.memory.offsets import ByOffsets, offset_stamps
from hpcload.store.memory.readers import Readers
from hpcload.store.memory.supplied import SuppliedSpans
from hpcload.store.memory.watch import COLUMNS, Watch, fill_table
from hpcload.store.schema import LANES, Indices, Name, Values
from hpcload.store.storage import PathKind, Stamp
from hpcload.store.storage.mount import current
from hpcload.store.storage.supply import AHEAD_BYTES

_DEFAULT_CACHE = 1 << 26  # bytes a rank
_SUPPLIED_CACHE = 1 << 28  # a third of it is read ahead
_NODE_AHEAD = 1 << 29  # enough for a block of JPEGs in each lane to come in one request
# The oldest chunk is evicted first. So a cache must hold several times the chunks in use: a slow
# lane holds one while others use two, and a subset's blocks straddle chunks.
_ROUNDS_KEPT = 3
_SMALL_CACHE = 1 << 22
_COARSE_CLOCK = 5  # Linux's CLOCK_REALTIME_COARSE, by which files get their times
_LONGEST_TICK = 10  # milliseconds


def _await_tick(described: int) -> None:
    """Wait for the file clock to pass `described`, so that a later write shows in a file's time."""
    for _ in range(_LONGEST_TICK):
        if time.clock_gettime_ns(_COARSE_CLOCK) <= described:
            time.sleep(0.001)


def _kind(parts: Parts) -> type[DiskColumn]:
    """Return the fastest way to read all parts of a field."""
    if all(isinstance(part.layout, Strided | Spans) for part in parts.kinds):
        return Direct
    if ByOffsets.fits(parts):
        return ByOffsets
    if InBatches.fits(parts):
        return InBatches
    if all(part.by_row for part in parts.sources):
        return ByRow
    return Chunked


class _DiskInventory:
    """Which files the fields lie in, and the chunks of those that are read by chunk."""

    def __init__(self, fields: Sequence[Parts]) -> None:
        self.fields = fields
        self.mount = current.get()
        self.stamps = {part.path: part.stamp for parts in fields for part in parts.sources}
        for parts in fields:
            self.stamps |= offset_stamps(parts)
        self.bounds = {parts: chunk_bounds(parts) for parts in fields if _kind(parts) is Chunked}
        self.chunks = sum(len(bounds) - 1 for bounds in self.bounds.values())
        self.table_bytes = aligned(8 * COLUMNS * len(self.stamps))
        self.block_bytes = 0  # of one chunk of each field
        self.all_bytes = 0  # of all chunks
        for parts, bounds in self.bounds.items():
            nbytes = parts.nbytes
            if parts.form.ragged:
                nbytes += 16 * parts.rows
                self.all_bytes += 4 * nbytes  # its size is only an estimate
            else:
                self.all_bytes += nbytes
            self.block_bytes += nbytes // max(len(bounds) - 1, 1)

    def table(self, memory: NDArray[np.uint8]) -> Indices:
        """Return the watch's table, which comes first in a node's memory."""
        return memory[: 8 * COLUMNS * len(self.stamps)].view(np.int64).reshape(-1, COLUMNS)

    def room_ahead(self, capacity: int) -> int:
        """Return how many bytes of a cache can be decoded ahead without evicting chunks in use."""
        in_use = LANES * self.block_bytes
        if capacity >= self.all_bytes:
            return max(in_use, _DEFAULT_CACHE)
        room = min(capacity - _ROUNDS_KEPT * in_use, capacity // 3)
        return room if room >= self.block_bytes else 0

    def memory_bytes(self, cache_bytes: int, ranks: int, free: int, in_use: int = LANES) -> int:
        """Return what a node needs. By default that has room ahead of the chunks `in_use`."""
        least = _DEFAULT_CACHE if self.mount is None else _SUPPLIED_CACHE
        rounds = _ROUNDS_KEPT
        if self.mount is None and any(parts.kinds[0].decodes_ahead for parts in self.bounds):
            rounds += 1
        default = min(max(least * ranks, rounds * in_use * self.block_bytes), free // 4)
        wanted = cache_bytes * ranks or default
        useful = self.all_bytes + _SMALL_CACHE * bool(self.chunks)
        cache = min(wanted, useful)
        return self.table_bytes + index_bytes(self.chunks, ranks) + max(cache, 1)


class MappedFields:
    """One rank's access to the fields on disk. Any thread may read from it.

    `memory` is shared by the node's `ranks`, of which this is `rank`. The node has `free` bytes
    left beside it.
    """

    def __init__(
        self,
        inventory: _DiskInventory,
        memory: NDArray[np.uint8],
        ranks: int,
        rank: int,
        free: int = 0,
    ) -> None:
        self._inventory = inventory
        self.watch = Watch(list(inventory.stamps), inventory.table(memory), rank / ranks)
        _await_tick(max(part.described for parts in inventory.fields for part in parts.kinds))
        self._readers = Readers(self.watch)
        self._cache = ChunkCache(memory[inventory.table_bytes :], inventory.chunks, ranks, rank)
        capacity = len(memory) - inventory.table_bytes - index_bytes(inventory.chunks, ranks)
        self.cached_blocks = capacity // max(inventory.block_bytes, 1)
        self._maps = span_reader(self.watch)
        self._loads = LoadsAhead(ranks)
        self._supplied_ahead = 0
        if inventory.mount is not None:
            self._supplied_ahead = max(AHEAD_BYTES, min(_NODE_AHEAD, free // 16) // ranks)
            if capacity < inventory.all_bytes:  # prefetched chunks must not evict those in use
                self._supplied_ahead = max(capacity // ranks // 3, 1)
            inventory.mount.supply.reserve(self._supplied_ahead)
        self._numbers = {path: number for number, path in enumerate(inventory.stamps)}
        self._chunks = 0  # of the fields so far
        self.columns = {parts.name: self._column(parts) for parts in inventory.fields}
        self._decode_ahead = 0
        if any(isinstance(each, Chunked) and each.loads_ahead for each in self.columns.values()):
            self._decode_ahead = inventory.room_ahead(capacity) // ranks

    def _column(self, parts: Parts) -> DiskColumn:
        files = np.array([self._numbers[path] for path in paths_of(parts.sources)])
        given = (parts, files, self.watch)
        mount = self._inventory.mount
        if not storage.is_supplied(parts.sources[0].path):
            mount = None
        kind = _kind(parts)
        if kind is Chunked:
            bounds = self._inventory.bounds[parts]
            first = self._chunks
            self._chunks += len(bounds) - 1
            access = ChunkAccess(self._readers, self._cache, self.cached_blocks, self._loads)
            return Chunked(*given, access, bounds, first, mount)
        if kind is ByRow:
            return ByRow(*given, mount)
        maps: SpanReader = self._maps if mount is None else SuppliedSpans(self.watch, mount)
        if kind is ByOffsets:
            return ByOffsets(*given, maps, self._numbers)
        if kind is Direct:
            return Direct(*given, maps)
        return InBatches(*given, maps)

    @property
    def ahead_bytes(self) -> int:
        """As `Rows.ahead_bytes`. It changes as local files prove cold or warm."""
        if self._decode_ahead and self._cache.holds_all():
            self._decode_ahead = 0  # with nothing left to load, nothing will be evicted
        return self._supplied_ahead or self._decode_ahead or self._maps.ahead_bytes

    @property
    def chunks_read(self) -> int:
        """How many chunks this process has read from the files."""
        return self._readers.chunks_read

    def expect(self, indices: Indices, names: Iterable[Name] | None = None) -> int:
        """Prefetch as `Rows.expect` does. Fields that lie side by side come in one request."""
        if names is None:
            names = self.columns
        columns = [self.columns[name] for name in names if name in self.columns]
        mount = self._inventory.mount
        with contextlib.nullcontext() if mount is None else mount.supply.gathering():
            return sum(column.expect(indices) for column in columns)

    def take(self, indices: Indices, names: Iterable[Name] | None = None) -> dict[Name, Values]:
        """Return copies of rows."""
        if names is None:
            names = self.columns
        return {name: self.columns[name].take(indices) for name in names}

    def close(self) -> None:
        """Stop reading ahead."""
        self._loads.close()
        if self._inventory.mount is not None:
            self._inventory.mount.supply.clear()


def map_alone(fields: Sequence[Parts], cache_bytes: int) -> MappedFields:
    """Return fields on disk for one process, with no MPI."""
    inventory = _DiskInventory(fields)
    stamps = [_stamp_to_watch(path, stamp, False) for path, stamp in inventory.stamps.items()]
    memory = np.zeros(inventory.memory_bytes(max(cache_bytes, 1), 1, 0), np.uint8)
    fill_table(inventory.table(memory), stamps)
    return MappedFields(inventory, memory, 1, 0)


def _stamp_to_watch(path: str, described: Stamp, has_copies: bool) -> Stamp:
    """Return the stamp that this node is to compare a source with."""
    kind = storage.kind_of(path, described)
    if kind in (PathKind.FOLDER, PathKind.PREFIX):
        # Another folder in its place would pass for a node's own copy, if its files are older.
        with blame(path):
            return storage.folder_stamp(path)
    if kind is PathKind.FILE and has_copies:
        return _stamp_here(path, described)
    return described


def _stamp_here(path: str, described: Stamp) -> Stamp:
    """Return a source's stamp on this node. A copy of another size raises DataError."""
    if not any(described):  # a folder, or an array of the program
        return described
    with blame(path):
        stamp = storage.stamp_of(path)
        if stamp.size != described.size:
            raise DataError(f"it has {stamp.size:,} bytes here, and {described.size:,} elsewhere.")
    return stamp


def map_fields(
    channel: Channel, what: str, fields: Sequence[Parts], cache_bytes: int, in_use: int = LANES
) -> MappedFields:
    """Allocate each node's chunk cache, and record the files' stamps there. Collective."""
    topology = channel.topology
    inventory = _DiskInventory(fields)
    ranks = topology.local_size
    rank = topology.local_rank
    nbytes = 0
    differs = False
    with channel.together(what):
        if rank == 0:
            nbytes = inventory.memory_bytes(cache_bytes, ranks, node_room(topology).free, in_use)
            # Nodes may have copies of their own, whose times and inodes differ.
            firsts = {parts.sources[0].path: parts.sources[0].stamp for parts in fields}
            differs = any(_stamp_here(path, stamp) != stamp for path, stamp in firsts.items())
    _, any_differs = channel.agree(what, differs)
    has_copies = bool(any_differs) and topology.num_nodes > 1
    memory = allocate(channel, topology.node_comm.bcast(nbytes), what)
    with channel.together(what):
        mine = itertools.islice(inventory.stamps.items(), rank, None, ranks)
        stamps = [_stamp_to_watch(path, stamp, has_copies) for path, stamp in mine]
        fill_table(inventory.table(memory)[rank::ranks], stamps)
        free = 0 if inventory.mount is None else node_room(topology).free
    return MappedFields(inventory, memory, ranks, rank, free)
