"""How a node holds one field, and how rows are taken from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.kernels.gather import copy_spans, gather
from hpcload.store.memory.codec import Codec
from hpcload.store.ragged import Ragged, offsets_of
from hpcload.store.schema import FieldInfo, Indices, Values

Cut = tuple[Indices, Indices]  # the bytes to skip of each row, and how many to take
SPAN = FieldInfo(np.dtype(np.int64), (2,))  # where a row lies in the heap, and its length


@dataclass
class Column:
    """A field in shared memory: a table of rows, or of spans in a heap if their size varies.

    `table_at` and `heap_at` give the byte offsets of the two in each node's memory.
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
        if self.heap is None:
            return self.form.width
        return SPAN.width

    def take(
        self, slots: Indices, far: NDArray[np.bool_], fetched: Ragged | None, cut: Cut | None = None
    ) -> Values:
        """Return a copy of rows. Any thread may call it.

        Rows marked `far` were `fetched` from other nodes. The others are at `slots` of the table.
        """
        near = ~far
        if self.heap is None:
            out = self.form.empty(len(slots))
            if len(self.table):
                gather(self.table, slots * near, out)
            if fetched is not None:
                out[far] = self.form.from_bytes(fetched)
            return out
        starts, near_lengths = self.table[slots[near]].T
        if cut:
            starts = starts + cut[0][near]
            near_lengths = cut[1][near]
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
        if self.codec:
            packed = self.codec.expand(packed)
        return self.form.from_bytes(packed)
