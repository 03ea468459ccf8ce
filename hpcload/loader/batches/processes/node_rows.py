"""A store whose rows are all in the node's memory, which a worker maps and reads by itself."""

import functools
import mmap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import HpcloadError
from hpcload.kernels import mapping
from hpcload.loader.batches.processes.rank_rows import RankRows
from hpcload.store.rows import Rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values


@functools.cache
def _whole(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)


class Place(NamedTuple):
    """Where an array lies in a file of node memory. A worker inherits the `descriptor`."""

    descriptor: int
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def array(self) -> NDArray[Any]:
        """Map it."""
        return np.ndarray(self.shape, self.dtype, _whole(self.descriptor), self.offset)


def _place(array: NDArray[Any]) -> Place | None:
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    memory = root.base.obj if isinstance(root.base, memoryview) else root.base
    if not isinstance(memory, mapping.Mapping) or memory.descriptor is None:
        return None
    return Place(memory.descriptor, array.ctypes.data - root.ctypes.data, array.dtype, array.shape)


def table_places(rows: Rows) -> dict[Name, Place] | None:
    """Return where the tables behind a store or a subset lie, if a worker can map them."""
    try:
        tables = None if rows.remote else rows.tables()
    except HpcloadError:  # it is closed, which is an error only once a worker reads it
        return None
    places = {name: place for name, table in (tables or {}).items() if (place := _place(table))}
    return places if tables and len(places) == len(tables) else None


def in_order(rows: Rows) -> bool:
    """Tell whether row k lies in slot k of the tables. A sharded store has them rank by rank."""
    return rows.slots(none := np.empty(0, np.int64)) is none


class NodeRows(RankRows):
    """Takes rows from tables that are `in_order`, and asks the rank for all else."""

    def __init__(
        self, number: int, length: int, schema: Mapping[Name, FieldInfo], places: dict[Name, Place]
    ) -> None:
        super().__init__(number, length)
        self.schema, self._tables = schema, {name: at.array() for name, at in places.items()}

    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        """Return copies of the rows. They are not counted."""
        return {
            k: self._tables[k].take(indices, 0) for k in (self.schema if names is None else names)
        }
