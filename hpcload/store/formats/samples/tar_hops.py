"""Read the headers of a remote tar without its contents.

Each header tells where the next lies, so one walk would take a round trip a member. Many walks go
side by side instead, each from a header that a probe has found. They only guess which bytes the
real scan will ask for: one that begins within a member's contents wastes requests, and no more.
"""

import bisect
from typing import IO, cast

from hpcload.store import storage
from hpcload.store.formats.samples.tar_headers import following
from hpcload.store.storage import Extent, Version
from hpcload.store.storage.supplied_files import StreamedFile, SuppliedFile

_BLOCK = 512
_FIRST_WINDOW = 4096  # bytes read at a header, for the small members that come with it
_LAST_WINDOW = 1 << 14
_TRIAL_HOPS = 4
# Bytes of a mean hop, below which all is read in order. A request costs more than so many bytes.
_WORTH_HOPPING = 1 << 16
_HOPS_A_WALK = 32
_WALKS = 128
_RUN_BYTES = 1 << 20
_MOST_PROBED = 1 << 20  # bytes. Larger members are passed faster by hops alone


class _Hopping(SuppliedFile):
    """A file for `tar_headers.members` to scan, which prefetches headers. Not thread-safe."""

    def __init__(self, version: Version, in_order: SuppliedFile) -> None:
        super().__init__(version)
        self._in_order = in_order
        self._window = _FIRST_WINDOW
        self._pieces: dict[int, bytes] = {}  # the bytes fetched at each header, by position
        self._places: list[int] = []  # those positions, sorted
        self._streams_until = 0  # up to here, members are so small that all is read in order
        self._run = memoryview(b"")  # the latest bytes that were read in order
        self._run_at = 0

    def _held(self, start: int, stop: int) -> bytes | None:
        k = bisect.bisect(self._places, start)
        for at in self._places[max(k - 2, 0) : k]:
            if stop <= at + len(self._pieces[at]):
                return self._pieces[at][start - at : stop - at]
        return None

    def read(self, size: int | None = -1) -> bytes:
        at = self.tell() - self._run_at
        if size is not None and 0 <= at <= at + size <= len(self._run):
            self._place += size  # small members make this the scan's main cost
            return bytes(self._run[at : at + size])
        return super().read(size)

    def view(self, extent: Extent) -> memoryview:
        _, start, stop = extent
        data = self._held(start, stop)
        is_header = stop - start == _BLOCK and not start % _BLOCK
        if data is None and is_header and start >= max([self._streams_until, *self._places[-1:]]):
            self._explore(start)
            data = self._held(start, stop)
        if data is None:
            self._in_order.seek(start)
            if start < self._streams_until:
                self._run_at = start
                self._run = self._in_order.read_buffer(max(stop - start, _RUN_BYTES))
                return self._run[: stop - start]
            data = self._in_order.read(stop - start)
        return memoryview(data)

    def _fetch(self, places: list[int], size: int) -> list[bytes]:
        extents = [Extent(self.version, at, min(at + size, self.version.size)) for at in places]
        return [bytes(each) for each in storage.uncached(extents)]

    def _pass(self, at: int, data: bytes) -> int | None:
        """Keep the bytes at a header, and return the next header that needs a request, if any."""
        self._pieces[at] = data
        place = at
        # A header is of use only with the block after it, which has a label or a long name.
        while place + 2 * _BLOCK <= at + len(data):
            after = following(data[place - at : place - at + _BLOCK], place)
            if after is None:
                return None
            place = after
        if place == at or place >= self.version.size:
            return None
        if place - at < _LAST_WINDOW and place - at < 2 * self._window:
            self._window = min(self._window + _FIRST_WINDOW // 2, _LAST_WINDOW)
        return place

    def _explore(self, start: int) -> None:
        """Fetch the headers of a stretch, unless its members are too small to skip."""
        self._pieces.clear()
        place: int | None = start
        for _ in range(_TRIAL_HOPS):
            if place is not None:
                place = self._pass(place, self._fetch([place], self._window)[0])
        if place is not None:
            hop = (place - start) // _TRIAL_HOPS // _BLOCK * _BLOCK
            if hop < _WORTH_HOPPING:
                self._streams_until = max(8 * start, start + _RUN_BYTES)
            else:
                self._walk(place, hop)
        self._places = sorted(self._pieces)

    def _walk(self, start: int, hop: int) -> None:
        """Probe for headers at even distances, and follow the chain from each, all at once."""
        length = _HOPS_A_WALK * hop
        end = min(start + _WALKS * length, self.version.size)
        probes = list(range(start + length, end - length // 2, length))
        if hop > _MOST_PROBED:
            probes = []
        firsts = [start]
        for at, data in zip(probes, self._fetch(probes, 3 * hop // 2), strict=True):
            found = _first_header(data)
            if found is not None:
                firsts.append(at + found)
        walks = dict(zip(firsts, [*firsts[1:], end], strict=True))  # each one's place, and its end
        while walks:
            windows = self._fetch(list(walks), self._window)
            going = {}
            for (at, stop), data in zip(walks.items(), windows, strict=True):
                place = self._pass(at, data)
                if place is not None and place < stop:
                    going[place] = stop
            walks = going

    def close(self) -> None:
        self._in_order.close()
        super().close()


def _first_header(data: bytes) -> int | None:
    for at in range(0, len(data) - _BLOCK + 1, _BLOCK):
        if data[at + 257 : at + 262] == b"ustar" and following(data[at : at + _BLOCK], at):
            return at
    return None


def open_headers(path: str) -> IO[bytes]:
    """Open a remote tar that is not compressed, for a scan of its headers."""
    version = storage.whole(path).version
    return cast(IO[bytes], _Hopping(version, StreamedFile(version, storage.mount().supply)))
