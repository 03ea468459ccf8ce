"""Spans of local files, copied from their mappings."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.limits import address_space, most_mappings
from hpcload.kernels.file_maps import FileMaps, maps_in_use
from hpcload.store import storage
from hpcload.store.formats.source import blame
from hpcload.store.memory.unmapped import Unmapped
from hpcload.store.memory.watch import Watch
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices, cuts

_AT_ONCE = 4096  # files mapped for one copy, once no more can be kept


@functools.cache
def _most_maps() -> int:
    """Half of the kernel's limit, since libraries and malloc need mappings too."""
    return most_mappings() // 2


class Maps:
    """A store's files, each mapped when it is first read."""

    ahead_bytes = 0

    def __init__(self, watch: Watch) -> None:
        self._watch, self._kept = watch, FileMaps(len(watch.paths))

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

    def expect(self, files: Indices, starts: Indices, lengths: Indices) -> int:
        """Begin to bring in spans, and return the bytes. Any thread may call it."""
        return 0

    def read(self, files: Indices, starts: Indices, lengths: Indices) -> NDArray[np.uint8]:
        """Return spans of files, end to end."""
        out, new = np.empty(lengths.sum(), np.uint8), self._kept.unmapped(files)
        if not new or maps_in_use() + len(new) <= _most_maps():
            self._add(self._kept, new)
            self._copy(self._kept, files, starts, lengths, out)
            return out
        places = offsets_of(lengths)
        for first, last in cuts(0, len(files), _AT_ONCE):
            maps, some = FileMaps(len(self._watch.paths)), slice(first, last)
            self._add(maps, maps.unmapped(files[some]))
            self._copy(maps, files[some], starts[some], lengths[some], out[places[first] :])
        return out

    def _copy(self, maps: FileMaps, files: Indices, *spans: Any) -> None:
        file = maps.copy(files, *spans)
        self._watch.note_read(files)
        if file is not None:
            self._watch.check(file)
            raise self._watch.changed(file, "has changed, or its disk has failed,")


SpanReader = Maps | Unmapped


def span_reader(watch: Watch) -> SpanReader:
    """Map the files, unless they would take the address space that training needs."""
    space = address_space()
    if space is not None and watch.stamps[:, 0].sum() > space.free // 4:
        return Unmapped(watch)
    return Maps(watch)
