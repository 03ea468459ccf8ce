"""Spans of files that come through a mount: objects, or files that cache_dir stages."""

import numpy as np
from numpy.typing import NDArray

from hpcload.store import storage
from hpcload.store.formats.source import blame
from hpcload.store.memory.watch import Watch
from hpcload.store.schema import Indices
from hpcload.store.storage import Extent, Mount, Stamp, Version
from hpcload.store.storage.supply import AHEAD_BYTES, cost_of


class SuppliedSpans:
    """A `SpanReader` that asks the mount for byte ranges."""

    ahead_bytes = AHEAD_BYTES

    def __init__(self, watch: Watch, mount: Mount) -> None:
        self._watch = watch
        self._mount = mount
        self._versions: list[Version | None] = [None] * len(watch.paths)

    def _version(self, file: int) -> Version:
        stamp = Stamp(*self._watch.stamps[file].tolist())
        version = storage.version_of(self._watch.paths[file], stamp)
        self._versions[file] = version
        return version

    def _extents(self, files: Indices, starts: Indices, lengths: Indices) -> list[Extent]:
        """Return the spans as extents, with adjacent ones merged."""
        stops = starts + lengths
        begins = np.ones(len(files), bool)
        begins[1:] = (files[1:] != files[:-1]) | (starts[1:] != stops[:-1])
        versions = [self._versions[file] or self._version(file) for file in files[begins].tolist()]
        ends = np.roll(begins, -1)
        return list(map(Extent, versions, starts[begins].tolist(), stops[ends].tolist()))

    def expect(self, files: Indices, starts: Indices, lengths: Indices) -> int:
        """Start to fetch spans, and return their bytes."""
        extents = self._extents(files, starts, lengths)
        self._mount.supply.expect(extents)
        return cost_of(extents)

    def read(self, files: Indices, starts: Indices, lengths: Indices) -> NDArray[np.uint8]:
        """Return spans of files, end to end."""
        self._mount.check_process()
        out = np.empty(lengths.sum(), np.uint8)
        try:
            self._mount.supply.read_into(self._extents(files, starts, lengths), out.data)
        except (OSError, EOFError):
            with blame(self._watch.paths[files[0]]):
                raise
        self._watch.note_read(files)
        return out
