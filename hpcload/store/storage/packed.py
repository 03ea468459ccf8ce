"""Files that are decompressed as they are read: gzip and Zstandard."""

import gzip
import io
import os
import re
from typing import IO, Any, cast

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store import progress

_SKIPPED_AT_ONCE = 1 << 20
_GZIP = b"\x1f\x8b\x08"
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one
_ZSTD_WINDOW = 1 << 31  # as `zstd --long=31` writes
_ZSTD_INPUT = 1 << 12  # bytes unpacked at a time, which give 128 MiB at the very most


class Packed(io.BufferedReader):
    """A compressed file. Each read is a heartbeat, since one seek in it may take minutes."""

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


def unpacked(packed: Packed) -> IO[bytes]:
    """Return the contents of a file, which is closed with them."""
    if _ZSTD.match(packed.read(4)):
        return io.BufferedReader(_Zstd(packed))
    packed.seek(0)
    return cast(IO[bytes], _Gzip(packed))


def skip_to(member: IO[bytes], place: int) -> None:
    """Seek in a zip archive's member by reading. From Python 3.12, `seek` turns its CRC off."""
    if place < member.tell():
        member.seek(0)
    while member.tell() < place:
        if not member.read(min(place - member.tell(), _SKIPPED_AT_ONCE)):
            return
