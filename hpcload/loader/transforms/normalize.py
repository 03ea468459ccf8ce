"""The loader's `normalize` option: (x - mean) / std as float32, fused with the gather."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, ArgumentTypeError
from hpcload.kernels.gather import gather
from hpcload.store.ragged import Ragged
from hpcload.store.schema import Indices, Name, Values

Tables = tuple[NDArray[np.float64], NDArray[np.float32]]  # means and 1 / std, in both precisions
_MIN_PERIOD = 1024  # a short period, such as 3 channels, is repeated to fill the vector unit


def _widened(source: NDArray[Any], rows: Indices, out: NDArray[Any], tables: Tables) -> Any:
    return gather(source[rows].astype(np.float64), np.arange(len(rows)), out, tables)


def gather_for(dtype: np.dtype[Any]) -> Callable[..., NDArray[Any]]:
    """Return the gather kernel, or for a dtype that it lacks a wrapper that converts first."""
    if dtype.char in "eg" or not dtype.isnative:  # float16, long double, or byte-swapped
        return _widened
    return gather


class Normalizer:
    """The mean and deviation of one field. Arrays broadcast against a row."""

    def __init__(self, name: Name, pair: Any) -> None:
        self._name = name
        try:
            self._mean, self._std = np.broadcast_arrays(*(np.asarray(x, np.float64) for x in pair))
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(
                f"normalize[{name!r}] must be (mean, std), not {pair!r}."
            ) from error
        if not (np.isfinite(self._mean) & np.isfinite(self._std) & (self._std > 0)).all():
            raise ArgumentError(f"normalize[{name!r}] must be finite with std above 0: {pair!r}.")
        self.tables = functools.cache(self._tables)

    def __repr__(self) -> str:
        return f"{self._mean.tolist()}, {self._std.tolist()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Normalizer, (self._name, (self._mean, self._std))

    def _tables(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tables:
        if dtype.kind not in "biuf":
            raise ArgumentTypeError(f"Field {self._name!r} is {dtype}, which has no normalising.")
        tail = self._mean.shape
        if self._mean.size > 1:
            tail = shape[len(shape) - self._mean.ndim :]
        try:
            table = np.array(
                [np.broadcast_to(x, tail).ravel() for x in (self._mean, 1 / self._std)]
            )
        except ValueError as error:
            advice = ""
            if self._mean.shape == shape[:1]:
                channels = shape[:1] + (1,) * (len(shape) - 1)
                advice = f" For one value a channel, reshape it to {channels}."
            raise ArgumentError(
                f"normalize[{self._name!r}] has shape {self._mean.shape}, which does not "
                f"broadcast to rows of shape {shape}.{advice}"
            ) from error
        period = math.prod(tail)
        if 1 < period < _MIN_PERIOD:
            repeats = 64 * math.ceil(_MIN_PERIOD / 64 / period)
            table = np.tile(table, repeats)
        return table, table.astype(np.float32)

    def __call__(self, rows: Any) -> Values:
        if isinstance(rows, Ragged):
            return Ragged(self(rows.values), rows.offsets)
        rows = np.ascontiguousarray(rows)
        tables = self.tables(rows.shape[1:], rows.dtype)
        out = np.empty(rows.shape, np.float32)
        return gather_for(rows.dtype)(rows, np.arange(len(rows)), out, tables)

    def one(self, row: Any) -> Any:
        """Normalise a single row."""
        return self(np.asarray(row)[None])[0]


def normalizers(normalize: Any) -> dict[Name, Normalizer]:
    """Check the loader's `normalize` argument."""
    if not isinstance(normalize, Mapping | None):
        raise ArgumentTypeError(f"normalize must map names to (mean, std), not {normalize!r}.")
    return {name: Normalizer(name, pair) for name, pair in (normalize or {}).items()}
