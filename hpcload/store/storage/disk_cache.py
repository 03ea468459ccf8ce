"""Pages of files, and indexes, on a node's disk. Its ranks and later jobs share them.

Every page and index has a checksum, which is tested at each read. So nothing is locked or synced
for their sake: what a kill, a second job or the disk has corrupted is a cache miss. No failure of
this disk is an error.

`store.sources.mounting` makes a `DiskCache` for a store with `cache_dir`. The `Fetcher` reads and
writes its pages, and `kept_index` its indexes.
"""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterator

import numpy as np
import xxhash

from hpcload.errors import ArgumentError

PAGE = 1 << 13
_SLAB = 1 << 26  # bytes of a file that one entry covers, and that are evicted together
_SUM = np.dtype("<u8")
_BLOCK = 4096  # that a file system spends at the least
_LAYOUT = "1"  # entries of other layouts are never found, and are evicted in time
_SPARE = 0.9  # of the limit, to which an eviction clears
_FULL_SECONDS = 60.0  # before a full cache is looked at again
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_CLOCK_TICK = 20_000_000  # nanoseconds by which a file's time may lag


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CLOEXEC, 0o600)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


@contextlib.contextmanager
def _locked(path: str, flags: int, kind: int) -> Iterator[int]:
    """Open a file or a folder, and hold a lock of that kind on it."""
    fd = _private(path, flags)
    try:
        fcntl.flock(fd, kind)
        try:
            yield fd
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # a child that was just forked has the descriptor too
    finally:
        os.close(fd)


def _sums(data: memoryview, seed: int) -> list[int]:
    """Return each page's checksum. `seed` ties it to its place. None is 0, as a hole would be."""
    digest = xxhash.xxh3_64_intdigest
    places = range(0, len(data), PAGE)
    return [digest(data[at : at + PAGE]) ^ (seed + at) | 1 for at in places]


class _Piece:
    """Where whole pages of a slab lie in its entry, which has their sums and then their bytes."""

    def __init__(self, name: str, size: int, start: int, stop: int) -> None:
        slab, within = divmod(start, _SLAB)
        pages = -(-min(size - slab * _SLAB, _SLAB) // PAGE)
        self.name = f"{name}-{slab}"
        self.start = start
        self.stop = min(stop, (slab + 1) * _SLAB)
        self.sums_at = within // PAGE * _SUM.itemsize
        self.data_at = pages * _SUM.itemsize + within
        self.seed = int(name[:15], 16) + start


def _pieces(name: str, size: int, start: int, stop: int) -> Iterator[_Piece]:
    while start < stop:
        piece = _Piece(name, size, start, stop)
        yield piece
        start = piece.stop


def name_of(identity: str) -> str:
    """Return the name of an entry, which does not tell what it was made from."""
    return xxhash.xxh3_128_hexdigest(f"{_LAYOUT} {identity}".encode(errors="surrogateescape"))


class DiskCache:
    """This user's folder within `cache_dir`, of at most `limit` bytes. Any thread may use it.

    A `limit` of 0 means half of the room that the disk has for it. When it is full, entries that
    this job has not used are evicted. Its own are not: in shuffled epochs that would only swap them
    for others that are no likelier to be needed.
    """

    def __init__(self, cache_dir: str, limit: int) -> None:
        self.folder = os.path.join(cache_dir, f"hpcload-{os.getuid()}")
        self._limit = limit
        self._began = time.time_ns() - _CLOCK_TICK
        self._full_until = 0.0
        try:
            is_private = self._make_folder()
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise ArgumentError(
                    f"cache_dir {cache_dir!r} cannot be used: {error.strerror}."
                ) from None
            self.folder = os.devnull  # below which nothing can be opened
            return
        if not is_private:
            raise ArgumentError(
                f"{self.folder} must be a folder that only you can use, since it will hold your "
                "data. Remove it, or give another cache_dir."
            )

    def _make_folder(self) -> bool:
        """Make the folder if it is absent, and tell whether it is private to this user."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        return _is_private(os.lstat(self.folder))

    def _path(self, name: str) -> str:
        return f"{self.folder}/{name[:2]}/{name}"

    def read(self, name: str, size: int, start: int, out: memoryview) -> list[tuple[int, int]]:
        """Fill `out` with whole pages of a file of `size` bytes. Return the spans that it lacks."""
        lacking: list[tuple[int, int]] = []
        for piece in _pieces(name, size, start, start + len(out)):
            for low, high in self._read(piece, out[piece.start - start : piece.stop - start]):
                if lacking and lacking[-1][1] == low:
                    low = lacking.pop()[0]
                lacking.append((low, high))
        return lacking

    def _read(self, piece: _Piece, out: memoryview) -> list[tuple[int, int]]:
        stored = np.zeros(-(-len(out) // PAGE), _SUM)
        try:
            fd = _private(self._path(piece.name), os.O_RDONLY)
            try:
                os.preadv(fd, [stored.data], piece.sums_at)
                if not stored.any():
                    return [(piece.start, piece.stop)]
                os.preadv(fd, [out], piece.data_at)
                with contextlib.suppress(OSError):
                    os.utime(fd)
            finally:
                os.close(fd)
        except OSError:
            return [(piece.start, piece.stop)]
        wrong = np.flatnonzero(stored != np.array(_sums(out, piece.seed), _SUM))
        starts = (piece.start + wrong * PAGE).tolist()
        return [(at, min(at + PAGE, piece.stop)) for at in starts]

    def write(self, name: str, size: int, start: int, data: memoryview) -> None:
        """Keep whole pages, if there is room."""
        for piece in _pieces(name, size, start, start + len(data)):
            pages = data[piece.start - start : piece.stop - start]
            nbytes = len(pages) + len(pages) // 512 + 2 * _BLOCK
            with contextlib.suppress(OSError), self._room(nbytes):
                sums = np.array(_sums(pages, piece.seed), _SUM).tobytes()
                self._put(piece.name, 0, (piece.data_at, pages), (piece.sums_at, sums))

    def _put(self, name: str, flags: int, *writes: tuple[int, bytes | memoryview]) -> None:
        path = self._path(name)
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path), 0o700)
        fd = _private(path, os.O_WRONLY | os.O_CREAT | flags)
        try:
            for place, data in writes:
                os.pwrite(fd, data, place)
        finally:
            os.close(fd)

    def load(self, name: str) -> bytes | None:
        """Return an index, if it is there and whole."""
        try:
            with open(self._path(name), "rb") as file:
                digest = file.read(16)
                data = file.read()
                os.utime(file.fileno())
        except OSError:
            return None
        if digest != _index_sum(name, data):
            return None
        return data

    def save(self, name: str, data: bytes) -> None:
        """Keep an index, if there is room."""
        with contextlib.suppress(OSError), self._room(len(data) + _BLOCK):
            self._put(name, os.O_TRUNC, (0, _index_sum(name, data) + data))

    @contextlib.contextmanager
    def _room(self, nbytes: int) -> Iterator[None]:
        """Reserve space while some bytes are written, or raise OSError.

        They are counted first, so that a kill can only leave the count too high. Writers hold a
        shared lock on the folder. Eviction waits for it, or its recount would miss their writes.
        """
        if time.monotonic() < self._full_until or not self._make_folder():  # it may be deleted
            raise OSError(errno.ENOSPC, "the cache has no room")
        with contextlib.ExitStack() as writing:
            with _locked(f"{self.folder}/usage", os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX) as usage:
                if not self._reserve(usage, nbytes):
                    self._full_until = time.monotonic() + _FULL_SECONDS
                    raise OSError(errno.ENOSPC, "the cache has no room")
                writing.enter_context(_locked(self.folder, os.O_RDONLY, fcntl.LOCK_SH))
            yield

    def _reserve(self, usage: int, nbytes: int) -> bool:
        record = os.pread(usage, 16, 0)
        used = int.from_bytes(record[:8], "little")
        if record != _usage_record(used):
            used = sum(size for _, size, _ in self._entries())
        disk = os.fstatvfs(usage)
        limit = self._limit or (used + disk.f_bavail * disk.f_frsize) // 2
        if used + nbytes > limit:
            with _locked(self.folder, os.O_RDONLY, fcntl.LOCK_EX):
                used = self._evict(int(limit * _SPARE) - nbytes)
        has_room = used + nbytes <= limit
        os.pwrite(usage, _usage_record(used + nbytes * has_room), 0)
        return has_room

    def _entries(self) -> Iterator[tuple[int, int, str]]:
        """Yield the time of last use, the bytes and the path of each."""
        for folder, _, names in os.walk(self.folder):
            if folder == self.folder:
                continue
            for name in names:
                path = os.path.join(folder, name)
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(path)
                    yield status.st_mtime_ns, status.st_blocks * 512, path

    def _evict(self, target: int) -> int:
        """Remove the entries that were used longest ago, and return the bytes that are left."""
        entries = sorted(self._entries())
        used = sum(size for _, size, _ in entries)
        for last_used, size, path in entries:
            is_over = self._limit and used > self._limit
            if used <= target or (last_used >= self._began and not is_over):
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        return used

    def era(self) -> int:
        """Return when an index of a folder was last found to be out of date, or 0."""
        try:
            return os.stat(f"{self.folder}/era").st_mtime_ns
        except OSError:
            return 0

    def end_era(self) -> None:
        """Have the next job make the indexes of folders anew."""
        with contextlib.suppress(OSError):
            os.close(_private(f"{self.folder}/era", os.O_WRONLY | os.O_CREAT))
            os.utime(f"{self.folder}/era")


def _index_sum(name: str, data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data, int(name[:15], 16))


def _usage_record(used: int) -> bytes:
    count = used.to_bytes(8, "little")
    return count + xxhash.xxh3_64_digest(count)
