"""Files that are decompressed as they are read: gzip, Zstandard, and members of zip archives.

`open_bytes` and `open_zip` use it. Each file object is for one thread at a time.
"""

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
_ZSTD_INPUT = 1 << 12  # compressed bytes read at a time, which give 128 MiB at the very most


class CompressedFile(io.BufferedReader):
    """The raw bytes of a compressed file, which a decompressor reads.

    Each read reports its offset, as a heartbeat for the watchdog: one seek in the decompressed
    stream may take minutes.
    """

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        progress.note_compressed_place(self.tell())
        return data


class _Gzip(gzip.GzipFile):
    def __init__(self, compressed: IO[bytes]) -> None:
        self._compressed = compressed
        super().__init__(fileobj=compressed, mode="rb")

    def close(self) -> None:
        with self._compressed:
            super().close()


class _Zstd(io.RawIOBase):
    """All frames of a file. zstandard's own reader takes a truncated file for a shorter one."""

    def __init__(self, compressed: IO[bytes]) -> None:
        self._compressed = compressed
        self._library = require("zstandard", "compression")
        self._context = self._library.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
        self._rewind()

    def _rewind(self) -> None:
        self._compressed.seek(0)
        self._frame = self._context.decompressobj()
        self._ready = memoryview(b"")
        self._offset = 0

    def _next(self, most: int) -> memoryview:
        """Return the next bytes, or none at the end."""
        while not self._ready:
            data = self._frame.unused_data or self._compressed.read(_ZSTD_INPUT)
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
        self._offset += len(found)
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
            offset += self._offset
        if offset < self._offset:
            self._rewind()
        while self._offset < offset and self._next(offset - self._offset):
            pass
        return self._offset

    def close(self) -> None:
        with self._compressed:
            super().close()


def is_compressed(head: bytes) -> bool:
    """Tell whether a file's first bytes are those of gzip or Zstandard."""
    return head.startswith(_GZIP) or _ZSTD.match(head) is not None


def decompressed(compressed: CompressedFile) -> IO[bytes]:
    """Return a gzip or Zstandard file's decompressed stream. Closing it closes `compressed`."""
    if _ZSTD.match(compressed.read(4)):
        return io.BufferedReader(_Zstd(compressed))
    compressed.seek(0)
    return cast(IO[bytes], _Gzip(compressed))


def skip_to(member: IO[bytes], place: int) -> None:
    """Seek in a zip archive's member by reading. From Python 3.12, `seek` turns its CRC off."""
    if place < member.tell():
        member.seek(0)
    while member.tell() < place:
        if not member.read(min(place - member.tell(), _SKIPPED_AT_ONCE)):
            return
