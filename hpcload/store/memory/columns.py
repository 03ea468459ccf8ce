"""How a node holds one field, and how rows are taken from it."""

import functools
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from hpcload.kernels.gather import copy_spans, gather
from hpcload.store.memory.codec import Codec
from hpcload.store.ragged import Ragged, offsets_of
from hpcload.store.schema import FieldInfo, Indices, Values
from hpcload.store.sources.flat import Flat
from hpcload.store.sources.parts import Files

SPAN = FieldInfo(np.dtype(np.int64), (2,))  # where a row lies in the heap, and its length


@dataclass
class Column:
    """A field in shared memory: a table of rows, or of spans in a heap if their size varies.

    `table_at` and `heap_at` give their places in the memory of every node.
    """

    form: FieldInfo
    codec: Codec | None
    table: NDArray[Any]
    heap: NDArray[np.uint8] | None
    table_at: Indices
    heap_at: Indices

    @property
    def width(self) -> int:
        """The bytes of a table entry."""
        return (self.form if self.heap is None else SPAN).width

    def take(self, slots: Indices, far: NDArray[np.bool_], fetched: Ragged | None) -> Values:
        """Return rows: those marked `far` from `fetched`, the others from `slots` of the table."""
        near = ~far
        if self.heap is None:
            out = self.form.empty(len(slots))
            if len(self.table):
                gather(self.table, slots * near, out)
            if fetched is not None:
                out[far] = self.form.from_bytes(fetched)
            return out
        starts, near_lengths = self.table[slots[near]].T
        lengths = np.empty(len(slots), np.int64)
        lengths[near] = near_lengths
        if fetched is not None:
            lengths[far] = fetched.lengths
        offsets = offsets_of(lengths)
        data = np.empty(offsets[-1], np.uint8)
        copy_spans(self.heap, starts, data, offsets[:-1][near], near_lengths)
        if fetched is not None:
            copy_spans(fetched.values, fetched.offsets, data, offsets[:-1][far], fetched.lengths)
        packed = Ragged(data, offsets)
        return self.form.from_bytes(self.codec.expand(packed) if self.codec else packed)


class MappedColumn:
    """A field left in its files, which the kernel pages in as rows are taken."""

    def __init__(self, files: Files) -> None:
        self.form, self._bounds = files.form, files.bounds
        # Each map holds a file descriptor, and a process often gets only 1,024.
        self._part = functools.lru_cache(256)(lambda k: cast(Flat, files.parts[k]).map())

    def take(self, indices: Indices) -> NDArray[Any]:
        """Return the rows at `indices`."""
        out = self.form.empty(len(indices))
        parts = self._bounds.searchsorted(indices, "right") - 1
        for k in np.unique(parts).tolist():
            part, chosen = self._part(k), parts == k
            rows = indices[chosen] - self._bounds[k]
            if part.flags.c_contiguous:  # without the GIL, since the disk may be slow
                out[chosen] = gather(part, rows, np.empty((len(rows), *part.shape[1:]), part.dtype))
            else:
                out[chosen] = part[rows]
        return out


def is_mappable(files: Files | None) -> bool:
    """Tell whether a field can be left on disk."""
    return files is not None and all(isinstance(p, Flat) and p.mappable for p in files.parts)
