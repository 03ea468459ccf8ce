"""Read a byte range from its source, through the node's disk cache if there is one.

`Supply` calls it, on its prefetch threads or on a reader's own.
"""

import os
import threading

import cachetools
import numpy as np

from hpcload.errors import DataError
from hpcload.store.storage import urls
from hpcload.store.storage.disk_cache import DiskCache, name_of
from hpcload.store.storage.requests import MOST_WITHOUT_RANGES, Requests
from hpcload.store.storage.versions import Extent, Version, changed, local_mark, local_stamp

_NAMES = 4096
_MOST_GAPS = 4  # that are asked for one by one


def _buffer(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


class Fetcher:
    """Thread-safe. Each call blocks until its bytes are there."""

    def __init__(self, requests: Requests, cache: DiskCache | None) -> None:
        self._requests = requests
        self._cache = cache
        self._names = cachetools.LRUCache[Version, str](_NAMES)
        self._wholes = cachetools.LRUCache[Version, memoryview](2 * MOST_WITHOUT_RANGES, len)
        self._lock = threading.Lock()
        self._whole_lock = threading.Lock()

    def after_fork(self) -> None:
        """Replace what a thread of the parent may have been using."""
        self._names = cachetools.LRUCache[Version, str](_NAMES)
        self._lock = threading.Lock()

    def name(self, version: Version) -> str:
        """Return what a version is called in the cache."""
        with self._lock:
            name = self._names.get(version)
        if name is None:
            name = name_of(f"{self._identity(version)} {version.size} {version.mark}")
            with self._lock:
                self._names[version] = name
        return name

    def _identity(self, version: Version) -> str:
        if urls.is_url(version.path):
            return self._requests.identity(version.path)
        # Between jobs, a file may get other contents with the same size, time and inode.
        return f"{version.path} {self._status(version, version.path).st_ctime_ns}"

    def _status(self, version: Version, file: str | int) -> os.stat_result:
        """Return the status of a local file, if it is still that version."""
        try:
            status = os.stat(file)
        except FileNotFoundError:
            raise changed(version.path, "has been deleted") from None
        if (status.st_size, local_mark(local_stamp(status))) == (version.size, version.mark):
            return status
        if self._cache is None:
            raise changed(version.path)
        self._cache.end_era()
        raise DataError(
            f"{version.path} has changed since it was indexed, or differs between the nodes. With "
            "cache_dir, all nodes must see the same files. The next start indexes them anew."
        )

    def _read_local(self, extent: Extent) -> memoryview:
        version = extent.version
        out = _buffer(extent.stop - extent.start)
        try:
            with open(version.path, "rb") as file:
                file.seek(extent.start)
                count = file.readinto(out)
                self._status(version, file.fileno())
        except FileNotFoundError:
            raise changed(version.path, "has been deleted") from None
        if count != len(out):
            raise changed(version.path, "has been truncated")
        return out

    def uncached(self, extent: Extent) -> memoryview:
        """Return any bytes, from their source."""
        if not urls.is_url(extent.version.path):
            return self._read_local(extent)
        if self._requests.needs_whole(extent.version.path):
            with self._whole_lock:  # or each of its extents would ask for all of it
                if extent.version not in self._wholes:
                    self._wholes[extent.version] = self._requests.read(extent)[1]
                return _copied(self._wholes[extent.version][extent.start : extent.stop])
        start, data = self._requests.read(extent)
        if len(data) == extent.stop - extent.start:
            return data
        with self._whole_lock:
            self._wholes[extent.version] = data
        return _copied(data[extent.start - start : extent.stop - start])

    def pages(self, extent: Extent) -> memoryview:
        """Return an extent of whole pages, and add what was missing to the disk cache."""
        if self._cache is None:
            return self.uncached(extent)
        version, start, stop = extent
        name = self.name(version)
        out = _buffer(stop - start)
        gaps = self._cache.read(name, version.size, start, out)
        if len(gaps) > _MOST_GAPS:
            gaps = [(gaps[0][0], gaps[-1][1])]
        for low, high in gaps:
            data = self.uncached(Extent(version, low, high))
            self._cache.write(name, version.size, low, data)
            if len(data) == len(out):
                return data
            out[low - start : high - start] = data
        return out


def _copied(data: memoryview) -> memoryview:
    return memoryview(bytes(data))
