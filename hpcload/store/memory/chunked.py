"""Fields on disk that are read a chunk at a time, through the node's cache."""

import collections
import contextlib
import resource
import threading
import time
import weakref
from typing import Any

import numpy as np

from hpcload.errors import DataError
from hpcload.kernels.chunk_cache import ChunkCache
from hpcload.store.memory.direct import DiskColumn
from hpcload.store.memory.watch import Watch
from hpcload.store.ragged import Ragged, offsets_of
from hpcload.store.schema import Indices, Values, raw, runs_of
from hpcload.store.sources.parts import Parts
from hpcload.store.sources.source import Source, blame

_MOST_OPEN = 256  # files: each holds its library's metadata in memory
_PATIENCE = 30.0  # seconds to wait for another's load, before doing it too
_NOTHING = np.empty(0, np.uint8)

Found = list[tuple[Indices, Values]]  # positions in a request, and their rows
_Open = tuple[contextlib.ExitStack, Any]


def chunk_bounds(parts: Parts) -> Indices:
    """Return the first row of each chunk of a field, and the row count."""
    firsts = [
        first + part.bounds() for part, first in zip(parts.sources, parts.bounds, strict=False)
    ]
    return np.unique(np.concatenate(firsts))


def _close(idle: dict[Source, list[_Open]]) -> None:
    while idle:
        for closer, _ in idle.popitem()[1]:
            closer.close()


class Readers:
    """Open files, each lent to one thread at a time; the least recently used is closed first."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self._lock, self.chunks_read = watch, threading.Lock(), 0
        self._idle = collections.OrderedDict[Source, list[_Open]]()
        self._most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, _MOST_OPEN)
        self._count = 0
        weakref.finalize(self, _close, self._idle)

    def read(self, part: Source, file: int, start: int, stop: int) -> Values:
        """Return rows of a part, which is number `file` of the watch."""
        with self._lock:
            spare = self._idle.get(part)
            closer, handle = spare.pop() if spare else (None, None)
            self._count -= closer is not None
            self.chunks_read += 1
        fresh, closer = closer is None, closer or contextlib.ExitStack()
        try:
            if fresh:
                handle = closer.enter_context(part.open())
                self._watch.check(file)  # afterwards, so that it is the same file that is open
            rows = part.read(handle, start, stop)
            if part.reopens:
                self._watch.check(file)
        except BaseException:
            closer.close()
            raise
        self._keep(part, (closer, handle))
        return rows

    def _keep(self, part: Source, opened: _Open) -> None:
        surplus: list[_Open] = []
        with self._lock:
            self._idle.setdefault(part, []).append(opened)
            self._idle.move_to_end(part)
            self._count += 1
            while self._count > self._most:
                surplus += (oldest := self._idle.popitem(last=False)[1])
                self._count -= len(oldest)
        for closer, _ in surplus:
            closer.close()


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
    ) -> None:
        super().__init__(parts, files, watch)
        self._readers, self._cache, self._bounds, self._first = readers, cache, bounds, first
        self._room = capacity // 2  # chunks that one request may load into the cache

    def take(self, indices: Indices) -> Values:
        self._locate(indices)
        form, cache = self.form, self._cache
        where = self._bounds, self._first, indices, form.width, form.ragged
        data, rest = cache.gather(*where)
        if data is None and len(rest) <= self._room:
            for chunk in rest:
                if cache.claim(self._first + chunk):
                    self._load(chunk)
            data, rest = cache.gather(*where)
        if data is None:
            return self._take_by_chunk(indices)
        if not form.ragged:
            return np.ndarray((len(indices), *form.shape), form.dtype, data)
        offsets = rest // max(form.width, 1)
        return Ragged(np.ndarray((offsets[-1], *form.shape), form.dtype, data), offsets)

    def _take_by_chunk(self, indices: Indices) -> Values:
        """Take rows as their chunks come, since the cache may not hold them all at once."""
        chunks = self._bounds.searchsorted(indices, "right") - 1
        rows, todo = indices - self._bounds[chunks], np.arange(len(indices))
        out = None if self.form.ragged else self.form.empty(len(indices))
        found: Found = []
        deadline = time.monotonic() + _PATIENCE
        while len(todo := self._cached(chunks, rows, todo, out, found)):
            waiting = []
            for chunk, chosen in runs_of(chunks[todo]):
                chosen = todo[chosen]
                # Others want the same chunks, so take the next one that nobody is loading.
                if not self._cache.claim(self._first + chunk) and time.monotonic() < deadline:
                    waiting.append(chosen)
                elif out is None:
                    found.append((chosen, self.form.select(self._load(chunk), rows[chosen])))
                else:
                    out[chosen] = self.form.select(self._load(chunk), rows[chosen])
            if not waiting:
                break
            if sum(map(len, waiting)) == len(todo):
                time.sleep(1e-4)
            else:
                deadline = time.monotonic() + _PATIENCE
            todo = np.sort(np.concatenate(waiting))
        return self.form.merge(found, len(indices)) if out is None else out

    def _cached(
        self, chunks: Indices, rows: Indices, todo: Indices, out: Any, found: Found
    ) -> Indices:
        """Take from the cache what it has of `todo`, and return the rest."""
        read, width = self._cache.read, self.form.width
        chunks, rows, count = chunks[todo], rows[todo], len(todo)
        keys = self._first + chunks
        if out is not None:
            return todo[~read(keys, rows * width, np.full(count, width), raw(out), todo * width)]
        spans = np.empty((count, 2), np.int64)
        hits = read(keys, 8 * rows, np.full(count, 16), raw(spans), 16 * np.arange(count))
        lengths = np.where(hits, spans[:, 1] - spans[:, 0], 0)
        starts = 8 * (self._bounds[chunks + 1] - self._bounds[chunks] + 1) + spans[:, 0]
        offsets = offsets_of(lengths)
        data = np.empty(offsets[-1], np.uint8)
        hits &= read(keys, np.where(hits, starts, 0), lengths, data, offsets)
        values = self.form.from_bytes(Ragged(data, offsets))
        if hits.all():
            found.append((todo, values))
        elif hits.any():
            found.append((todo[hits], self.form.select(values, np.flatnonzero(hits))))
        return todo[~hits]

    def _load(self, chunk: int) -> Values:
        k = int(self.parts.bounds.searchsorted(self._bounds[chunk], "right")) - 1
        part, file, before = self.parts.sources[k], self._files[k], self.parts.bounds[k]
        start, stop = int(self._bounds[chunk] - before), int(self._bounds[chunk + 1] - before)
        try:
            rows = self._readers.read(part, file, start, stop)
            if len(rows) != stop - start:
                raise DataError(f"rows {start:,} to {stop - 1:,} are no longer all there.")
            values, offsets = rows, _NOTHING
            if isinstance(rows, Ragged):
                values, offsets = rows.values, raw(rows.offsets * self.form.width)
            data = raw(np.ascontiguousarray(values, self.form.dtype))
            self._cache.write(self._first + chunk, offsets, data)
            return rows
        except Exception:
            self._watch.check(file)  # a change is the likeliest cause
            with blame(part.path, self.parts.name):
                raise
        finally:
            self._cache.release(self._first + chunk)
