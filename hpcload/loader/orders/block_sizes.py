"""Choose the blocks of `shuffle="blocks"` to fit the chunks of the files."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import psutil

from hpcload.errors import ArgumentError, CapacityError, integer, size_text
from hpcload.loader.batching import divide_up
from hpcload.store.rows import Rows
from hpcload.store.schema import LANES, PIECE_ROWS, Indices, cuts

# A guess at the size of a ragged row. Measuring it would tie the order to the placement.
_RAGGED_BYTES = 2048
_LEAST_BLOCK_BYTES = 1 << 16  # where the data has no chunks
_MOST_BYTES_IN_USE = 1 << 31  # over all lanes
_LEAST_LANES = 8
_SORT_BYTES = 20  # for each row that is sorted
_PROBES = 1024  # rows


class Blocks(NamedTuple):
    """The two counts that set a block order. A loader's state records them."""

    rows: int  # in a block
    lanes: int  # blocks in use at a time

    @classmethod
    def of(cls, data: Rows | None, n: int) -> "Blocks":
        """Choose the counts for `n` rows. `data` is None for a data set that is no store."""
        row_bytes = _row_bytes(data)
        rows = max(_LEAST_BLOCK_BYTES // row_bytes, 1)
        if data is not None and data.block_rows > 1 and n:
            places = data.places(_probes(n))
            density = n / (int(places.max() - places.min()) + 1)  # below 1 in a subset
            rows = max(round(data.block_rows * min(density, 1)), 1)
        fitting = max(_MOST_BYTES_IN_USE // (rows * row_bytes), _LEAST_LANES)
        allowed = LANES if data is None else data.lanes
        lanes = min(fitting, allowed, divide_up(n, rows))
        return cls(rows, max(lanes, 1))

    @classmethod
    def restore(cls, stored: Any, n: int) -> "Blocks":
        """Return the counts of a stored state. Raises ArgumentError if they are not valid."""
        if not isinstance(stored, list | tuple) or len(stored) != 2:
            raise ArgumentError(f"The state's blocks must be two counts, not {stored!r}.")
        rows = integer("The state's rows of a block", stored[0], 1)
        most_lanes = max(divide_up(n, rows), 1)
        return cls(rows, integer("The state's lanes", stored[1], 1, most_lanes))


def _row_bytes(data: Rows | None) -> int:
    if data is None:
        return _RAGGED_BYTES
    widths = [_RAGGED_BYTES if info.ragged else info.width for info in data.schema.values()]
    return sum(widths) or _RAGGED_BYTES


def _probes(n: int) -> Indices:
    """Return some evenly spaced rows."""
    return np.linspace(0, n - 1, min(n, _PROBES)).astype(np.int64).clip(0, n - 1)


class FileOrder(NamedTuple):
    """Maps between a view's rows and their places when they are sorted as the files have them."""

    rows_at: Callable[[Indices], Indices]
    places_of: Callable[[Indices], Indices]


def file_order(data: Rows | None) -> FileOrder | None:
    """Return None if the rows already lie in order. Those of a split or a tiled grid do not."""
    if data is None or data.block_rows == 1:
        return None
    if data.tiling is not None:
        return FileOrder(data.tiling.rows_at, data.tiling.places)
    if (np.diff(data.places(_probes(len(data)))) >= 0).all():
        return None
    needed = len(data) * _SORT_BYTES
    if needed > psutil.virtual_memory().available:
        raise CapacityError(
            f'shuffle="blocks" must sort the {len(data):,} rows of this view by where they lie, '
            f"which needs {size_text(needed)}. Take patches of each split's own "
            "arrays, give them a larger stride, or use shuffle=True."
        )
    places = np.empty(len(data), np.int64)
    for start, stop in cuts(0, len(data), PIECE_ROWS):
        places[start:stop] = data.places(np.arange(start, stop))
    order = places.argsort(kind="stable")
    inverse = functools.cache(order.argsort)
    return FileOrder(order.__getitem__, lambda rows: inverse()[rows])
