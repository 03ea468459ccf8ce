"""Rows of different lengths."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, RangeError, integer


class Ragged:
    """A variable-length field: row i is `values[offsets[i]:offsets[i + 1]]`.

    `r[i]` is a row and `r[a:b]` a Ragged, both views. `values` is a tensor in batches on a device.
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Any, offsets: Sequence[int] | NDArray[Any]) -> None:
        given = np.asarray(offsets)
        if (
            given.ndim != 1
            or given.dtype.kind not in "iu"
            or given[:1].tolist() != [0]
            or given[-1] != len(values)
            or (given[1:] < given[:-1]).any()
        ):
            raise ArgumentError(
                f"offsets must be integers that rise from 0 to the {len(values):,} values, "
                f"not {given}."
            )
        self.values = values if hasattr(values, "dtype") else np.asarray(values)
        self.offsets: NDArray[np.int64] = given.astype(np.int64, copy=False)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The length of each row."""
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, row: int) -> Any: ...
    @overload
    def __getitem__(self, row: slice) -> Ragged: ...
    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            start, stop, step = row.indices(len(self))
            if step != 1:
                raise ArgumentError(f"A slice of a Ragged has step 1, not {step}.")
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])
        if not -len(self) <= operator.index(row) < len(self):
            raise RangeError(f"Row {row:,} is outside the {len(self):,} rows.")
        row = int(row) % len(self)
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return (
            f"<Ragged: {len(self):,} rows, values {tuple(self.values.shape)} {self.values.dtype}>"
        )

    def padded(self, value: Any = 0, length: int | None = None) -> Any:
        """Return one array, each row filled up with `value` to `length` or the longest row."""
        lengths = self.lengths
        longest = int(lengths.max(initial=0))
        length = longest if length is None else integer("length", length, longest)
        shape = (len(self), length, *self.values.shape[1:])
        if isinstance(self.values, np.ndarray):
            if self.values.dtype.kind in "biu" and not _holds(self.values.dtype, value):
                raise ArgumentError(f"Rows of {self.values.dtype} cannot be padded with {value}.")
            result = np.full(shape, value, self.values.dtype)
        else:
            result = self.values.new_full(shape, value)
        result[np.arange(length) < lengths[:, None]] = self.values
        return result


def _holds(dtype: np.dtype[Any], value: Any) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.all(np.asarray(value).astype(dtype) == value))


def offsets_of(lengths: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    """Return where rows of these lengths begin, and where the last ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def join_rows(rows: Sequence[NDArray[Any]]) -> Ragged:
    """Return one or more rows as a Ragged. Empty rows take the others' dtype."""
    full = [row for row in rows if len(row)] or rows[:1]
    return Ragged(np.concatenate(full), offsets_of([len(row) for row in rows]))


def join_bytes(rows: Sequence[bytes]) -> Ragged:
    """Return byte strings as a Ragged of uint8."""
    values = np.frombuffer(bytearray().join(rows), np.uint8)
    return Ragged(values, offsets_of([len(row) for row in rows]))
