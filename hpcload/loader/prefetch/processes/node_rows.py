"""A store whose rows are all in the node's memory, which a worker maps and reads by itself."""

import functools
import mmap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.kernels import mapping
from hpcload.kernels.gather import copy_spans
from hpcload.loader.prefetch.processes.rank_rows import RankRows
from hpcload.store.ragged import Ragged, offsets_of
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
    memory: object = root.base
    if isinstance(memory, memoryview):
        memory = memory.obj
    if not isinstance(memory, mapping.Mapping) or memory.descriptor is None:
        return None
    return Place(memory.descriptor, array.ctypes.data - root.ctypes.data, array.dtype, array.shape)


def places_of(rows: Rows) -> dict[Name, list[Place]] | None:
    """Return where the arrays behind a store or a subset lie, if a worker can map them."""
    places: dict[Name, list[Place]] = {}
    for name, arrays in (rows.arrays() or {}).items():
        places[name] = []
        for array in arrays:
            place = _place(array)
            if place is None:
                return None
            places[name].append(place)
    return places or None


class NodeRows(RankRows):
    """Takes rows from `Rows.arrays`, and asks the rank for all else."""

    def __init__(
        self,
        number: int,
        length: int,
        schema: Mapping[Name, FieldInfo],
        places: dict[Name, list[Place]],
    ) -> None:
        super().__init__(number, length)
        self.schema = schema
        self._arrays = {name: [at.array() for at in each] for name, each in places.items()}

    def _field(self, name: Name, indices: Indices) -> Values:
        table, *heap = self._arrays[name]
        rows = table.take(indices, 0)
        if not heap:
            return rows
        starts, lengths = rows.T  # of a ragged field's bytes in its heap
        offsets = offsets_of(lengths)
        data = np.empty(offsets[-1], np.uint8)
        copy_spans(heap[0], starts, data, offsets[:-1], lengths)
        return self.schema[name].from_bytes(Ragged(data, offsets))

    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        """Return copies of the rows. They are not counted."""
        if names is None:
            names = list(self.schema)
        return {name: self._field(name, indices) for name in names}
