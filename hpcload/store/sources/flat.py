"""An array laid out plainly behind a header, in a file or in a compressed stream."""

import contextlib
import gzip
import math
import os
import zipfile
from collections.abc import Iterator
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.schema import PIECE_BYTES, FieldInfo, cuts, raw
from hpcload.store.sources.source import Into, Source, row_count


class Flat(Source):
    """The common part of .npy, .npz and IDX. `member` is the entry of a zip archive."""

    def __init__(self, path: str, zipped: bool = False, member: str | None = None) -> None:
        self.path, self.zipped, self.member = path, zipped, member
        self.mappable = not zipped and member is None
        with self._open() as file:
            self.shape, self.fortran, self.stored = self._header(file)
            self.offset = file.tell()
        self.rows, self.form = row_count(self.shape), FieldInfo.of(self.stored, self.shape[1:])
        self.end = self.offset + self.rows * self.form.width
        if self.mappable and (size := os.path.getsize(path)) != self.end:
            cause = "is truncated" if size < self.end else "has data past the array's end"
            raise DataError(f"it {cause}: its header promises {self.end:,} bytes, not {size:,}.")

    def _header(self, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        """Read the shape, whether the order is Fortran's, and the dtype."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if self.member is not None:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as file:
                yield file
        else:
            with (gzip.open if self.zipped else open)(self.path, "rb") as file:
                yield cast(IO[bytes], file)

    def _read(self, file: Any, at: int, out: NDArray[Any]) -> None:
        file.seek(self.offset + at)
        target = raw(out)
        for start, stop in cuts(0, len(target), PIECE_BYTES):
            if file.readinto(target[start:stop].data) != stop - start:
                raise DataError(f"it is truncated: its header promises {self.end:,} bytes.")
        if self.stored != out.dtype:
            out[...] = out.view(self.stored)

    def _read_columns(self, file: IO[bytes], start: int, out: NDArray[Any]) -> None:
        # Several columns at a time, or each write would touch a cache line for one element.
        columns, size = math.prod(self.form.shape), self.stored.itemsize
        places = np.arange(columns).reshape(self.form.shape).ravel("F")
        table = out.reshape(len(out), columns)
        for first, last in cuts(0, columns, max(PIECE_BYTES // (len(out) * size), 1)):
            for low, high in cuts(0, len(out), max(PIECE_BYTES // size, 1)):
                band = np.empty((last - first, high - low), out.dtype)
                for column, values in enumerate(band, first):
                    self._read(file, (column * self.rows + start + low) * size, values)
                table[low:high, places[first:last]] = band.T

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[NDArray[Any]]:
        step = self.form.piece_rows
        if self.fortran:  # a stream cannot go back, so its columns are crossed once
            step = max(step * 8, 1024) if self.mappable else self.rows
        with self._open() as file:
            for first, last in cuts(start, stop, step):
                out = into(last - first)
                if self.fortran:
                    self._read_columns(file, first, out)
                else:
                    self._read(file, first * self.form.width, out)
                yield out
            if stop == self.rows and file.read(1):  # the end is also where checksums are tested
                raise DataError("it has data past the array's end.")

    def map(self) -> NDArray[Any]:
        """Return the array as it lies in the file."""
        order = "F" if self.fortran else "C"
        mapped = np.memmap(self.path, np.uint8, "r", 0, self.end)
        return np.ndarray(self.shape, self.stored, mapped, self.offset, order=cast(Any, order))
