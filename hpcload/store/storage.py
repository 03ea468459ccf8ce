"""The one way to storage: no other module of a store opens, lists or stats a path."""

import contextlib
import glob
import gzip
import io
import os
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store import progress

FOLDER_SIZE = -1  # in a `folder_stamp`
_SKIPPED_AT_ONCE = 1 << 20
_GZIP = b"\x1f\x8b\x08"
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one
_ZSTD_WINDOW = 1 << 31  # as `zstd --long=31` writes
_ZSTD_INPUT = 1 << 12  # bytes unpacked at a time, which give 128 MiB at the very most


class Stamp(NamedTuple):
    """What tells that a file has changed."""

    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, file: str | int) -> "Stamp":
        """Return the present stamp of a path or file descriptor."""
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ino & (2**63 - 1))


class _Packed(io.FileIO):
    """A compressed file, in which one seek may read for minutes."""

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        progress.note_packed_place(self.tell())
        return data


class _Gzip(gzip.GzipFile):
    def __init__(self, packed: IO[bytes]) -> None:
        self._packed = packed
        super().__init__(fileobj=packed, mode="rb")

    def close(self) -> None:
        with self._packed:
            super().close()


class _Zstd(io.RawIOBase):
    """All frames of a file. zstandard's own reader takes a truncated file for a shorter one."""

    def __init__(self, packed: IO[bytes]) -> None:
        self._packed = packed
        self._library = require("zstandard", "compression")
        self._context = self._library.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
        self._rewind()

    def _rewind(self) -> None:
        self._packed.seek(0)
        self._frame = self._context.decompressobj()
        self._ready = memoryview(b"")
        self._place = 0

    def _next(self, most: int) -> memoryview:
        """Return the next bytes, or none at the end."""
        while not self._ready:
            data = self._frame.unused_data or self._packed.read(_ZSTD_INPUT)
            if not data and self._frame.eof:
                break
            if not data:
                raise EOFError("it ends within a Zstandard frame")
            if self._frame.eof:
                self._frame = self._context.decompressobj()
            try:
                self._ready = memoryview(self._frame.decompress(data))
            except self._library.ZstdError as error:
                raise DataError(f"it is damaged: {error}.") from error
        found = self._ready[:most]
        self._ready = self._ready[most:]
        self._place += len(found)
        return found

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        found = self._next(len(buffer))
        buffer[: len(found)] = found
        return len(found)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            while self._next(_SKIPPED_AT_ONCE):
                pass
        if whence != os.SEEK_SET:
            offset += self._place
        if offset < self._place:
            self._rewind()
        while self._place < offset and self._next(offset - self._place):
            pass
        return self._place

    def close(self) -> None:
        with self._packed:
            super().close()


def is_zipped(head: bytes) -> bool:
    """Tell whether a file's first bytes are those of gzip or Zstandard."""
    return head.startswith(_GZIP) or _ZSTD.match(head) is not None


def open_bytes(path: str, zipped: bool = False) -> IO[bytes]:
    """Open a file, and unpack it as it is read if it is `zipped`."""
    if not zipped:
        return open(path, "rb")
    packed = _Packed(path)
    if _ZSTD.match(packed.read(4)):
        return io.BufferedReader(_Zstd(packed))
    packed.seek(0)
    return cast(IO[bytes], _Gzip(packed))


@contextlib.contextmanager
def open_zip(path: str) -> Iterator[zipfile.ZipFile]:
    """Open a zip archive. Move within its members by `skip_to`."""
    with _Packed(path) as file, zipfile.ZipFile(file) as archive:
        yield archive


def skip_to(member: IO[bytes], place: int) -> None:
    """Seek in a zip archive's member by reading. From Python 3.12, `seek` turns its CRC off."""
    if place < member.tell():
        member.seek(0)
    while member.tell() < place:
        if not member.read(min(place - member.tell(), _SKIPPED_AT_ONCE)):
            return


def is_same_file(path: str, other: str) -> bool:
    """Tell whether two names are of one file. Both must exist."""
    return os.path.samefile(path, other)


def open_unbuffered(path: str) -> IO[bytes]:
    """Open a file that is read whole, or mapped."""
    return open(path, "rb", buffering=0)


def local_path(path: str) -> str:
    """Return the name to give a library that opens files by itself."""
    return path


def size_of(path: str) -> int:
    """Return a file's bytes."""
    return os.path.getsize(path)


def exists(path: str) -> bool:
    """Tell whether there is a file or a folder."""
    return os.path.exists(path)


def is_file(path: str) -> bool:
    """Tell whether there is a file, following links."""
    return os.path.isfile(path)


def is_folder(path: str) -> bool:
    """Tell whether there is a folder, following links."""
    return os.path.isdir(path)


def resolved(path: str) -> str:
    """Return a path without links."""
    return os.path.realpath(path)


def entries(folder: str) -> Iterator[os.DirEntry[str]]:
    """Yield what lies directly in a folder, in no order."""
    with os.scandir(folder) as found:
        for entry in found:
            progress.beat()
            yield entry


def matches(pattern: str) -> list[str]:
    """Return the paths that a glob matches, in no order. `**` is any depth."""
    found = []
    for path in glob.iglob(pattern, recursive=True):
        progress.beat()
        found.append(path)
    return found


def touched(file: str | int) -> int:
    """Return when a file or its status last changed, in nanoseconds. No program can set this."""
    return os.stat(file).st_ctime_ns


def entry_touched(path: str) -> int:
    """Return the same as `touched`, or when the link was made if that is later."""
    return max(touched(path), os.lstat(path).st_ctime_ns)


def fresh_stamp(path: str) -> Stamp:
    """Return a stamp that no cache has served: NFS asks its server when a file is opened."""
    with open_unbuffered(path) as file:
        return Stamp.of(file.fileno())


def folder_stamp(path: str) -> Stamp:
    """Return which folder a name leads to. What comes and goes within it makes no difference."""
    return Stamp(FOLDER_SIZE, 0, Stamp.of(path).inode)


def size_and_mark(file: str | int) -> tuple[int, int]:
    """Return a stamp in two numbers, for where there are millions of files."""
    progress.beat()
    status = os.stat(file)
    return status.st_size, (status.st_mtime_ns ^ status.st_ino) & (2**63 - 1)
