"""Footers and headers that one rank has read to describe a file, and that all ranks then have.

Each `Mount` has one `Headers`. While a store opens, `RangedFile` records its reads here, and the
ranks exchange them by `Mount.news` and `Mount.learn`. So a Parquet footer, for one, is fetched by
one rank only.
"""

import bisect
import threading

import numpy as np
from numpy.typing import NDArray

from hpcload.store.storage.versions import Extent, Version

_LEAST_COST = 400  # bytes of Python's overhead for each header

Header = tuple[Version, int, NDArray[np.uint8]]  # with the place where it begins


def _start(header: Header) -> int:
    return header[1]


class Headers:
    """Thread-safe, but for `learn`. What this rank reads is recorded, up to `room` bytes."""

    def __init__(self) -> None:
        self.room = 0
        self._known: dict[Version, list[Header]] = {}
        self._news: list[Header] = []
        self._lock = threading.Lock()

    def find(self, extent: Extent) -> memoryview | None:
        """Return some bytes, if one header holds them all."""
        known = self._known.get(extent.version, [])
        k = bisect.bisect(known, extent.start, key=_start)
        for _, start, data in known[max(k - 2, 0) : k]:
            if start <= extent.start and extent.stop <= start + len(data):
                return data[extent.start - start : extent.stop - start].data
        return None

    def note(self, extent: Extent, data: memoryview) -> None:
        """Keep what has just been read, if there is room."""
        with self._lock:
            if len(data) + _LEAST_COST <= self.room:
                self.room -= len(data) + _LEAST_COST
                self._news.append((extent.version, extent.start, np.array(data, np.uint8)))

    def news(self) -> list[Header]:
        """Return what has been noted since the last call, for all ranks to `learn`."""
        with self._lock:
            news = self._news
            self._news = []
        return news

    def learn(self, news: list[Header]) -> None:
        """Add what a rank has recorded. No thread may be reading."""
        for header in news:
            version, start, data = header
            if self.find(Extent(version, start, start + len(data))) is None:
                bisect.insort(self._known.setdefault(version, []), header, key=_start)
