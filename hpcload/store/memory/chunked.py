"""Fields on disk that are decoded a chunk at a time, through the node's cache.

A thread *claims* a chunk before it loads it, so that no other thread or rank of the node does the
same work. The claim ends when the chunk is in the cache, or when the load has failed.
"""

import bisect
import functools
import itertools
import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from hpcload.errors import DataError
from hpcload.kernels.chunk_cache import ChunkCache
from hpcload.store import storage
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.source import Source, blame
from hpcload.store.memory.direct import DiskColumn
from hpcload.store.memory.loads_ahead import LoadsAhead
from hpcload.store.memory.readers import Readers
from hpcload.store.memory.watch import Watch
from hpcload.store.ragged import Ragged
from hpcload.store.schema import Indices, Values, raw, runs_of, unchecked_ragged, without_repeats
from hpcload.store.storage import Mount

_PATIENCE = 30.0  # seconds to wait for another thread's load, before doing it too
_POLL_SECONDS = 1e-4
_POLL_SECONDS_AHEAD = 1e-3  # while decoders are at work, from which each poll takes the GIL
# Small chunks of a local file are decoded in groups, since each call costs Python and the GIL.
_GROUP_BYTES = 1 << 20
_GROUP_CHUNKS = 64
_NO_OFFSETS = np.empty(0, np.uint8)


def chunk_bounds(parts: Parts) -> Indices:
    """Return the first row of each chunk of a field, and the row count."""
    sources = zip(parts.sources, parts.bounds, strict=False)
    return np.unique(np.concatenate([first + source.bounds() for source, first in sources]))


class ChunkAccess(NamedTuple):
    """What the chunked fields of a store share."""

    readers: Readers
    cache: ChunkCache
    capacity: int  # about how many chunks of each field the cache holds
    loads: LoadsAhead


class _Chunk(NamedTuple):
    """Where a chunk lies."""

    number: int  # among those of its field
    source: Source
    file: int  # the source's number in the watch
    start: int  # its rows in that source
    stop: int


class Chunked(DiskColumn):
    """Chunk k has the rows from `bounds[k]` on, and the number `first + k` in the cache.

    An entry of the cache holds the bytes of a chunk's rows, after their offsets if they are ragged.
    `mount` supplies the files, if they are not local.
    """

    def __init__(
        self,
        parts: Parts,
        files: Indices,
        watch: Watch,
        access: ChunkAccess,
        bounds: Indices,
        first: int,
        mount: Mount | None,
    ) -> None:
        super().__init__(parts, files, watch)
        self._readers = access.readers
        self._cache = access.cache
        self._loads = access.loads
        self._most_at_once = access.capacity // 2  # more chunks could evict each other
        self._bounds = bounds
        self._first = first
        self._mount = mount
        self._source_starts: list[int] = parts.bounds.tolist()
        self._tiling = parts.sources[0].tiling
        self._width = self.form.width
        self._row_bytes = parts.nbytes / max(parts.rows, 1) + 8 * self.form.ragged
        self._group_size = 1  # a supplied chunk is decoded as soon as its own bytes have come
        if mount is None:
            chunk_bytes = max(parts.nbytes // max(len(bounds) - 1, 1), 1)
            self._group_size = min(max(_GROUP_BYTES // chunk_bytes, 1), _GROUP_CHUNKS)
        self.loads_ahead = mount is not None or all(each.decodes_ahead for each in parts.kinds)

    def take(self, indices: Indices) -> Values:
        if self._mount is not None:
            self._mount.check_process()
        if self._tiling is not None:
            indices = self._tiling.places(indices)
        rows, missing = self._gather(indices)
        if rows is None and len(missing) <= self._most_at_once:
            if len(missing) > 1:
                self._begin_loads(missing)
            for _ in self._fetch(missing):
                pass
            rows, _ = self._gather(indices)
        if rows is None:
            return self._take_by_chunk(indices)
        return rows

    def lengths(self, indices: Indices) -> Indices | None:
        with storage.mounted(self._mount):
            return super().lengths(indices)

    def expect(self, indices: Indices) -> int:
        if not self.loads_ahead:
            return 0
        chunks = without_repeats(self._bounds.searchsorted(indices, "right") - 1)
        chunks, first_uses = np.unique(chunks, return_index=True)
        return self._begin_loads(chunks[first_uses.argsort()].tolist())

    def _begin_loads(self, numbers: Iterable[int]) -> int:
        """Have other threads load the chunks that nobody has claimed. Return their bytes."""
        if not self.loads_ahead or not self._loads.is_open:
            return 0
        unclaimed = (number for number in numbers if self._cache.claim(self._first + number))
        chunks = [self._find(number) for number in itertools.islice(unclaimed, self._most_at_once)]
        for group in self._groups(chunks):
            self._begin_load(group)
        return int(sum(chunk.stop - chunk.start for chunk in chunks) * self._row_bytes)

    def _groups(self, chunks: list[_Chunk]) -> list[list[_Chunk]]:
        """Group chunks of one source. A group stands where its first chunk did."""
        groups = []
        open_groups: dict[Source, list[_Chunk]] = {}
        for chunk in chunks:
            group = open_groups.setdefault(chunk.source, [])
            if not group:
                groups.append(group)
            group.append(chunk)
            if len(group) == self._group_size:
                del open_groups[chunk.source]
        return groups

    def _begin_load(self, group: list[_Chunk]) -> None:
        """Hand claimed chunks to the threads."""
        release = functools.partial(self._release, group)
        extents = []
        if self._mount is not None:
            [chunk] = group
            try:
                with storage.mounted(self._mount):
                    extents = chunk.source.extents(chunk.start, chunk.stop)
            except Exception:  # it comes again when the rows are taken
                release()
                return
        self._loads.begin(self._mount, extents, functools.partial(self._load, group), release)

    def _release(self, group: list[_Chunk]) -> None:
        for chunk in group:
            self._cache.release(self._first + chunk.number)

    def _gather(self, indices: Indices) -> tuple[Values | None, Collection[int]]:
        """Return rows from the cache, or else None and the chunks that it lacks."""
        form = self.form
        data, offsets_or_missing = self._cache.gather(
            self._bounds, self._first, indices, self._width, form.ragged
        )
        if data is None:
            return None, offsets_or_missing
        offsets = offsets_or_missing
        values = np.ndarray((offsets[-1], *form.shape), form.dtype, data)
        if form.ragged:
            return unchecked_ragged(values, offsets), ()
        return values, ()

    def _fetch(self, chunks: Collection[int]) -> Iterator[tuple[int, Values | None]]:
        """Yield each chunk once it is in the cache, with its rows if this thread loaded them."""
        pause = _POLL_SECONDS_AHEAD if self.loads_ahead else _POLL_SECONDS
        deadline = time.monotonic() + _PATIENCE
        while chunks:
            claimed_by_others = []
            for chunk in chunks:
                if self._first + chunk in self._cache:
                    yield chunk, None
                elif self._cache.claim(self._first + chunk) or time.monotonic() > deadline:
                    yield chunk, self._load_one(chunk)
                else:
                    claimed_by_others.append(chunk)
            if len(claimed_by_others) == len(chunks):
                time.sleep(pause)
            else:
                deadline = time.monotonic() + _PATIENCE
            chunks = claimed_by_others

    def _take_by_chunk(self, indices: Indices) -> Values:
        """Take rows as their chunks come, since the cache may not hold them all at once."""
        places = dict(runs_of(self._bounds.searchsorted(indices, "right") - 1))
        found = []
        for chunk, loaded in self._fetch(places):
            wanted = indices[places[chunk]]
            found.append((places[chunk], self._rows_of_chunk(chunk, wanted, loaded)))
        return self.form.merge(found, len(indices))

    def _rows_of_chunk(self, chunk: int, indices: Indices, loaded: Values | None) -> Values:
        if loaded is None:
            cached, _ = self._gather(indices)
            if cached is not None:
                return cached
            loaded = self._load_one(chunk)  # it has been evicted already
        return self.form.select(loaded, indices - self._bounds[chunk])

    def _find(self, chunk: int) -> _Chunk:
        start, stop = self._bounds[chunk : chunk + 2].tolist()
        k = bisect.bisect(self._source_starts, start) - 1  # searchsorted would give up the GIL
        first = self._source_starts[k]
        return _Chunk(chunk, self.parts.sources[k], self._files[k], start - first, stop - first)

    def _load_one(self, chunk: int) -> Values:
        [rows] = self._load([self._find(chunk)])
        return rows

    def _load(self, group: list[_Chunk]) -> list[Values]:
        """Decode chunks of one source into the cache, end any claims, and return their rows."""
        source = group[0].source
        file = group[0].file
        try:
            self._watch.check_if_due(file)
            with storage.mounted(self._mount):
                decoded = self._readers.read(source, file, [(c.start, c.stop) for c in group])
            for chunk, rows in zip(group, decoded, strict=True):
                if len(rows) != chunk.stop - chunk.start:
                    raise DataError(
                        f"rows {chunk.start:,} to {chunk.stop - 1:,} are no longer all there."
                    )
                self._store(chunk.number, rows)
            return decoded
        except Exception:
            self._watch.check(file)  # a change is the likeliest cause
            with blame(source.path, self.parts.name):
                raise
        finally:
            self._release(group)

    def _store(self, chunk: int, rows: Values) -> None:
        values = rows
        offsets = _NO_OFFSETS
        if isinstance(rows, Ragged):
            values = rows.values
            offsets = raw(rows.offsets)
        data = raw(np.ascontiguousarray(values, self.form.dtype))
        self._cache.write(self._first + chunk, offsets, data)
