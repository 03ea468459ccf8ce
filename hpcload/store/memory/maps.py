"""Read byte spans of local files through `mmap`. Also the protocol of all span readers."""

import functools
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.limits import address_space, most_mappings
from hpcload.kernels.file_maps import FileMaps, disk_reads, maps_in_use, total
from hpcload.store import storage
from hpcload.store.formats.source import blame
from hpcload.store.memory.coldness import Coldness
from hpcload.store.memory.unmapped import Unmapped
from hpcload.store.memory.watch import Watch
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices, cuts

_AT_ONCE = 4096  # files mapped for a single copy, once the process can keep no more mappings


@functools.cache
def _most_maps() -> int:
    """Half of the kernel's limit, since libraries and malloc need mappings too."""
    return most_mappings() // 2


class Maps:
    """A `SpanReader` that maps each file when it is first read."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._kept = FileMaps(len(watch.paths))
        self._coldness = Coldness()

    @property
    def ahead_bytes(self) -> int:
        """How much is worth prefetching: nothing, while the files are in the page cache."""
        return self._coldness.ahead_bytes

    def _add(self, maps: FileMaps, files: set[int]) -> None:
        for file in files:
            try:
                with storage.open_unbuffered(self._watch.paths[file]) as opened:
                    self._watch.check(file, opened.fileno())
                    maps.add(file, opened.fileno(), self._watch.stamps[file, 0])
            except OSError:
                self._watch.check(file)
                with blame(self._watch.paths[file]):
                    raise

    def _mapped(self, files: Indices) -> Iterator[tuple[FileMaps, slice]]:
        """Yield mappings, each with the slice of `files` that it covers."""
        new = self._kept.unmapped(files)
        if not new or maps_in_use() + len(new) <= _most_maps():
            self._add(self._kept, new)
            yield self._kept, slice(0, len(files))
            return
        for first, last in cuts(0, len(files), _AT_ONCE):
            maps = FileMaps(len(self._watch.paths))
            self._add(maps, maps.unmapped(files[first:last]))
            yield maps, slice(first, last)

    def expect(self, files: Indices, starts: Indices, lengths: Indices) -> int:
        """Ask the kernel to read the spans' pages, and return their bytes."""
        runs, nbytes = self._coldness.wanted(files, starts, lengths)
        before = disk_reads()
        for maps, some in self._mapped(runs[0]):
            maps.will_need(*runs[:, some])
        self._coldness.note(before)
        return nbytes

    def read(self, files: Indices, starts: Indices, lengths: Indices) -> NDArray[np.uint8]:
        """Return spans of files, end to end."""
        out = np.empty(total(lengths), np.uint8)
        if not self._kept.unmapped(files):
            self._copy(self._kept, files, starts, lengths, out)
            return out
        places = offsets_of(lengths)
        for maps, some in self._mapped(files):
            self._copy(maps, files[some], starts[some], lengths[some], out[places[some.start] :])
        return out

    def _copy(
        self,
        maps: FileMaps,
        files: Indices,
        starts: Indices,
        lengths: Indices,
        out: NDArray[np.uint8],
    ) -> None:
        before = disk_reads()
        if self._coldness.advises:
            maps.will_need(*self._coldness.wanted(files, starts, lengths)[0])
        faulted = maps.copy(files, starts, lengths, out)  # the file that gave SIGBUS, if any
        self._coldness.note(before)
        self._watch.note_read(files)
        if faulted is not None:
            self._watch.check(faulted)
            raise self._watch.changed(faulted, "has changed, or its disk has failed,")


class SpanReader(Protocol):
    """Reads byte spans of a store's files, which are given by their numbers in its `Watch`.

    The `DiskColumn`s of uncompressed files call it for each batch, on the training loop's thread
    and on prefetch threads at once, so it must be thread-safe.
    """

    @property
    def ahead_bytes(self) -> int:
        """As `Rows.ahead_bytes`."""

    def expect(self, files: Indices, starts: Indices, lengths: Indices) -> int:
        """Start to prefetch spans, without waiting, and return their bytes."""

    def read(self, files: Indices, starts: Indices, lengths: Indices) -> NDArray[np.uint8]:
        """Return spans, end to end. Raises DataError if a file has changed or cannot be read."""


def span_reader(watch: Watch) -> SpanReader:
    """Return a reader of local files: by `mmap`, unless `ulimit -v` leaves too little room."""
    space = address_space()
    if space is not None and watch.stamps[:, 0].sum() > space.free // 4:
        return Unmapped(watch)
    return Maps(watch)
