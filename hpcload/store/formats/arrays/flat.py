"""A contiguous array after a header, in a plain file or in a compressed stream."""

import abc
import contextlib
import math
from collections.abc import Hashable, Iterator
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.formats.decoder import Decoder
from hpcload.store.formats.field import Field, conversion
from hpcload.store.formats.series import Packable
from hpcload.store.formats.source import Catalog, File, Source, Strided, row_count, sample_axis
from hpcload.store.schema import PIECE_BYTES, FieldInfo, Name, Values, cuts, raw
from hpcload.store.storage import Stamp, open_bytes, open_zip, skip_to


class Header(NamedTuple):
    """How an array is laid out."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]


class FlatFile(File, Packable):
    """The common part of .npy, IDX and raw files."""

    keyed = False

    def __init__(self, path: str, compressed: bool = False) -> None:
        super().__init__(path)
        self.compressed = compressed

    def kind(self) -> Hashable:
        return type(self), self.compressed

    @abc.abstractmethod
    def header(self, file: IO[bytes], field: Field) -> Header:
        """Parse the header, and leave `file` at the first value."""

    def catalog(self) -> Catalog:
        return Catalog([])

    def source(self, name: Name, field: Field) -> Source:
        if field.key is not None:
            raise DataError(
                f"it has no keys, so leave out {field.key!r}. Name several parts with a glob or "
                "with Field([...])."
            )
        return Flat(self, field)


class Flat(Source, Packable):
    """The rows of such a file. `member` is the entry of a zip archive."""

    def __init__(self, file: FlatFile, field: Field, member: str | None = None) -> None:
        super().__init__(file)
        self.compressed = file.compressed
        self.member = member
        self.seekable = not file.compressed and member is None
        with self.open() as stream:
            shape, fortran, stored = file.header(stream, field)
            offset = stream.tell()
        axis = sample_axis(field.along, len(shape))
        self.rows = row_count(shape, axis)
        self.stored = FieldInfo.of(stored, shape[:axis] + shape[axis + 1 :])
        if stored.kind in "mM" and field.dtype is not None and field.dtype.kind not in "mM":
            self.meaning = {"unit of time": str(self.stored.dtype)}
        self.end = offset + self.rows * self.stored.width
        if min(shape) < 0 or math.prod(filter(None, shape)) * stored.itemsize >= 2**63:
            raise DataError(f"its header is damaged: no array can have the shape {shape}.")
        if self.rows > 2**32 and not self.stored.width:
            raise DataError(f"its {self.rows:,} rows hold no values: its shape is {shape}.")
        size = self.stamp.size
        if self.seekable and size != self.end:
            cause = "is truncated" if size < self.end else "has data past the array's end"
            raise DataError(f"it {cause}: its header promises {self.end:,} bytes, not {size:,}.")
        if self.end > size << 20:  # far more than any compression gives
            raise DataError(f"it is truncated: its header promises {self.end:,} bytes.")
        runs = math.prod(shape[axis + 1 :] if fortran else shape[:axis])
        self.strided = Strided(stored, offset, runs, (self.end - offset) // max(runs, 1), fortran)
        self.layout = self.strided if self.seekable else None
        self.decoder = Decoder(dtype=conversion(field), missing=field.missing)
        self.form = self.stored._replace(dtype=self.decoder.result(self.stored.dtype))

    def kind(self) -> Hashable:
        dtype, offset, runs, _, fortran = self.strided
        return self.compressed, self.member, self.stored, self.form, dtype, offset, runs, fortran

    def like(self, path: str, stamp: Stamp, rows: int) -> Self:
        other = super().like(path, stamp, rows)
        if rows != self.rows:  # so neither is empty
            dtype, offset, runs, _, fortran = self.strided
            nbytes = (self.end - offset) // self.rows * rows
            other.end = offset + nbytes
            other.strided = Strided(dtype, offset, runs, nbytes // max(runs, 1), fortran)
            other.layout = other.strided if self.seekable else None
        return other

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.member is not None:
            with open_zip(self.path) as archive, archive.open(self.member) as file:
                yield file
        else:
            with open_bytes(self.path, self.compressed) as file:
                yield file

    def _fill(self, file: Any, at: int, out: NDArray[Any]) -> None:
        """Read into `out` from byte `at` of the values, and make the byte order native."""
        if self.member is None:
            file.seek(self.strided.offset + at)
        else:
            skip_to(file, self.strided.offset + at)
        target = raw(out)
        for start, stop in cuts(0, len(target), PIECE_BYTES):
            if file.readinto(target[start:stop].data) != stop - start:
                raise DataError(f"it is truncated: its header promises {self.end:,} bytes.")
        if self.strided.dtype != out.dtype:
            out[...] = out.view(self.strided.dtype)

    def _fill_runs(self, file: IO[bytes], start: int, out: NDArray[Any]) -> None:
        """Read rows that are not contiguous: in Fortran order, or along an inner axis."""
        # Several runs at a time, or each write would touch a cache line for one element.
        _, _, runs, gap, fortran = self.strided
        table = out.reshape(len(out), -1)
        size = self.stored.width // runs
        order = np.arange(table.shape[1]).reshape(self.form.shape).ravel("F" if fortran else "C")
        places = order.reshape(runs, -1)
        for first, last in cuts(0, runs, max(PIECE_BYTES // (len(out) * size), 1)):
            for low, high in cuts(0, len(out), max(PIECE_BYTES // size, 1)):
                band = np.empty((last - first, high - low, places.shape[1]), out.dtype)
                for run, values in enumerate(band, first):
                    self._fill(file, run * gap + (start + low) * size, values)
                table[low:high, places[first:last]] = band.swapaxes(0, 1)

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        if out is None or self.form != self.stored:
            out = self.stored.empty(stop - start)
        if out.nbytes and (self.strided.fortran or self.strided.runs > 1):
            self._fill_runs(handle, start, out)
        else:
            self._fill(handle, start * self.stored.width, out)
        if stop == self.rows and handle.read(1):  # the end is also where checksums are tested
            raise DataError("it has data past the array's end.")
        return self.decoder(out)

    def steps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        step = self.form.piece_rows
        if self.strided.runs > 1:  # a stream cannot go back, so its runs are crossed once
            step = max(step * 8, 1024) if self.seekable else self.rows
        return cuts(start, stop, step)
