"""The rows of compressed text, which are read no sooner than they are needed.

`map` scans the files as they are. Whatever needs random access, as a loader does, first has all
ranks `load` them into memory. Until then, a rank that asks for rows builds its own `StreamIndex`.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import shared_by_all
from hpcload.comm.shared import node_room
from hpcload.comm.world import World, channel_of
from hpcload.errors import CapacityError, DataError, HpcloadError, size_text
from hpcload.kernels.shards import Shards, locate, of_counts
from hpcload.store import progress, storage
from hpcload.store.memory.build import build
from hpcload.store.memory.origins import files_origin
from hpcload.store.memory.placement import PlacementOptions
from hpcload.store.memory.stored_rows import StoredRows, StoreStats
from hpcload.store.memory.stream_batches import Chunk, batches
from hpcload.store.memory.stream_index import PREPARE, StreamIndex
from hpcload.store.rows import Rows, Stretch
from hpcload.store.schema import PIECE_ROWS, FieldInfo, Indices, Name, Values, cuts
from hpcload.store.sources.files import Streamed, from_stream
from hpcload.store.sources.inputs import block_counts
from hpcload.store.sources.loading import check_unchanged

_WHAT = "loading a Store"
_FIRST_ROWS = 1024


def _last_of_first(indices: Any) -> int | None:
    """Return the last row that an index such as 0 or :10 means, if it is among the first rows."""
    if type(indices) is slice and indices.start in (None, 0) and indices.step is None:
        indices = indices.stop - 1 if type(indices.stop) is int else None
    if type(indices) is int and 0 <= indices < _FIRST_ROWS:
        return indices
    return None


class StreamedRows(Rows):
    """A store over a stream. Its schema is that of the first rows, until all have been seen."""

    whole = True

    def __init__(self, world: World, streamed: Streamed, cache_bytes: int) -> None:
        self.world = world
        self._channel = channel_of(world)
        self._streamed = streamed
        self._stream = streamed.stream
        self._cache_bytes = cache_bytes
        self._schema = {name: head.form for name, head in self._stream.heads.items()}
        self.schema = self._schema
        self._stats = StoreStats()
        self._lock = threading.RLock()
        self._index: StreamIndex | None = None
        self._loaded: StoredRows | None = None
        self._closed = False
        self._scanned = 0  # bytes of the file that is being scanned

    @property
    def placement(self) -> str:
        """Where the rows lie."""
        if self._loaded is None:
            return "streamed"
        return self._loaded.placement

    @property
    def stats(self) -> StoreStats:
        """What has been read."""
        return self._stats

    @property
    def shards(self) -> Shards:  # type: ignore[override]
        """The blocks that the ranks have, or will have."""
        return of_counts(block_counts(len(self), self.world.size))

    def __repr__(self) -> str:
        return "the stored rows"

    def _check_open(self) -> None:
        if self._closed:
            raise HpcloadError("The store has been closed.")

    def _adopt(self, schema: Mapping[Name, FieldInfo]) -> None:
        self._schema.clear()  # in place, since views share it
        self._schema.update(schema)

    def stretches(self, batch_size: int) -> Sequence[Stretch]:
        files = self._stream.files
        return [Stretch(number, file.stamp.size, file.path) for number, file in enumerate(files)]

    def scan(
        self, stretch: Stretch, batch_size: int, skip: int = 0
    ) -> Iterator[dict[Name, Values]]:
        self._check_open()
        return itertools.islice(batches(self._chunks(stretch.number), batch_size), skip, None)

    def _chunks(self, number: int) -> Iterator[Chunk]:
        for chunk in storage.each_mounted(self._streamed.mount, self._stream.chunks(number)):
            self._scanned = progress.compressed_place()
            check_unchanged(self._channel, self._streamed.began, self._stream.files[number])
            yield chunk
        check_unchanged(self._channel, self._streamed.began, self._stream.files[number])

    def covered(self, stretch: Stretch, rows: int) -> int:
        return min(self._scanned, stretch.size)

    def origin(self) -> Any:
        return {
            repr(name): files_origin(head.field, self._stream.files)
            for name, head in self._stream.heads.items()
        }

    def _check_room(self) -> None:
        """Raise CapacityError before loading, if even the compressed bytes would not fit."""
        topology = self._channel.topology
        mine = 0
        if topology.local_rank == 0:
            mine = node_room(topology).free
        free = sum(self._channel.gather(_WHAT, mine))
        with storage.mounted(self._streamed.mount):
            least = self._channel.share(_WHAT, self._stream.least_bytes)
        if least > free:
            raise shared_by_all(
                CapacityError(
                    f"{self._stream.files[0].path}: to give any row at any time, this store must "
                    f"be in memory. It needs over {size_text(least)}, and the job has "
                    f"{size_text(free)} free. {PREPARE}"
                )
            )

    def load(self) -> None:
        self._check_open()
        if self._loaded is not None:
            return
        self._drop_index()
        self._check_room()
        inputs = from_stream(self._channel, self._streamed)
        built = build(self._channel, inputs, PlacementOptions(cache_bytes=self._cache_bytes))
        loaded = StoredRows(self.world, built, self._cache_bytes)
        loaded.stats = self._stats
        self._adopt(loaded.schema)
        self.remote = loaded.remote
        self.block_rows = loaded.block_rows
        self._loaded = loaded

    def _drop_index(self) -> None:
        with self._lock:
            if self._index is not None:
                self._index.close()
            self._index = None

    @contextlib.contextmanager
    def _indexed(self) -> Iterator[StreamIndex]:
        self._check_open()
        with self._lock, progress.reported_to(self._channel), storage.mounted(self._streamed.mount):
            if self._index is None:
                self._index = StreamIndex(self._channel, self._streamed)
                self._adopt(self._index.schema)
            yield self._index

    def __len__(self) -> int:
        if self._loaded is not None:
            return len(self._loaded)
        with self._indexed() as index:
            return index.rows

    def peek(self, indices: Any) -> dict[Name, Values] | None:
        last = _last_of_first(indices)
        if last is None or self._loaded is not None or self._index is not None:
            return None
        self._check_open()
        with contextlib.suppress(DataError):  # types inferred from all rows may still fit
            batch = dict(next(batches(self._chunks(0), last + 1), {}))
            if batch and all(len(rows) > last for rows in batch.values()):
                self._stats.local_samples += np.arange(last + 1)[indices].size
                return {name: rows[indices] for name, rows in batch.items()}
        return None

    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        if self._loaded is not None:
            return self._loaded.take(indices, counted, names)
        with self._indexed() as index:
            self._stats.local_samples += len(indices) * counted
            if names is None:
                names = list(index.schema)
            return {name: index.take(name, indices) for name in names}

    @property
    def ahead_bytes(self) -> int:
        if self._loaded is None:
            return 0
        return self._loaded.ahead_bytes

    def expect(self, indices: Indices, names: Sequence[Name] | None = None) -> int:
        if self._loaded is None:
            return 0
        return self._loaded.expect(indices, names)

    def spans(
        self, name: Name, indices: Indices, starts: Indices, lengths: Indices, counted: bool = True
    ) -> NDArray[Any]:
        if self._loaded is not None:
            return self._loaded.spans(name, indices, starts, lengths, counted)
        return super().spans(name, indices, starts, lengths, counted)

    def lengths(self, name: Name, indices: Indices | None = None) -> Indices:
        if self._loaded is not None:
            return self._loaded.lengths(name, indices)
        if indices is None:
            indices = np.arange(len(self))
        order = indices.argsort()
        lengths = np.empty_like(indices)
        for start, stop in cuts(0, len(order), PIECE_ROWS // 16):
            rows: Any = self.take(indices[order[start:stop]], False, [name])[name]
            lengths[order[start:stop]] = rows.lengths
        return lengths

    def owners(self, indices: Indices) -> Indices:
        if self._loaded is not None:
            return self._loaded.owners(indices)
        return locate(self.shards, indices)[0]

    def tables(self) -> Mapping[Name, NDArray[Any]] | None:
        if self._loaded is None:
            return None
        return self._loaded.tables()

    def arrays(self) -> Mapping[Name, Sequence[NDArray[Any]]] | None:
        if self._loaded is None:
            return None
        return self._loaded.arrays()

    def slots(self, indices: Indices) -> Indices | None:
        if self._loaded is None:
            return None
        return self._loaded.slots(indices)

    def close(self) -> None:
        """Release the memory. Collective if other nodes read it."""
        self._closed = True
        self._drop_index()
        if self._loaded is not None:
            self._loaded.close()
