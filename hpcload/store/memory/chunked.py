"""Fields on disk that are read a chunk at a time, through the node's cache."""

import bisect
import collections
import functools
import itertools
import time
from collections.abc import Collection, Iterable, Iterator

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
from hpcload.store.schema import Indices, Values, raw, runs_of, unchecked_ragged

_PATIENCE = 30.0  # seconds to wait for another's load, before doing it too
_NOTHING = np.empty(0, np.uint8)


def chunk_bounds(parts: Parts) -> Indices:
    """Return the first row of each chunk of a field, and the row count."""
    firsts = [
        first + part.bounds() for part, first in zip(parts.sources, parts.bounds, strict=False)
    ]
    return np.unique(np.concatenate(firsts))


class Chunked(DiskColumn):
    """Its chunks have the numbers from `first` on in `cache`.

    An entry holds the bytes of a chunk's rows, after their offsets if they are ragged.
    """

    def __init__(
        self,
        parts: Parts,
        files: Indices,
        watch: Watch,
        readers: Readers,
        cache: ChunkCache,
        bounds: Indices,
        first: int,
        capacity: int,
        ahead: LoadsAhead | None,
    ) -> None:
        super().__init__(parts, files, watch)
        self._ahead = ahead  # if the files are supplied
        self._mount = ahead.mount if ahead else None
        self._row_bytes = parts.nbytes / max(parts.rows, 1) + 8 * self.form.ragged
        self._readers, self._cache, self._bounds, self._first = readers, cache, bounds, first
        self._starts: list[int] = parts.bounds.tolist()
        self._tiling = parts.sources[0].tiling
        self._width = self.form.width
        self._room = capacity // 2  # chunks that one request may load into the cache

    def take(self, indices: Indices) -> Values:
        if self._mount is not None:
            self._mount.check_process()
        if self._tiling is not None:
            indices = self._tiling.places(indices)
        rows, missing = self._gather(indices)
        if rows is None and len(missing) <= self._room:
            if len(missing) > 1:
                self._begin(missing)
            collections.deque(self._fetch(missing), 0)
            rows, _ = self._gather(indices)
        return self._take_by_chunk(indices) if rows is None else rows

    def lengths(self, indices: Indices) -> Indices | None:
        with storage.mounted(self._mount):
            return super().lengths(indices)

    def expect(self, indices: Indices) -> int:
        if self._ahead is None:
            return 0
        chunks = self._bounds.searchsorted(indices, "right") - 1
        chunks, firsts = np.unique(chunks, return_index=True)
        return self._begin(chunks[firsts.argsort()].tolist())

    def _begin(self, chunks: Iterable[int]) -> int:
        """Have those chunks loaded that nobody has claimed, and return their bytes in the cache.

        More than the cache holds would overwrite each other, so the last may be left for later.
        """
        if self._ahead is None or not self._ahead.is_open:
            return 0
        rows = 0
        unclaimed = (chunk for chunk in chunks if self._cache.claim(self._first + chunk))
        for chunk in itertools.islice(unclaimed, self._room):
            part, _, start, stop = self._place(chunk)
            release = functools.partial(self._cache.release, self._first + chunk)
            try:
                with storage.mounted(self._mount):
                    extents = part.extents(start, stop)
            except Exception:  # it comes again when the rows are taken
                release()
                continue
            self._ahead.begin(extents, functools.partial(self._load, chunk), release)
            rows += stop - start
        return int(rows * self._row_bytes)

    def _gather(self, indices: Indices) -> tuple[Values | None, Collection[int]]:
        """Return rows from the cache, or else None and the chunks that it lacks."""
        form = self.form
        data, rest = self._cache.gather(
            self._bounds, self._first, indices, self._width, form.ragged
        )
        if data is None:
            return None, rest
        values = np.ndarray((rest[-1], *form.shape), form.dtype, data)
        return unchecked_ragged(values, rest) if form.ragged else values, ()

    def _fetch(self, chunks: Collection[int]) -> Iterator[tuple[int, Values | None]]:
        """Yield each chunk once it is in the cache, with its rows if this thread loaded them."""
        deadline = time.monotonic() + _PATIENCE
        while chunks:
            waiting = []
            for chunk in chunks:  # others want the same, so load those that nobody is loading
                if self._first + chunk in self._cache:
                    yield chunk, None
                elif self._cache.claim(self._first + chunk) or time.monotonic() > deadline:
                    yield chunk, self._load(chunk)
                else:
                    waiting.append(chunk)
            if len(waiting) == len(chunks):
                time.sleep(1e-4 if self._ahead is None else 1e-3)
            else:
                deadline = time.monotonic() + _PATIENCE
            chunks = waiting

    def _take_by_chunk(self, indices: Indices) -> Values:
        """Take rows as their chunks come, since the cache may not hold them all at once."""
        places, found = dict(runs_of(self._bounds.searchsorted(indices, "right") - 1)), []
        for chunk, loaded in self._fetch(places):
            some = indices[places[chunk]]
            if loaded is not None or (rows := self._gather(some)[0]) is None:
                loaded = self._load(chunk) if loaded is None else loaded
                rows = self.form.select(loaded, some - self._bounds[chunk])
            found.append((places[chunk], rows))
        return self.form.merge(found, len(indices))

    def _place(self, chunk: int) -> tuple[Source, int, int, int]:
        """Return a chunk's part, that part's number in the watch, and its rows there."""
        start, stop = self._bounds[chunk : chunk + 2].tolist()
        k = bisect.bisect(self._starts, start) - 1  # searchsorted would give up the GIL
        first = self._starts[k]
        return self.parts.sources[k], self._files[k], start - first, stop - first

    def _load(self, chunk: int) -> Values:
        part, file, start, stop = self._place(chunk)
        try:
            self._watch.check_if_due(file)  # what is cached is still right
            with storage.mounted(self._mount):
                rows = self._readers.read(part, file, start, stop)
            if len(rows) != stop - start:
                raise DataError(f"rows {start:,} to {stop - 1:,} are no longer all there.")
            values, offsets = rows, _NOTHING
            if isinstance(rows, Ragged):
                values, offsets = rows.values, raw(rows.offsets)
            data = raw(np.ascontiguousarray(values, self.form.dtype))
            self._cache.write(self._first + chunk, offsets, data)
            return rows
        except Exception:
            self._watch.check(file)  # a change is the likeliest cause
            with blame(part.path, self.parts.name):
                raise
        finally:
            self._cache.release(self._first + chunk)
