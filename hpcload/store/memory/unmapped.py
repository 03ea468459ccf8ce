"""Rows read with `pread`, from files that `ulimit -v` leaves no room to map."""

import contextlib
import os
import resource
import threading
import weakref

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from hpcload.kernels.file_maps import disk_reads, will_need
from hpcload.store import storage
from hpcload.store.formats.source import blame
from hpcload.store.memory.coldness import Coldness
from hpcload.store.memory.watch import Watch
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices, runs_of

_MOST_OPEN = 256


class _Descriptor:
    """An open file, closed once neither the cache nor any thread refers to it."""

    def __init__(self, path: str) -> None:
        file = storage.open_unbuffered(path)
        weakref.finalize(self, file.close)
        self.fd = file.fileno()


class Unmapped:
    """A `SpanReader` that needs no address space, at the cost of a system call a span."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._lock = threading.Lock()
        most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, _MOST_OPEN)
        self._open: LRUCache[int, _Descriptor] = LRUCache(most)
        self._coldness = Coldness()

    @property
    def ahead_bytes(self) -> int:
        """How much is worth prefetching: nothing, while the files are in the page cache."""
        return self._coldness.ahead_bytes

    def _descriptor(self, file: int) -> _Descriptor:
        with self._lock:
            opened = self._open.get(file)
        if opened is None:
            opened = _Descriptor(self._watch.paths[file])
            self._watch.check(file, opened.fd)
            with self._lock:
                self._open[file] = opened
        return opened

    def _fill(self, file: int, opened: _Descriptor, start: int, out: NDArray[np.uint8]) -> None:
        done = 0
        while done < len(out):  # one call gives 2 GiB at most
            count = os.preadv(opened.fd, [out[done:].data], start + done)
            if not count:
                raise self._watch.changed(file, "has been truncated")
            done += count

    def _will_need(self, runs: Indices) -> None:
        for file, chosen in runs_of(runs[0]):
            with contextlib.suppress(OSError):  # `read` will report it
                opened = self._descriptor(file)
                will_need(opened.fd, runs[1][chosen], runs[2][chosen])

    def expect(self, files: Indices, starts: Indices, lengths: Indices) -> int:
        """Ask the kernel to read the spans' pages, and return their bytes."""
        runs, nbytes = self._coldness.wanted(files, starts, lengths)
        before = disk_reads()
        self._will_need(runs)
        self._coldness.note(before)
        return nbytes

    def read(self, files: Indices, starts: Indices, lengths: Indices) -> NDArray[np.uint8]:
        """Return spans of files, end to end."""
        places = offsets_of(lengths)
        out = np.empty(places[-1], np.uint8)
        before = disk_reads()
        if self._coldness.advises:  # so that the disk can work on all spans at once
            self._will_need(self._coldness.wanted(files, starts, lengths)[0])
        for file, chosen in runs_of(files):
            try:
                opened = self._descriptor(file)
                for k in np.arange(len(files))[chosen].tolist():
                    self._fill(file, opened, int(starts[k]), out[places[k] : places[k + 1]])
            except OSError:
                self._watch.check(file)
                with blame(self._watch.paths[file]):
                    raise
        self._coldness.note(before)
        self._watch.note_read(files)
        return out
