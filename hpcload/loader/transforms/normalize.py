"""(x - mean) / std as float32, in the same pass that gathers the rows."""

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

Tables = tuple[NDArray[np.float64], NDArray[np.float32]]
_MIN_PERIOD = 1024  # a short period, such as 3 channels, is repeated to fill the vector unit


def _widened(source: NDArray[Any], rows: Indices, out: NDArray[Any], tables: Tables) -> Any:
    return gather(source[rows].astype(np.float64), np.arange(len(rows)), out, tables)


def gather_for(dtype: np.dtype[Any]) -> Callable[..., NDArray[Any]]:
    """Return the kernel that normalises rows of `dtype`, or a detour if C has no such type."""
    return _widened if dtype.char in "eg" or not dtype.isnative else gather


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
        tail = shape[len(shape) - self._mean.ndim :] if self._mean.size > 1 else self._mean.shape
        try:
            table = np.array(
                [np.broadcast_to(x, tail).ravel() for x in (self._mean, 1 / self._std)]
            )
        except ValueError as error:
            channels = shape[:1] + (1,) * (len(shape) - 1)
            advice = f" For one value a channel, reshape it to {channels}."
            raise ArgumentError(
                f"normalize[{self._name!r}] has shape {self._mean.shape}, which does not "
                f"broadcast to rows of shape {shape}.{advice * (self._mean.shape == shape[:1])}"
            ) from error
        if 1 < math.prod(tail) < _MIN_PERIOD:
            table = np.tile(table, 64 * -(-_MIN_PERIOD // 64 // math.prod(tail)))
        return table, table.astype(np.float32)

    def __call__(self, rows: Any) -> Values:
        if isinstance(rows, Ragged):
            return Ragged(self(rows.values), rows.offsets)
        rows = np.ascontiguousarray(rows)
        tables, out = self.tables(rows.shape[1:], rows.dtype), np.empty(rows.shape, np.float32)
        return gather_for(rows.dtype)(rows, np.arange(len(rows)), out, tables)

    def one(self, row: Any) -> Any:
        """Normalise a single row."""
        return self(np.asarray(row)[None])[0]


def normalizers(normalize: Any) -> dict[Name, Normalizer]:
    """Check the loader's `normalize` argument."""
    if not isinstance(normalize, Mapping | None):
        raise ArgumentTypeError(f"normalize must map names to (mean, std), not {normalize!r}.")
    return {name: Normalizer(name, pair) for name, pair in (normalize or {}).items()}
