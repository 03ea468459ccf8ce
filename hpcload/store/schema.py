"""`FieldInfo`, the dtype and shape of a field's rows, and small helpers for arrays of rows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.kernels.gather import copy_spans
from hpcload.store.ragged import Ragged, offsets_of

Values = NDArray[Any] | Ragged
Indices = NDArray[np.int64]
Name = str | int

PIECE_BYTES = 1 << 22  # how much is read, packed or sent at a time while loading
PIECE_ROWS = 1 << 16  # at most, since each needs some indices beside its bytes
LANES = 64  # chunks that a block shuffle has in use at a time, at most


class FieldInfo(NamedTuple):
    """The dtype and shape of a row. A ragged row has one more axis in front, of any length.

    Variables and docstrings call it a field's *form*. If the values are category codes,
    `categories` has the name of each code.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    ragged: bool = False
    categories: tuple[str, ...] | None = None

    @classmethod
    def of(cls, dtype: np.dtype[Any], shape: tuple[int, ...], ragged: bool = False) -> "FieldInfo":
        """Return the form in which rows are held: native byte order, and no Python objects."""
        if dtype.hasobject:
            raise DataError(
                "it holds Python objects, which hpcload never unpickles or stores. Save numbers; "
                "for rows of different lengths use Parquet lists, HDF5 or a list of arrays."
            )
        plain = dtype if dtype.names else np.dtype(dtype.str)  # without h5py's metadata
        return cls(plain.newbyteorder("="), tuple(map(int, shape)), ragged)

    @property
    def width(self) -> int:
        """The bytes of a row, or of one element of a ragged row."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def piece_rows(self) -> int:
        """How many rows of a fixed shape fit in `PIECE_BYTES`, from 1 to `PIECE_ROWS`."""
        return max(min(PIECE_BYTES // max(self.width, 1), PIECE_ROWS), 1)

    def empty(self, rows: int) -> NDArray[Any]:
        """Return an uninitialised array of `rows` rows."""
        return np.empty((rows, *self.shape), self.dtype)

    def to_bytes(self, rows: Values) -> Ragged:
        """Return the bytes of each row."""
        if isinstance(rows, Ragged):
            values = rows.values
            offsets = rows.offsets
        else:
            values = rows
            offsets = np.arange(len(rows) + 1)
        return Ragged(raw(np.ascontiguousarray(values, self.dtype)), offsets * self.width)

    def from_bytes(self, packed: Ragged) -> Values:
        """Undo `to_bytes`, without a copy."""
        if not self.ragged:
            return np.ndarray((len(packed), *self.shape), self.dtype, packed.values)
        offsets = packed.offsets // max(self.width, 1)
        values = np.ndarray((offsets[-1], *self.shape), self.dtype, packed.values)
        return unchecked_ragged(values, offsets)

    def select(self, rows: Values, chosen: Indices) -> Values:
        """Return a copy of some of `rows`."""
        if not isinstance(rows, Ragged):
            return rows[chosen]
        starts = rows.offsets[chosen] * self.width
        sizes = rows.offsets[chosen + 1] * self.width - starts
        offsets = offsets_of(sizes)
        data = np.empty(offsets[-1], np.uint8)
        values = np.ascontiguousarray(rows.values, self.dtype)
        copy_spans(raw(values), starts, data, offsets, sizes)
        return self.from_bytes(Ragged(data, offsets))

    def merge(self, pieces: Sequence[tuple[Indices, Values]], count: int) -> Values:
        """Join pieces of (rising positions, rows) into `count` rows."""
        if len(pieces) == 1:
            return pieces[0][1]
        if not self.ragged:
            out = self.empty(count)
            for positions, rows in pieces:
                out[positions] = rows
            return out
        packed = [(positions, self.to_bytes(rows)) for positions, rows in pieces]
        lengths = np.empty(count, np.int64)
        for positions, each in packed:
            lengths[positions] = each.lengths
        offsets = offsets_of(lengths)
        data = np.empty(offsets[-1], np.uint8)
        for positions, each in packed:
            copy_spans(each.values, each.offsets, data, offsets[positions], lengths[positions])
        return self.from_bytes(Ragged(data, offsets))

    def __str__(self) -> str:
        lengths = ["any length"] * self.ragged + [str(length) for length in self.shape]
        return f"{self.dtype} of shape ({', '.join(lengths)})"


def unchecked_ragged(values: NDArray[Any], offsets: Indices) -> Ragged:
    """Return a Ragged whose offsets are known to be right. Checking costs as much as gathering."""
    rows = Ragged.__new__(Ragged)
    rows.values = values
    rows.offsets = offsets
    return rows


def raw(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the bytes of a contiguous array, as a view."""
    return array.reshape(-1).view(np.uint8)


def cuts(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Yield (start, stop) of the pieces of a range that is cut at the multiples of `step`."""
    while start < stop:
        end = min(start // step * step + step, stop)
        yield start, end
        start = end


def without_repeats(numbers: Indices) -> Indices:
    """Return the numbers that differ from the one before."""
    is_new = np.ones(len(numbers), bool)
    is_new[1:] = numbers[1:] != numbers[:-1]
    return numbers[is_new]


def distinct(numbers: Indices) -> Indices:
    """Do as `np.unique` does, whose hash table is many times slower if most numbers differ."""
    return without_repeats(np.sort(numbers, axis=None))


def runs_of(numbers: Indices) -> Iterator[tuple[int, Indices]]:
    """Group by value: yield each distinct number in rising order, with its positions."""
    if not len(numbers):
        return
    keys: NDArray[Any] = numbers
    if len(numbers) > 1024 and np.ptp(numbers) < 1 << 16:  # NumPy sorts 16 bits by radix
        keys = (numbers - numbers.min()).astype(np.uint16)
    order = keys.argsort(kind="stable")
    ordered = numbers[order]
    changes = 1 + np.flatnonzero(ordered[1:] != ordered[:-1])
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(numbers)]):
        yield int(ordered[start]), order[start:stop]
