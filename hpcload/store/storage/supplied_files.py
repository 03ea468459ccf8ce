"""Seekable file objects that read through the prefetch buffer.

`open_ranges` returns a `RangedFile`, and `open_bytes` a `StreamedFile`, for a URL or a file of a
store with `cache_dir`.
"""

import abc
import io
import os
from typing import Any

from hpcload.store.storage.headers import Headers
from hpcload.store.storage.supply import Supply
from hpcload.store.storage.versions import Extent, Version

_FIRST_WINDOW = 1 << 18
_LAST_WINDOW = 1 << 25


class SuppliedFile(io.RawIOBase):
    """One version of a file. A read gives all that it asks for. For one thread at a time."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self._place = 0

    @abc.abstractmethod
    def view(self, extent: Extent) -> memoryview:
        """Return bytes that lie within the file. Each read calls it, on the reader's thread."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._place

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self._place, os.SEEK_END: self.version.size}[whence]
        if base + offset < 0:
            raise OSError("a seek leads before the start of the file")
        self._place = int(base + offset)
        return self._place

    def read_buffer(self, size: int | None = -1) -> memoryview:
        """Read with no copy. pyarrow looks for this method."""
        start = self._place
        stop = self.version.size
        if size is not None and size >= 0:
            stop = min(start + int(size), stop)
        if stop <= start:
            return memoryview(b"")
        data = self.view(Extent(self.version, start, stop))
        self._place = stop
        return data

    def read(self, size: int | None = -1) -> bytes:
        return bytes(self.read_buffer(size))

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        data = self.read_buffer(len(out))
        out[: len(data)] = data
        return len(data)


class RangedFile(SuppliedFile):
    """Reads only what it is asked for. While a store is opened, that is noted for all ranks."""

    def __init__(self, version: Version, supply: Supply, headers: Headers) -> None:
        super().__init__(version)
        self._supply = supply
        self._headers = headers

    def view(self, extent: Extent) -> memoryview:
        data = self._headers.find(extent)
        if data is None:
            data = self._supply.read(extent)
            if self._headers.room:
                self._headers.note(extent, data)
        return data


class StreamedFile(SuppliedFile):
    """Reads ahead by a growing window, once it reads in order bytes that were not prefetched."""

    def __init__(self, version: Version, supply: Supply) -> None:
        super().__init__(version)
        self._supply = supply
        self._run_start = 0  # of the reads that have gone forward
        self._last_stop = 0
        self._asked = 0  # up to where it has read ahead

    def view(self, extent: Extent) -> memoryview:
        _, start, stop = extent
        if not self._last_stop <= start <= max(self._last_stop + _FIRST_WINDOW, self._asked):
            self._run_start = start
            self._asked = 0
        self._last_stop = stop
        run = start - self._run_start
        if self._asked or (run >= _FIRST_WINDOW // 8 and not self._supply.has(extent)):
            window = min(max(2 * run, _FIRST_WINDOW), _LAST_WINDOW)
            if self._asked < min(stop + window // 2, self.version.size):
                ahead = min(stop + window, self.version.size)
                self._supply.expect([Extent(self.version, max(self._asked, start), ahead)])
                self._asked = ahead
        return self._supply.read(extent)
