"""A sparse copy of a remote file with only its metadata, for libraries that need a buffer."""

import mmap
from typing import IO

_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE: only the pages that are filled cost memory


class Outline:
    """Reads as zeros, but for the spans that have been filled."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self.memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        self.memory.madvise(mmap.MADV_NOHUGEPAGE)

    def fill(self, start: int, size: int) -> bytes:
        """Copy a span from the file, or as much of it as there is, and return those bytes."""
        self._file.seek(start)
        data = self._file.read(size)
        if data:
            self.memory[start : start + len(data)] = data
        return data
