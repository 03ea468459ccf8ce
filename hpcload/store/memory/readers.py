"""A pool of open files, from which `Chunked` reads chunks on any thread."""

import contextlib
import os
import resource
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from hpcload.store import storage
from hpcload.store.formats import crashes
from hpcload.store.formats.source import Source
from hpcload.store.memory.watch import Watch
from hpcload.store.schema import Values
from hpcload.store.storage import PathKind
from hpcload.store.storage.threads import in_library

_MOST_OPEN = 256  # files: each holds its library's metadata in memory


class _Open(NamedTuple):
    closer: contextlib.ExitStack
    handle: Any
    fd: int  # of the same file, whose stamp it gives with no look-up of a name


def _close(idle: LRUCache[Source, list[_Open]], lock: threading.Lock) -> None:
    with lock:
        files = [each for _ in range(len(idle)) for each in idle.popitem()[1]]
    for each in files:
        each.closer.close()


class Readers:
    """Each handle is used by one thread at a time. The least recently used is closed first."""

    def __init__(self, watch: Watch) -> None:
        self.chunks_read = 0
        self._watch = watch
        self._begin_pool()

    def _begin_pool(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        most = min(descriptors // 2, _MOST_OPEN)
        self._idle: LRUCache[Source, list[_Open]] = LRUCache(most, len)
        self._closing = weakref.finalize(self, _close, self._idle, self._lock)

    @in_library()
    def read(self, part: Source, file: int, chunks: Sequence[tuple[int, int]]) -> list[Values]:
        """Do as `Source.read_chunks` does, and check that file number `file` has not changed."""
        opened = self._borrow(part, len(chunks))
        if opened is None:
            opened = crashes.reading(part.path, self._open, part, file)
        try:
            rows = crashes.reading(part.path, part.read_chunks, opened.handle, chunks)
            self._watch.note_read(file)
            self._watch.check(file, None if part.reopens else opened.fd)
        except BaseException:
            opened.closer.close()
            raise
        self._keep(part, opened)
        return rows

    def _open(self, part: Source, file: int) -> _Open:
        with contextlib.ExitStack() as closer:
            handle = closer.enter_context(part.open())
            if storage.kind_of(part.path, part.stamp) is not PathKind.FILE:  # so no descriptor
                return _Open(closer.pop_all(), handle, -1)
            # Second, so that if this is still the file that was described, the first is too.
            fd = closer.enter_context(storage.open_unbuffered(part.path)).fileno()
            self._watch.check(file, fd)
            return _Open(closer.pop_all(), handle, fd)

    def _borrow(self, part: Source, chunks: int) -> _Open | None:
        # After a fork the handles share their file positions with the parent's, and a thread that
        # no longer exists may hold the lock.
        if self._pid != os.getpid():
            self._begin_pool()
        with self._lock:
            self.chunks_read += chunks
            spare = self._idle.pop(part, [])
            if len(spare) > 1:
                self._idle[part] = spare[1:]
        if spare:
            return spare[0]
        return None

    def _keep(self, part: Source, opened: _Open) -> None:
        """Return a handle to the pool, and close those for which there is no more room."""
        surplus: list[_Open] = []
        with self._lock:
            spare = [opened, *self._idle.pop(part, [])]
            while self._idle and self._idle.currsize + len(spare) > self._idle.maxsize:
                surplus += self._idle.popitem()[1]
            if len(spare) > self._idle.maxsize:
                surplus.append(spare.pop())
            if not self._closing.alive:  # HDF5 crashes on a file object that outlives Python
                surplus += spare
            elif spare:
                self._idle[part] = spare
        for each in surplus:
            each.closer.close()
