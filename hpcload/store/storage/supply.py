"""A process's prefetch buffer of remote bytes. Near ranges are merged, and fetched in parallel.

Each `Mount` has one `Supply`. Readers call `expect` with the ranges that they will need, and later
`read` or `views`, on any thread. Its own thread pool calls the `Fetcher`.
"""

import bisect
import collections
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

from hpcload.store import progress
from hpcload.store.storage import urls
from hpcload.store.storage.disk_cache import PAGE
from hpcload.store.storage.fetcher import Fetcher
from hpcload.store.storage.threads import Threads, wait_for
from hpcload.store.storage.versions import Extent, Version

AHEAD_BYTES = 1 << 27  # that a reader may prefetch, unless it reserves more
_SPENT_BYTES = 1 << 26  # that are kept after they were read, in case they are wanted again
_SEGMENT_BYTES = 400  # of Python's overhead, beside the data
_LARGEST = 1 << 23  # bytes of one request
_REQUESTS = 128  # at once
_IN_FLIGHT = 1 << 26  # bytes: more would only delay those that are needed first
_WASTE = 16  # a gap is read too if what it joins is so many times as large
_HEDGE_SECONDS = 10.0  # that a reader waits for another thread's request, before it makes its own


class _Segment:
    """Whole pages, fetched by one request."""

    __slots__ = ("begun", "data", "ended", "extent", "is_held", "unread")

    def __init__(self, extent: Extent) -> None:
        self.extent = extent
        self.data: memoryview | None = None
        self.unread = 0  # bytes that are expected of it
        self.is_held = True
        self.begun = threading.Lock()  # taken by the thread that fetches it
        self.ended = threading.Lock()  # held until that has succeeded or failed
        self.ended.acquire()

    @property
    def nbytes(self) -> int:
        return self.extent.stop - self.extent.start + _SEGMENT_BYTES


class _Queue:
    """Segments in the order of their last use."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self.segments = collections.OrderedDict[_Segment, None]()

    def put(self, segment: _Segment) -> None:
        if segment in self.segments:
            self.segments.move_to_end(segment)
        else:
            self.segments[segment] = None
            self.nbytes += segment.nbytes

    def discard(self, segment: _Segment) -> None:
        if segment in self.segments:
            del self.segments[segment]
            self.nbytes -= segment.nbytes


def _start(segment: _Segment) -> int:
    return segment.extent.start


def _merged(version: Version, spans: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield whole pages that cover some spans, and the gaps that cost little."""
    spans.sort()
    low = high = -1
    for start, stop in spans:
        start -= start % PAGE
        stop = min(stop + -stop % PAGE, version.size)
        if low >= 0 and (start - high) * _WASTE <= min(high - low, _LARGEST // 2) + stop - start:
            high = max(high, stop)
            continue
        if low >= 0:
            yield low, high
        low = start
        high = stop
    yield low, high


def cost_of(extents: Sequence[Extent]) -> int:
    """Return about how much memory some extents take. Small ones may each need a page."""
    total = sum(stop - start for _, start, stop in extents)
    pages = {(version.path, start // PAGE) for version, start, _ in extents}
    return max(total, len(pages) * PAGE)


_Gathered = tuple[list[Extent], list[Callable[[], None]]]
_gathered = contextvars.ContextVar[_Gathered | None]("gathered", default=None)


class Supply:
    """Thread-safe. `expect` is only a hint: a failed fetch is repeated, and raises, at the read.

    Segments are `_awaited` until their expected bytes have been read, and then `_spent`. Each of
    the two is an LRU queue with a limit of its own.
    """

    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher = fetcher
        self._begin()

    def after_fork(self) -> None:
        """Forget what the parent's threads were fetching, and the locks that they held."""
        self.fetcher.after_fork()
        self._begin()

    def _begin(self) -> None:
        self._threads = Threads("hpcload-fetch", _REQUESTS, _IN_FLIGHT)
        self._urgent = Threads("hpcload-fetch", _REQUESTS)
        self._lock = threading.RLock()  # garbage collection may close a store at any moment
        self._segments: dict[Version, list[_Segment]] = {}  # in order, and disjoint
        self._awaited = _Queue(3 * AHEAD_BYTES)
        self._spent = _Queue(_SPENT_BYTES)

    def reserve(self, ahead_bytes: int) -> None:
        """Make room for a reader that expects more than usual."""
        self._awaited.limit = max(self._awaited.limit, 3 * ahead_bytes)

    def clear(self) -> None:
        """Drop all bytes, and cancel the requests that have not begun."""
        with self._lock:
            for segment in [*self._awaited.segments, *self._spent.segments]:
                self._drop(segment)

    def _drop(self, segment: _Segment) -> None:
        self._awaited.discard(segment)
        self._spent.discard(segment)
        if not segment.is_held:  # a `clear` from garbage collection came in between
            return
        segment.is_held = False
        held = self._segments[segment.extent.version]
        del held[bisect.bisect_left(held, segment.extent.start, key=_start)]
        if not held:
            del self._segments[segment.extent.version]

    def _trim(self) -> None:
        for queue in self._awaited, self._spent:
            while queue.nbytes > queue.limit:
                self._drop(next(iter(queue.segments)))

    def _cover(self, extent: Extent) -> list[_Segment] | None:
        """Return the segments that hold an extent, or None if some of it is in none."""
        version, start, stop = extent
        held = self._segments.get(version, ())
        k = bisect.bisect(held, start, key=_start) - 1
        found = []
        while start < stop:
            if not 0 <= k < len(held) or not held[k].extent.start <= start < held[k].extent.stop:
                return None
            found.append(held[k])
            start = held[k].extent.stop
            k += 1
        return found

    def _add(self, version: Version, start: int, stop: int) -> Iterator[_Segment]:
        """Make segments of the pages that have none."""
        held = self._segments.setdefault(version, [])
        k = bisect.bisect(held, start, key=_start)
        if k:
            start = max(start, held[k - 1].extent.stop)
        while start < stop:
            following = held[k].extent.start if k < len(held) else stop
            if start < following:
                end = min(following, stop, start + _LARGEST)
                held.insert(k, _Segment(Extent(version, start, end)))
                self._awaited.put(held[k])
                yield held[k]
            start = held[k].extent.stop
            k += 1

    def _plan(self, extents: Sequence[Extent]) -> tuple[list[list[_Segment]], list[_Segment]]:
        """Return the segments of each extent, and those that are new, in order of need."""
        covers = [self._cover(extent) for extent in extents]
        lacking = collections.defaultdict(list)
        for extent, cover in zip(extents, covers, strict=True):
            if cover is None:
                if extent.start < 0 or extent.stop > extent.version.size:
                    raise EOFError(f"{extent.version.path} ends before byte {extent.stop:,}")
                lacking[extent.version].append((extent.start, extent.stop))
        new: set[_Segment] = set()
        for version, spans in lacking.items():
            for start, stop in _merged(version, spans):
                new.update(self._add(version, start, stop))
        found = [
            cover or self._cover(each) or [] for each, cover in zip(extents, covers, strict=True)
        ]
        if not new:
            return found, []
        in_order = dict.fromkeys(each for cover in found for each in cover if each in new)
        for segment in new.difference(in_order):  # it lies wholly in a gap
            self._drop(segment)
        return found, list(in_order)

    def _submit(self, segments: Iterable[_Segment]) -> None:
        for segment in segments:
            self._threads.submit(functools.partial(self._fetch_ahead, segment), segment.nbytes)

    def _fetch_ahead(self, segment: _Segment) -> None:
        if segment.is_held and segment.begun.acquire(blocking=False):
            with contextlib.suppress(Exception):  # its reader fetches again, and raises it
                self._fill(segment, self.fetcher.pages)

    def _fill(self, segment: _Segment, fetch: Callable[[Extent], memoryview]) -> None:
        try:
            segment.data = fetch(segment.extent)
        finally:
            segment.ended.release()

    def _fetch_now(self, extent: Extent) -> memoryview:
        """Fetch and wait. A daemon thread waits where it can be interrupted if the process ends."""
        if not (threading.current_thread().daemon and urls.is_url(extent.version.path)):
            return self.fetcher.pages(extent)
        ended = threading.Lock()
        ended.acquire()
        future = self._urgent.begin(self.fetcher.pages, extent)
        future.add_done_callback(lambda _: ended.release())
        wait_for(ended)
        return future.result()

    def _wait(self, segment: _Segment) -> memoryview:
        if segment.begun.acquire(blocking=False):
            self._fill(segment, self._fetch_now)
        else:
            wait_for(segment.ended, _HEDGE_SECONDS)
        if segment.data is None:
            segment.data = self._fetch_now(segment.extent)
        progress.beat()
        return segment.data

    def expect(self, extents: Iterable[Extent], then: Callable[[], None] | None = None) -> None:
        """Start to fetch bytes that will each be read once. Call `then` once they are requested."""
        wanted = [each for each in extents if 0 <= each.start < each.stop <= each.version.size]
        gathered = _gathered.get()
        if gathered is not None:
            held_back, callbacks = gathered
            held_back.extend(wanted)
            if then is not None:
                callbacks.append(then)
            return
        with self._lock:
            covers, new = self._plan(wanted)
            for (_, start, stop), cover in zip(wanted, covers, strict=True):
                for segment in cover:
                    segment.unread += min(stop, segment.extent.stop) - max(start, _start(segment))
                    self._spent.discard(segment)
                    self._awaited.put(segment)
            self._trim()
        self._submit(new)
        if then is not None:
            then()

    def expect_lacking(self, extents: Iterable[Extent]) -> None:
        """Expect those extents that nobody has expected yet."""
        with self._lock:
            lacking = [extent for extent in extents if self._cover(extent) is None]
        if lacking:
            self.expect(lacking)

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """Defer this thread's `expect` calls to the end of a block, so that ranges are merged."""
        extents: list[Extent] = []
        callbacks: list[Callable[[], None]] = []
        token = _gathered.set((extents, callbacks))
        try:
            yield
        finally:
            _gathered.reset(token)
            self.expect(extents)
            for then in callbacks:
                then()

    def uncached(self, extents: Sequence[Extent]) -> list[memoryview]:
        """Return exactly some extents, a request each, and keep nothing of them."""
        return self._threads.map(self.fetcher.uncached, extents)

    def has(self, extent: Extent) -> bool:
        """Tell whether some bytes are here, or on their way."""
        with self._lock:
            return self._cover(extent) is not None

    def views(self, extents: Sequence[Extent]) -> Iterator[memoryview]:
        """Yield the bytes of some extents in order, in pieces. All are asked for at once."""
        with self._lock:
            covers, new = self._plan(extents)
            pieces = []
            for (_, start, stop), cover in zip(extents, covers, strict=True):
                for segment in cover:
                    _, first, last = segment.extent
                    low = max(start, first) - first
                    high = min(stop, last) - first
                    pieces.append((segment, low, high))
                    self._note_read(segment, high - low)
        self._submit(new[1:])  # this thread would only wait for the first
        try:
            for segment, low, high in pieces:
                data = segment.data
                if data is None:
                    data = self._wait(segment)
                yield data[low:high]
        finally:
            with self._lock:
                self._trim()

    def _note_read(self, segment: _Segment, nbytes: int) -> None:
        if segment.unread > nbytes:
            segment.unread -= nbytes
            self._awaited.put(segment)
        else:
            segment.unread = 0
            self._awaited.discard(segment)
            self._spent.put(segment)

    def read_into(self, extents: Sequence[Extent], out: memoryview) -> None:
        """Copy some extents end to end."""
        place = 0
        for view in self.views(extents):
            out[place : place + len(view)] = view
            place += len(view)

    def read(self, extent: Extent) -> memoryview:
        """Return an extent, with no copy if one request has brought it."""
        views = list(self.views([extent]))
        if len(views) == 1:
            return views[0]
        return memoryview(b"".join(views))
