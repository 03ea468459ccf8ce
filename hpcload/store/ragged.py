"""Rows of different lengths."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, ArgumentTypeError, RangeError, integer
from hpcload.trees.arrays import kind_of


class Ragged:
    """A variable-length field: row i is `values[offsets[i]:offsets[i + 1]]`.

    `r[i]` is a row and `r[a:b]` a Ragged, both views. In batches on a device `values` is a tensor,
    while `offsets`, `lengths` and `row_ids` stay NumPy's.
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

    @property
    def row_ids(self) -> NDArray[np.int64]:
        """The row of each value, such as the graph of each node."""
        return np.arange(len(self)).repeat(self.lengths)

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

    def padded(
        self,
        value: Any = 0,
        length: int | None = None,
        *,
        dtype: Any = None,
        truncate: bool = False,
    ) -> Any:
        """Return one array, each row filled up with `value` to `length` or the longest row.

        It has `dtype`, or that of the values. Longer rows are refused, or with `truncate` cut.
        """
        lengths = self.lengths
        values = self.values
        longest = int(lengths.max(initial=0))
        if truncate and length is None:
            raise ArgumentError("truncate=True needs the length at which to cut.")
        if length is None:
            length = longest
        else:
            length = integer("length", length, 0 if truncate else longest)
        if length < longest:
            values = _taken(values, spread(self.offsets[:-1], lengths.clip(max=length)))
        real = np.arange(length) < lengths[:, None]
        if kind_of(values).NAME == "tensor":
            return _padded_tensor(values, real, value, dtype)
        values = np.asarray(values)
        dtype = values.dtype if dtype is None else _numpy_dtype(dtype)
        _check_padding(dtype, value, holds(dtype, value), holds(dtype, values))
        result = np.full((*real.shape, *values.shape[1:]), value, dtype)
        result[real] = values
        return result


def _taken(values: Any, places: NDArray[np.int64]) -> Any:
    if str(values.dtype).startswith("torch.uint"):  # PyTorch 2.4 cannot index most of these
        signed = getattr(sys.modules["torch"], f"int{8 * values.itemsize}")
        return values.view(signed)[places].view(values.dtype)
    return values[places]


def _numpy_dtype(dtype: Any) -> Any:
    try:
        return np.dtype(dtype)
    except TypeError as error:
        raise ArgumentTypeError(
            f"dtype must be NumPy's, not {dtype!r}. A loader gives tensors only with device=."
        ) from error


def _check_padding(dtype: Any, value: Any, value_fits: bool, values_fit: bool) -> None:
    if not value_fits:
        raise ArgumentError(f"Rows of {dtype} cannot be padded with {value}. Give a wider dtype=.")
    if not values_fit:
        raise ArgumentError(f"The values do not all fit {dtype}. Choose a wider dtype.")


def _padded_tensor(values: Any, real: NDArray[np.bool_], value: Any, dtype: Any) -> Any:
    torch = sys.modules["torch"]
    if dtype is not None and not isinstance(dtype, torch.dtype):
        dtype = torch.from_numpy(np.empty(0, _numpy_dtype(dtype))).dtype
    if dtype is None:
        dtype = values.dtype
    converted = values.to(dtype)
    shape = *real.shape, *values.shape[1:]
    if dtype.is_floating_point or dtype.is_complex:
        result = view = converted.new_full(shape, value)
    else:
        host = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
        fit = converted is values or torch.equal(converted.double(), values.double())
        number = value.item() if torch.is_tensor(value) else value
        _check_padding(dtype, value, holds(host, number), fit)
        result = converted.new_full(shape, value)
        # PyTorch cannot assign by a mask to uint16, in which tokens often come.
        signed = getattr(torch, f"int{8 * host.itemsize}")
        view = result.view(signed)
        converted = converted.view(signed)
    view[real] = converted
    return result


def holds(dtype: np.dtype[Any], value: Any) -> bool:
    """Tell whether `dtype` takes these values, rounding at most."""
    given = np.asarray(value)
    if dtype.kind not in "biu" or np.can_cast(given.dtype, dtype):
        return True
    with np.errstate(invalid="ignore"):
        return bool(np.all(given.astype(dtype) == given))


def spread(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the ranges that have these starts and lengths, end to end."""
    offsets = offsets_of(lengths)
    ranges = np.arange(int(offsets[-1]))
    ranges += (starts - offsets[:-1]).repeat(lengths)
    return ranges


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
